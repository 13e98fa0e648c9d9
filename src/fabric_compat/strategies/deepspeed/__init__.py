"""The DeepSpeed strategy, which lets a program keep its own optimizer and training loop."""
