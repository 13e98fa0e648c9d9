"""What hardware this machine has, and the calls that depend on it."""
