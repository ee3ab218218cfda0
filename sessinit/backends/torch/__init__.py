"""PyTorch, and Keras 3 on it."""
