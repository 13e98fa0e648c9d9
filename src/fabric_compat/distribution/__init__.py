"""Sharding a model by naming its weights."""
