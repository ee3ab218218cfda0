"""TensorFlow's variables, sessions and pipelines, for `on_tensorflow.py`."""
