"""Stored values that are not the layer's weight. Each is converted where the file tells how, or else refused."""
