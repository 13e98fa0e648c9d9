"""A `LightningLite`, by its old import path, that runs any function."""

from pytorch_lightning.lite import LightningLite


class Runner(LightningLite):
    def run(self, function, *args):
        return function(self, *args)
