"""Keras's formats."""
