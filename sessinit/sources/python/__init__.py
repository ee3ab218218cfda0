"""NumPy's and PyTorch's formats, and values that are already in memory."""
