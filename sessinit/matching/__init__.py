"""From two listings and the options to a plan. No TensorFlow and no I/O."""
