"""Metrics that give the same value on any number of processes."""
