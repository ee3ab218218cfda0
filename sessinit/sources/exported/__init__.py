"""Formats that models are exported to for other runtimes."""
