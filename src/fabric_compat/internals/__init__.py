"""The private names of other libraries that are needed without importing Lightning."""
