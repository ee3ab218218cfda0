"""TensorFlow's variables, sessions and pipelines."""
