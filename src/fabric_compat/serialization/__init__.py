"""Save and load one pickled file, as `Lite.save` and `Lite.load` do."""
