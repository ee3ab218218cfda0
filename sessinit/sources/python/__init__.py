"""NumPy's and PyTorch's formats, and mappings in memory."""
