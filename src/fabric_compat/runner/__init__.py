"""Providing the old import paths, and carrying the settings into child processes."""

from fabric_compat.runner.installing import install

__all__ = ["install"]
