"""The bridges for Pillow."""
