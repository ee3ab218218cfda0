"""Files that are not on a local disk."""
