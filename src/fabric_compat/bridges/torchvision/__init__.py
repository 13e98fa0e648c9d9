"""The bridges for torchvision."""
