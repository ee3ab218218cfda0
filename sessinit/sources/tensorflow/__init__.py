"""TensorFlow's formats, read without TensorFlow."""
