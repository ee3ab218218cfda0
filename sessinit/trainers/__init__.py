"""Adapters that hand a load to a trainer."""
