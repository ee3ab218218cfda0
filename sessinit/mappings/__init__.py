"""Mappings: the pairs and conversions of a load, as data that can be saved, replayed and run backwards."""
