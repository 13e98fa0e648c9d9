"""Where the loaders come from, and how they are split over the ranks."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from lightning.fabric.utilities.seed import reset_seed
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler, SequentialSampler

from fabric_compat.bridges.lightning.seeding import seed_workers_if_asked
from fabric_compat.config.settings import read_global_seed
from fabric_compat.data.samplers import OldSamplerWrapper
from fabric_compat.internals import trainer_bases
from fabric_compat.internals.fabric_launchers import start_method
from fabric_compat.trainer.hooks.calling import call_removed, defines
from fabric_compat.trainer.state import get_state

if TYPE_CHECKING:
    from pytorch_lightning import LightningModule


class DataConnector(trainer_bases.DataConnector):
    def attach_data(self, model: LightningModule, *args: Any, **kwargs: Any) -> None:
        trainer, lends = self.trainer, get_state(self.trainer).release.lends_loaders_to_the_model
        super().attach_data(model, *args, **kwargs)
        datamodule = vars(trainer)["datamodule"]
        if datamodule is None or not lends:
            return
        vars(model).setdefault("datamodule", datamodule)
        for loop in (
            trainer.fit_loop,
            trainer.fit_loop.epoch_loop.val_loop,
            trainer.validate_loop,
            trainer.test_loop,
            trainer.predict_loop,
        ):
            source = loop._data_source
            if source.instance is model or source.instance is datamodule:
                source.instance = datamodule if defines(datamodule, source.name) else model

    def prepare_data(self) -> None:
        trainer, state = self.trainer, get_state(self.trainer)
        if "prepare_data_per_node" in state.removed:
            for owner in filter(None, (trainer.lightning_module, vars(trainer)["datamodule"])):
                owner.prepare_data_per_node = state.removed["prepare_data_per_node"]
        super().prepare_data()
        call_removed(trainer, "on_before_accelerator_backend_setup")
        # The old releases made the process group, and seeded again, only now.
        start = start_method(trainer.strategy)  # type: ignore[arg-type]
        if start == "popen" or (start is not None and state.release.reseeds_spawned_ranks):
            reset_seed()

    def _prepare_dataloader(self, dataloader: object, shuffle: bool, mode: Any) -> object:
        loader = super()._prepare_dataloader(dataloader, shuffle, mode)
        seed_workers_if_asked(loader, get_state(self.trainer).release, self.trainer.global_rank)
        return loader

    def _resolve_sampler(self, dataloader: DataLoader[object], shuffle: bool, mode: Any = None) -> Any:
        if mode == "predict" or not self._requires_distributed_sampler(dataloader):
            return super()._resolve_sampler(dataloader, shuffle, mode)
        release, sampler = get_state(self.trainer).release, dataloader.sampler
        options = {
            **(self.trainer.distributed_sampler_kwargs or {}),
            "shuffle": (mode == "train" or (shuffle and release.keeps_shuffling_in_evaluation))
            and not self.trainer.overfit_batches,  # type: ignore[attr-defined]
            "seed": 0 if release.shuffles_ranks_without_seed else read_global_seed(),
        }
        if isinstance(sampler, (RandomSampler, SequentialSampler)) and not release.splits_loaders_own_order:
            return DistributedSampler(dataloader.dataset, **options)
        return OldSamplerWrapper(sampler, **options)
