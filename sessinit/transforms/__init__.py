"""What is done to values on their way in: PyTorch layouts and model surgery."""
