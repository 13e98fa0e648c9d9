"""Stubs only. Pickles from earlier releases name these modules; see `utils/moved.py`."""
