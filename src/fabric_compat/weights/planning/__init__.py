"""Work out which tensors a conversion writes, before any weight is read."""
