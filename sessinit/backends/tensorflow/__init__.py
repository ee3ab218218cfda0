"""TensorFlow's variables, sessions, pipelines and stored graphs."""
