"""General code that imports nothing else of this package."""
