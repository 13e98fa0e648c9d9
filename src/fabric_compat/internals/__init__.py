"""The private names of other libraries, with one module for each library or feature."""
