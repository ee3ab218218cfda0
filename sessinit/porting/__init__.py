"""Pairing by running both models, comparing them layer by layer, and carrying weights back."""
