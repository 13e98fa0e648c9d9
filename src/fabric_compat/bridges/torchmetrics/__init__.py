"""The bridges for torchmetrics."""
