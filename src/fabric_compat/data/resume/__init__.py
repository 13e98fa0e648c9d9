"""Save the position of a data loader, and continue from it."""
