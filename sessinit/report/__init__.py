"""The outcome of a load, and its renderings."""
