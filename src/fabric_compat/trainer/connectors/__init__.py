"""Mixins for the parts of Lightning's Trainer that handle data, checkpoints and signals."""
