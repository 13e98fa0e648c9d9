"""Supervise the ranks of one machine, so that a failure ends them all and its cause is printed last."""
