"""The class that programs subclass."""

from __future__ import annotations

import inspect
import os
from abc import ABCMeta
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, ClassVar, TypeVar

import torch
from lightning.fabric.accelerators import Accelerator
from lightning.fabric.loggers import Logger
from lightning.fabric.strategies import Strategy, XLAStrategy
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer
from torch.utils.data import DataLoader, DistributedSampler

from fabric_compat.bridges.lightning.seeding import seed_for
from fabric_compat.config.releases import choose_release, release_named
from fabric_compat.config.settings import SpeedOptions, add_inherited_options
from fabric_compat.data.samplers import build_distributed_sampler
from fabric_compat.diagnostics.errors import convert_errors
from fabric_compat.diagnostics.notes import Note
from fabric_compat.diagnostics.warning import warn
from fabric_compat.internals.fabric_strategies import _Sharded
from fabric_compat.internals.fabric_wrappers import WRAPPER_GLOBALS
from fabric_compat.lite._building import ModelFunction, build_model, make_init_context
from fabric_compat.lite._launch import (
    launch,
    set_up_environment,
    spawns,
    start_as_commanded,
    start_if_never_launched,
    work_outside_run,
)
from fabric_compat.lite._metrics import check_gather, gather_samples, set_up_metrics
from fabric_compat.lite._module import _LiteModule
from fabric_compat.lite._old_command import follow_old_command
from fabric_compat.lite._reducing import all_reduce, resolve_group
from fabric_compat.lite._setup import (
    list_data_shards,
    needs_distributed_sampler,
    set_up_loaders,
    set_up_model,
    set_up_optimizers,
)
from fabric_compat.lite._shortcuts import adds_nothing
from fabric_compat.lite._speed_options import check_speed_options
from fabric_compat.lite._state import LiteState, build_state
from fabric_compat.lite._strategy_methods import add_old_methods
from fabric_compat.lite._subclassing import (
    check_parts_not_replaced,
    check_removed_hooks,
    on_class_or_instance,
    overridable_property,
    yield_to_later_bases,
)
from fabric_compat.serialization import checkpoint_io
from fabric_compat.translate.result import LegacyArguments
from fabric_compat.translate.spec import format_keywords, quote_keywords

T = TypeVar("T")
PathOrUrl = str | os.PathLike[str]


