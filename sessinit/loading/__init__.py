"""Runs a load: match, check, write, report."""
