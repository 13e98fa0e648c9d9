"""`TestTubeLogger`, which wrote TensorBoard's events and a table of metrics into one folder."""

from __future__ import annotations

from collections.abc import Mapping

from pytorch_lightning.loggers import CSVLogger, TensorBoardLogger

from fabric_compat.diagnostics.notes import Note
from fabric_compat.diagnostics.warning import is_rank_zero, warn


class TestTubeLogger(TensorBoardLogger):
    """Write events to `save_dir/name/version_N/tf`, and `metrics.csv` beside it. `experiment` is a `SummaryWriter`."""

    __test__ = False

    def __init__(
        self,
        save_dir: str,
        name: str = "default",
        description: str | None = None,
        debug: bool = False,
        version: int | None = None,
        create_git_tag: bool = False,
        log_graph: bool = False,
        prefix: str = "",
    ) -> None:
        super().__init__(save_dir, name, version, log_graph, default_hp_metric=False, prefix=prefix, sub_dir="tf")
        self.description, self.debug = description, debug
        self._table: CSVLogger | None = None
        if create_git_tag:
            warn(Note("FC204", "create_git_tag=True", "`git tag` yourself", successor="Lightning 2"))

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        if self.debug or not is_rank_zero():
            return
        super().log_metrics(metrics, step)
        self._table = self._table or CSVLogger(self.save_dir, self.name, self.version, self._prefix)
        self._table.log_metrics(dict(metrics), step)

    def save(self) -> None:
        super().save()
        if self._table is not None:
            self._table.save()
