"""Pairing by a saved structure: one walker for each kind of file, and the search for the model's place in it."""
