"""SessionInit and its subclasses. They only choose sources and options."""
