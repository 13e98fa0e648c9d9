"""The bridges for torch."""
