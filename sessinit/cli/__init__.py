"""The sessinit command."""
