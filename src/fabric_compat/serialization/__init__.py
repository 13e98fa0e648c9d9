"""Reading pickled files."""
