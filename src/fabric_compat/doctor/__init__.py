"""Comparing the packages that a project asks for with those that are installed."""
