"""The value types and errors that every other part shares."""
