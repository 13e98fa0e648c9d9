"""The bridges for NumPy."""
