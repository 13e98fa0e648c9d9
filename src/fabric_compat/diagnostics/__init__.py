"""The codes, warnings and errors that users are shown."""
