"""Change source code and keep its layout."""
