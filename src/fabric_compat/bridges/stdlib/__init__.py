"""The bridges for the standard library."""
