"""The old helpers of the loggers' base class, and the old default name of a log."""

from __future__ import annotations

import sys
from typing import Any

from fabric_compat.internals.trainer import TrainerPackage
from fabric_compat.trainer.classes.members import Method, add_members, wrap_methods
from fabric_compat.trainer.state import choose_trainer_release

_HELPERS = ("_convert_params", "_flatten_dict", "_sanitize_callable_params", "_sanitize_params")


def adapt_loggers(package: TrainerPackage) -> None:
    stock = package["loggers"]
    helpers = package["loggers.tensorboard:_convert_params"].__globals__
    add_members(
        stock.Logger,
        **{name: staticmethod(helpers[name]) for name in _HELPERS},
        _add_prefix=lambda self, metrics: helpers["_add_prefix"](metrics, self._prefix, self.LOGGER_JOIN_CHAR),
        agg_and_log_metrics=lambda self, metrics, step=None: self.log_metrics(metrics, step),
        close=lambda self: self.save(),
    )
    for module in ("loggers.tensorboard", "loggers.csv_logs"):
        wrap_methods(package[module], save_hparams_to_yaml=_save_hyperparameters)
    wrap_methods(stock.TensorBoardLogger, __init__=_initialise)
    wrap_methods(stock.CSVLogger, __init__=_initialise)


def _initialise(today: Method, self: object, *args: object, **kwargs: Any) -> None:
    # Old configuration files list these two. Any other value is refused, because nothing would use it.
    kwargs = {name: value for name, value in kwargs.items() if not name.startswith("agg_") or value is not None}
    if len(args) < 2 and choose_trainer_release().names_logs_default:
        kwargs.setdefault("name", "default")
    today(self, *args, **kwargs)


def _save_hyperparameters(today: Method, path: object, hparams: object, use_omegaconf: bool = True) -> None:
    """Write plain YAML if the project's omegaconf is 2.0.0 or older, which cannot save a dictionary."""
    omegaconf = sys.modules.get("omegaconf")
    is_too_old = omegaconf is not None and not hasattr(omegaconf.OmegaConf, "to_yaml")
    today(path, hparams, use_omegaconf and not is_too_old)
