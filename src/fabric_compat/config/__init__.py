"""Releases, settings and environment variables, and what a project's own files say about them."""
