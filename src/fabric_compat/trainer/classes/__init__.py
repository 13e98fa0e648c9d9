"""Give `LightningModule`, data modules, callbacks, loggers and `LightningCLI` their old methods and arguments.

The classes are changed in place, so that `isinstance`, pickles and other libraries' subclasses keep working.
"""
