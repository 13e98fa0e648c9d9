"""Mixins for Lightning's loops, which give them the order of an old release."""
