"""Resuming a run: from other programs' saves, and exactly from those that `AutoResume.fit` writes."""
