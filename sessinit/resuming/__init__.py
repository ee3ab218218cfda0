"""Resuming a run: which save is the newest whole one, and where training goes on."""
