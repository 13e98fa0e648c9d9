"""The thin layer over Lightning, torch and the machine."""
