"""Sharding, padding, prefetching and resuming data loaders."""
