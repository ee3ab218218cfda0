"""Running the original of a port once, in its own library, and recording what each group of parameters did."""
