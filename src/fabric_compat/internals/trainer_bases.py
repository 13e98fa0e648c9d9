"""The bases of the Trainer's mixins. A type checker sees Lightning's classes, which are only joined in at run time."""

from __future__ import annotations

from abc import ABC
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pytorch_lightning import Trainer
    from pytorch_lightning.loops import _AutomaticOptimization as AutomaticOptimization
    from pytorch_lightning.loops import _EvaluationLoop as EvaluationLoop
    from pytorch_lightning.loops import _FitLoop as FitLoop
    from pytorch_lightning.loops import _ManualOptimization as ManualOptimization
    from pytorch_lightning.loops import _PredictionLoop as PredictionLoop
    from pytorch_lightning.loops import _TrainingEpochLoop as TrainingEpochLoop
    from pytorch_lightning.loops.fetchers import _DataFetcher as DataFetcher
    from pytorch_lightning.strategies import DeepSpeedStrategy
    from pytorch_lightning.trainer.connectors.checkpoint_connector import _CheckpointConnector as CheckpointConnector
    from pytorch_lightning.trainer.connectors.data_connector import _DataConnector as DataConnector
    from pytorch_lightning.trainer.connectors.signal_connector import _SignalConnector as SignalConnector
else:
    AutomaticOptimization = ManualOptimization = EvaluationLoop = FitLoop = PredictionLoop = TrainingEpochLoop = object
    CheckpointConnector = DataConnector = SignalConnector = DataFetcher = Trainer = object
    # Python changes the class of an existing strategy only if both classes have this root.
    DeepSpeedStrategy = ABC

__all__ = [
    "AutomaticOptimization",
    "CheckpointConnector",
    "DataConnector",
    "DataFetcher",
    "DeepSpeedStrategy",
    "EvaluationLoop",
    "FitLoop",
    "ManualOptimization",
    "PredictionLoop",
    "SignalConnector",
    "Trainer",
    "TrainingEpochLoop",
]
