"""The bridges for PyYAML."""
