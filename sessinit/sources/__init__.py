"""Weight files: locating, recognising, reading and writing them. Knows nothing of models."""
