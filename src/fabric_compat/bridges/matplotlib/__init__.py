"""The bridges for matplotlib."""
