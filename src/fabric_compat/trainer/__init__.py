"""The Trainer of Lightning 1.x, built on Lightning 2's own. Start reading in `_trainer.py`.

- `standalone.py` and `unified.py` hold the class that a program gets, one for each copy of Lightning.
- `loops/` and `connectors/` hold mixins for the Trainer's own parts, and `hooks/` calls the program's hooks.
- `classes/` gives `LightningModule`, the callbacks and the loggers their old methods. It imports no Lightning, because
  it runs while Lightning is being imported.
"""
