"""Work out what the expressions of a program stand for, without running it."""
