"""Models: listing and assigning their variables. Most private access to TensorFlow and Keras is here."""

from sessinit.backends import fast_paths  # noqa: F401  (it notes the process, before any fork)
