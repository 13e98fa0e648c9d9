"""The bridges for transformers."""
