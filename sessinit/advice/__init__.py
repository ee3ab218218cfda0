"""Hints: options that would mend a load. No TensorFlow and no I/O."""
