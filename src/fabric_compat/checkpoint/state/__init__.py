"""Turn a program's objects into data for a checkpoint, and restore them."""
