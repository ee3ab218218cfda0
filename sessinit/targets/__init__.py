"""Models: listing and assigning their variables. All private TensorFlow and Keras access is here."""
