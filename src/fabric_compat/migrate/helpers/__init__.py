"""The helpers that a migration adds to a project: their templates, their text for one release, and their place."""
