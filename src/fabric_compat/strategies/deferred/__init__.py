"""Build a model on the meta device, and give its tensors their values later, a few at a time."""