class Lite(metaclass=ABCMeta):  # noqa: B024  (subclasses rely on it for their abstract methods)
    """`LightningLite` on Lightning Fabric. Subclass it, write `run`, and call that.

    The positional arguments are those of the old constructor, in the old order. An old spelling is translated, and
    gives a `LiteDeprecationWarning` with its replacement.

    Args:
        accelerator: `"cpu"`, `"gpu"`, `"tpu"`, `"auto"` or an accelerator object.
        strategy: The name of a strategy, an old or new strategy object, or a `Distribution`.
        devices: The number of devices on each machine, or their indices.
        num_nodes: The number of machines.
        precision: `64`, `32`, `16`, `"bf16"`, or one of Fabric's names.
        plugins: Precision, checkpoint or cluster plugins.
        gpus: The old way to give the number or the indices of GPUs.
        tpu_cores: The old way to give the number of TPU cores, or one core in a list.
        callbacks: Objects whose methods `call` invokes.
        loggers: The loggers for `log` and `log_dict`.
        release: The release whose behaviour the program gets, from `"1.5"` to `"1.9"`, or `"2"` for Fabric's own. A
            subclass can also set it, as in `class Trainer(Lite, release="1.6")`.
        compile: Apply `torch.compile` in `setup`, on one device or under DDP.
        prefetch: Make the loaders from `setup_dataloaders` copy the next batch to the GPU on a side stream.

    Raises:
        ValueError: If an argument is invalid or two conflict. Under an old release, the error has that release's type.

    Example::

        class Trainer(Lite):
            def run(self):
                model = torch.nn.Linear(4, 1)
                model, optimizer = self.setup(model, torch.optim.SGD(model.parameters(), lr=0.1))
                self.backward(model(torch.ones(4)).sum())
                optimizer.step()

        Trainer(accelerator="cpu").run()
    """

    __release: ClassVar[str | None] = None
    # The import path under which an old program found this class.
    _old_path: ClassVar[str | None] = None

    def __init_subclass__(cls, release: str | None = None, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        if release is not None:
            cls.__release = release_named(release, f"class {cls.__name__}").name
        yield_to_later_bases(cls, Lite)

    def __init__(
        self,
        accelerator: object = None,
        strategy: object = None,
        devices: object = None,
        num_nodes: int | None = 1,
        precision: int | str | None = 32,
        plugins: object = None,
        gpus: object = None,
        tpu_cores: object = None,
        *,
        callbacks: object = None,
        loggers: object = None,
        release: str | None = None,
        compile: bool = False,
        prefetch: bool = False,
    ) -> None:
        speed_options = add_inherited_options(SpeedOptions(compile, prefetch))
        cls = type(self)
        chosen = choose_release(cls.__release if release is None else release).release
        if chosen.requires_run and cls.run is Lite.run:
            raise TypeError(f"Can't instantiate {cls.__name__} without a `run` method. Subclass it and write one.")
        legacy = LegacyArguments(accelerator, strategy, devices, num_nodes, precision, plugins, gpus, tpu_cores)
        with convert_errors(chosen):
            if chosen.works_before_run:
                check_removed_hooks(cls)
            with follow_old_command(legacy, chosen, has_run=cls.run is not Lite.run) as (legacy, never_launches):
                state, notes = build_state(legacy, chosen, cls._old_path, callbacks, loggers)
            check_speed_options(speed_options, state.strategy)
        state.switches = speed_options
        state.never_launches = never_launches and not spawns(state)
        warn(*notes)
        add_old_methods(state.strategy, chosen)
        if chosen.works_before_run:
            old_names = {
                "setup_environment": partial(set_up_environment, state),
                "precision_plugin": state.precision_view,
            }
            vars(state.strategy).update(old_names)
            state.fabric.connector.is_distributed = getattr(state.strategy, "is_distributed", False)
        # As the old constructor did, replace whatever a subclass had put under these names.
        for name in ("_strategy", "_accelerator"):
            vars(self).pop(name, None)
        self.__held: LiteState = state
        self.run = partial(_run, self)  # type: ignore[method-assign]
        start_as_commanded(state)

    def run(self, *args: Any, **kwargs: Any) -> Any:  # noqa: B027
        """Override this with your program.

        Calling it starts the processes, runs it in each, and returns rank 0's value.
        """

    def launch(self, function: Callable[..., object] | None = None, *args: object, **kwargs: object) -> Any:
        """Start the processes without `run`.

        Args:
            function: If given, each process calls `function(self, *args, **kwargs)`. Otherwise each continues from
                here.

        Returns:
            The result of `function` on the first rank of this machine.

        Raises:
            TypeError: If the strategy spawns its processes and no function is given.
        """
        state = self.__held
        if function is None:
            if spawns(state):
                raise TypeError('A strategy that spawns needs `launch(function)`. Pass one, or use strategy="ddp".')
            launch(state, lambda: None)
            return work_outside_run(state)
        if not callable(function) or not inspect.signature(function).parameters:
            raise TypeError(f"`launch` calls its function with this object first, which {function!r} cannot take.")
        return launch(state, partial(function, self, *args, **kwargs), (self, args, kwargs))

    @property
    def device(self) -> torch.device:
        """The device of this process."""
        return self.__held.strategy.root_device

    @property
    def global_rank(self) -> int:
        """The index of this process among all processes."""
        return 0 if self.__held.hides_ranks else self.__held.fabric.global_rank

    @property
    def local_rank(self) -> int:
        """The index of this process on its machine."""
        return self.__held.fabric.local_rank

    @property
    def node_rank(self) -> int:
        """The index of this machine."""
        return self.__held.fabric.node_rank

    @property
    def world_size(self) -> int:
        """The number of processes on all machines."""
        return 1 if self.__held.hides_ranks else self.__held.fabric.world_size

    @property
    def is_global_zero(self) -> bool:
        """Whether this is the first process of the job."""
        return self.__held.hides_ranks or self.__held.fabric.is_global_zero

    @overridable_property
    def data_rank(self) -> int:
        """The index of this process's data shard. On a mesh, the ranks that compute a model together share one."""
        shards = list_data_shards(self.__held)
        return self.global_rank if shards is None else shards[self.global_rank]

    @overridable_property
    def data_world_size(self) -> int:
        """The number of data shards, each of which gets its own batches. Without a mesh it is `world_size`."""
        shards = list_data_shards(self.__held)
        return self.world_size if shards is None else max(shards) + 1

    def setup(
        self,
        model: Module | None = None,
        *optimizers: Optimizer,
        move_to_device: bool = True,
        scheduler: object = None,
        module: Module | None = None,
    ) -> Any:
        """Prepare a model and its optimizers for the device, the precision and the strategy.

        Args:
            model: The model. `module` is Fabric's name for the same argument.
            optimizers: The optimizers of the model's parameters.
            move_to_device: Whether to move the model to this process's device.
            scheduler: A scheduler, for strategies that need to know it.

        Returns:
            The wrapped model, followed by the wrapped optimizers and the scheduler if there are any. Use them in place
            of the originals.

        Raises:
            ValueError: If the model or an optimizer is already set up.
        """
        if (model is None) == (module is None):
            raise TypeError("`setup` takes exactly one model, as its first argument, `model=` or `module=`.")
        state = self.__held
        wrapped = set_up_model(self, state, module if model is None else model, optimizers, scheduler, move_to_device)
        if len(wrapped) == 1:
            return wrapped[0]
        return wrapped if state.release.setup_returns_list else tuple(wrapped)

    def setup_module(self, module: Module, move_to_device: bool = True) -> Any:
        """Prepare a model whose optimizer is built afterwards, and return its wrapper. See `setup`."""
        return set_up_model(self, self.__held, module, (), None, move_to_device)[0]

    def setup_pretrained(
        self,
        model_class: type,
        source: PathOrUrl,
        *,
        adapt: ModelFunction[Module] | None = None,
        optimizer: ModelFunction[Optimizer] | None = None,
        **options: object,
    ) -> Any:
        """Build a transformers model on the meta device, set it up, and load its weights. Call this on every rank.

        On a mesh, each rank reads only its own slices. The model is in training mode, and has the dtype of `precision`.

        Args:
            model_class: A class such as `AutoModelForCausalLM` or `LlamaForCausalLM`.
            source: A folder, or the name of a model on the hub.
            adapt: A function that changes the model before it is sharded and returns it, as `get_peft_model` does.
            optimizer: A function that takes the model and returns its optimizer.
            options: Entries of the config, such as `num_labels`, and the arguments `dtype`, `attn_implementation`,
                `experts_implementation` and `ignore_mismatched_sizes` of `from_pretrained`. With `strict=False`, a
                weight that the checkpoint lacks is only a warning.

        Returns:
            What `setup` returns for the model, and for the optimizer if there is one.

        Example::

            model, optimizer = self.setup_pretrained(
                AutoModelForCausalLM, "openai-community/gpt2", optimizer=lambda model: AdamW(model.parameters())
            )
        """
        if isinstance(optimizer, type):
            raise TypeError(
                f"Pass a function, as in `optimizer=lambda model: {optimizer.__name__}(model.parameters())`."
            )
        model = build_model(self.__held, model_class, source, adapt, options)
        return Lite.setup(self, model, *([] if optimizer is None else [optimizer(model)]))

    def setup_optimizers(self, *optimizers: Optimizer) -> Any:
        """Prepare optimizers that were built after `setup_module`. Returns the wrapper, or a tuple for several."""
        wrapped = set_up_optimizers(self.__held, optimizers)
        return wrapped[0] if len(wrapped) == 1 else tuple(wrapped)

    def setup_dataloaders(
        self,
        *dataloaders: DataLoader[object],
        replace_sampler: bool | None = None,
        move_to_device: bool = True,
        use_distributed_sampler: bool | None = None,
        split_iterable: bool = False,
    ) -> Any:
        """Add a distributed sampler to each loader and move its batches to this process's device.

        Args:
            dataloaders: One or more `DataLoader` objects.
            replace_sampler: The old name of `use_distributed_sampler`.
            move_to_device: Whether to move the batches.
            use_distributed_sampler: Pass `False` if the loader already gives each rank its own samples.
            split_iterable: Give each data shard every n-th item of an `IterableDataset`, which otherwise stays whole.

        Returns:
            The wrapped loader, or a list if you passed several.

        Raises:
            TypeError: If an argument is not a `DataLoader`.
        """
        if replace_sampler is not None:
            if use_distributed_sampler not in (None, replace_sampler):
                raise TypeError("`replace_sampler` is the old name of `use_distributed_sampler`. Pass only one.")
            warn(
                Note(
                    "FC301",
                    format_keywords(replace_sampler=replace_sampler),
                    quote_keywords(use_distributed_sampler=replace_sampler),
                )
            )
            use_distributed_sampler = replace_sampler
        distribute = use_distributed_sampler is None or use_distributed_sampler
        wrapped = set_up_loaders(self, self.__held, dataloaders, distribute, move_to_device, split_iterable)
        return wrapped[0] if len(wrapped) == 1 else wrapped

    def setup_metrics(self, *metrics: Module) -> Any:
        """Make torchmetrics metrics or collections give the value that a single process would compute.

        The metrics are changed in place. They move to the device, sync over the data shards, and leave out the samples
        that the sampler of a loader from `setup_dataloaders` has repeated.

        Returns:
            The metric, or a list if you passed several.

        Example::

            accuracy = self.setup_metrics(MulticlassAccuracy(num_classes=10))
        """
        set_up_metrics(self.__held, metrics)
        return metrics[0] if len(metrics) == 1 else list(metrics)

    def backward(self, tensor: Tensor, *args: object, model: Any = None, **kwargs: object) -> None:
        """Run the backward pass. Use this instead of `tensor.backward()`.

        Args:
            tensor: The loss. Further arguments are passed on to its `backward`.
            model: The model that computed the loss. Only DeepSpeed with several models needs it.
        """
        state = self.__held
        if model is not None or not adds_nothing(state.strategy, state.passive_precision):
            state.fabric.backward(tensor, *args, model=model, **kwargs)
            return
        # This is `patches.BACKWARD_FLAG`, set directly because it runs in every step. The graph may include the model
        # of another Lite, whose guard reads the flag.
        WRAPPER_GLOBALS["_in_fabric_backward"] = True
        try:
            tensor.backward(*args, **kwargs)  # type: ignore[no-untyped-call]
        finally:
            WRAPPER_GLOBALS["_in_fabric_backward"] = False

    def clip_gradients(
        self,
        module: Module,
        optimizer: Optimizer,
        clip_val: float | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = True,
    ) -> Tensor | None:
        """Unscale the gradients if they are scaled, and clip them by value or by norm.

        Args:
            module: The model that `setup` returned.
            optimizer: The optimizer that `setup` returned.
            clip_val: The largest absolute value. Pass either this or `max_norm`.
            max_norm: The largest norm of all gradients together.
            norm_type: The order of that norm.
            error_if_nonfinite: Whether to raise if the norm is NaN or infinite.

        Returns:
            The norm before clipping, or `None` when clipping by value.
        """
        return self.__held.fabric.clip_gradients(module, optimizer, clip_val, max_norm, norm_type, error_if_nonfinite)

    @contextmanager
    def autocast(self) -> Iterator[None]:
        """Run a block or a decorated function at the chosen precision, as the model's `forward` is."""
        with self.__held.fabric.autocast():
            yield

    @contextmanager
    def no_backward_sync(self, module: Any, enabled: bool = True) -> Iterator[None]:
        """Keep gradients local while accumulating. The block must hold both the forward and the backward pass."""
        with self.__held.fabric.no_backward_sync(module, enabled):
            yield

    def sharded_model(self) -> AbstractContextManager[object]:
        """Shard the layers that are created in the block, if the strategy shards."""
        strategy = self.__held.strategy
        return strategy.module_sharded_context() if isinstance(strategy, _Sharded) else nullcontext()

    def init_module(self, empty_init: bool | None = None) -> AbstractContextManager[object]:
        """Create the block's layers directly on the device and at the chosen precision.

        Args:
            empty_init: On a mesh and under FSDP, create them on the meta device. `setup` then repeats what the block
                did to each weight, so build and initialize the whole model inside the block.
        """
        return make_init_context(self.__held, empty_init)

    def init_tensor(self) -> AbstractContextManager[object]:
        """Create the block's tensors directly on the device and at the chosen precision."""
        return self.__held.fabric.init_tensor()

    def to_device(self, obj: T) -> T:
        """Move a model, a tensor or a collection of tensors to this process's device."""
        moved: T = self.__held.fabric.to_device(obj)
        return moved

    def print(self, *args: Any, **kwargs: Any) -> None:
        """Print on the first process of each machine."""
        if self.local_rank == 0:
            print(*args, **kwargs)

    def barrier(self, name: str | None = None) -> None:
        """Wait until every process has reached this call."""
        start_if_never_launched(self.__held)
        self.__held.fabric.barrier(name)

    def rank_zero_first(self, local: bool = False) -> AbstractContextManager[None]:
        """Run the block on rank 0 (of each machine, if `local`) before the others."""
        start_if_never_launched(self.__held)
        return self.__held.fabric.rank_zero_first(local)

    def broadcast(self, obj: T, src: int = 0) -> T:
        """Return rank `src`'s object on every process."""
        start_if_never_launched(self.__held)
        return self.__held.fabric.broadcast(obj, src)

    def all_gather(self, data: Any, group: object = None, sync_grads: bool = False) -> Any:
        """Stack each tensor or number in `data` over the processes. On a single device no axis is added."""
        if isinstance(self.__held.strategy, XLAStrategy) and self.__held.release.concatenated_gathers_on_tpu:
            warn(Note("FC407", "all_gather(tensor)", "`all_gather(tensor).flatten(0, 1)` if the tensor has an axis"))
        start_if_never_launched(self.__held)
        check_gather(self.__held, data, group := resolve_group(self.__held.strategy, group))
        return self.__held.fabric.all_gather(data, group, sync_grads)

    def gather_for_metrics(self, data: object, use_gather_object: bool = False) -> Any:
        """Gather the current batch's results from all data shards, without the samples that were repeated as padding.

        Args:
            data: Tensors or lists of samples, inside any collections. Their sizes may differ between ranks.
            use_gather_object: Treat `data` as a list of samples even if those are tensors.

        Returns:
            The same collections, with tensors concatenated along their first dimension and lists joined end to end.

        Example::

            predictions, labels = self.gather_for_metrics((model(inputs), labels))
        """
        return gather_samples(self.__held, data, use_gather_object)

    def all_reduce(self, data: Any, group: object = None, reduce_op: Any = "mean") -> Any:
        """Reduce each tensor or number in `data` over the processes, in place, and return the result.

        With `group="data"`, each data shard counts once, however many ranks it has. The mean of integers is returned as
        floats, except under release `"2"`, where Fabric truncates it.
        """
        state = self.__held
        group = resolve_group(state.strategy, group)
        if not state.release.has_old_strategy_methods:
            return state.fabric.all_reduce(data, group, reduce_op)
        start_if_never_launched(state)
        return all_reduce(state.strategy, data, group, reduce_op)

    def save(self, content: object, filepath: PathOrUrl) -> None:
        """Write a checkpoint file on global rank 0. This does not wait for any other process.

        The file is replaced in one step, so a crash leaves the previous one intact.

        Args:
            content: object picklable value.
            filepath: A path or an fsspec URL.
        """
        checkpoint_io.save(self.__held.strategy, self.__held.release, content, filepath)

    def load(self, filepath: PathOrUrl, *, weights_only: bool | None = None, trusted: bool = False) -> Any:
        """Read a checkpoint file onto the CPU. This does not wait for any other process.

        By default, the file may hold plain data and the model, optimizer and scheduler classes that the program has
        imported.

        Args:
            filepath: A path or an fsspec URL.
            weights_only: Admit only tensors and containers. Use this for files from strangers.
            trusted: Admit anything.

        Raises:
            pickle.UnpicklingError: If the file is damaged or holds something that is not admitted.
        """
        return checkpoint_io.load(self.__held.strategy, filepath, weights_only=weights_only, trusted=trusted)

    def load_raw(
        self, path: PathOrUrl, obj: Module | Optimizer, strict: bool = True, *, weights_only: bool | None = None
    ) -> None:
        """Load a file that holds a bare `state_dict` into a model or an optimizer."""
        state = checkpoint_io.load(self.__held.strategy, path, weights_only=weights_only, trusted=False)
        if isinstance(obj, _LiteModule):
            obj._lite_load_any_layout(state, strict)
        elif isinstance(obj, Module):
            obj.load_state_dict(state, strict=strict)
        else:
            obj.load_state_dict(state)

    @on_class_or_instance
    def seed_everything(self: Any, seed: int | None = None, workers: bool | None = None, verbose: bool = True) -> int:
        """Seed `random`, NumPy, torch and, unless `workers=False`, loader workers. Returns the seed."""
        state = vars(self).get("_Lite__held")
        release = choose_release(self.__release).release if state is None else state.release
        return seed_for(release, seed, workers is None or workers, verbose)

    def call(self, hook_name: str, *args: object, **kwargs: object) -> None:
        """Call the method of that name on each callback that has one."""
        self.__held.fabric.call(hook_name, *args, **kwargs)

    def log(self, name: str, value: object, step: int | None = None) -> None:
        """Send one number to each logger."""
        self.log_dict({name: value}, step=step)

    def log_dict(self, metrics: Mapping[str, object], step: int | None = None) -> None:
        """Send several numbers to each logger."""
        self.__held.fabric.log_dict(metrics, step)

    @overridable_property
    def loggers(self) -> list[Logger]:
        """The loggers that the constructor was given."""
        return self.__held.fabric.loggers

    @overridable_property
    def logger(self) -> Logger:
        """The first logger."""
        if not self.__held.fabric.loggers:
            raise AttributeError(f"{type(self).__name__} has no `logger`. Pass `loggers=` to its constructor.")
        return self.__held.fabric.logger

    @overridable_property
    def strategy(self) -> Strategy:
        """The Fabric strategy in use."""
        return self.__held.strategy

    @overridable_property
    def accelerator(self) -> Accelerator:
        """The Fabric accelerator in use."""
        return self.__held.fabric.accelerator

    # Private in every release, and used by real programs all the same.
    _strategy = strategy
    _accelerator = accelerator

    @overridable_property
    def _precision_plugin(self) -> object:
        return self.__held.precision_view

    @overridable_property
    def _connector(self) -> object:
        return self.__held.fabric.connector

    @overridable_property
    def _models_setup(self) -> int:
        return self.__held.fabric.models_set_up

    _precision = _precision_plugin
    _accelerator_connector = _connector

    def _requires_distributed_sampler(self, dataloader: DataLoader[object]) -> bool:
        return needs_distributed_sampler(self.__held, dataloader)

    def _get_distributed_sampler(self, dataloader: DataLoader[object], **kwargs: object) -> DistributedSampler[object]:
        return build_distributed_sampler(dataloader, self.__held.release, **kwargs)


def _run(lite: Lite, /, *args: object, **kwargs: object) -> object:
    """Launch the processes. This replaces `run` on the instance, so that `super().run()` inside it is a plain call."""
    state = vars(lite)["_Lite__held"]
    check_parts_not_replaced(lite)
    return launch(state, partial(_call_users_run, lite, args, kwargs), (lite, args, kwargs))


def _call_users_run(lite: Lite, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    # Looked up in the process that runs it, because a decorated method may not survive pickling.
    return inspect.getattr_static(type(lite), "run").__get__(lite, type(lite))(*args, **kwargs)
