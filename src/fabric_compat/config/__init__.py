"""Reading what a project says about itself: its pins, its lock files and the spellings in its source."""
