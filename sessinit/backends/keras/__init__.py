"""Keras's layers, callbacks and `fit`, in either generation and on any back end."""
