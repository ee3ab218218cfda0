"""What Keras, TensorFlow and PyTorch call things, and how they arrange them. Nothing here imports any of them."""
