"""The changes that this package makes to other libraries and to the whole process.

Code makes such a change through one of the `Patch` objects below, so a search for its name finds the place, and the
manual's list is generated from them. A few changes are only named at their place, and have no recorded undo: the two
that are made in every step, and the entries in torch's own registries, which have no way to remove one.
"""

from __future__ import annotations

import atexit
import signal
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from functools import wraps
from types import FrameType
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")
SignalHandler = Callable[[int, FrameType | None], object] | int | None

PATCHES: list[Patch] = []


class Patch:
    """One kind of global change, with the steps that undo what has been applied so far.

    Args:
        when: What makes the change.
        target: What is changed.
        reason: Why it is changed, as a sentence.
        undone: When this package undoes the change.
    """

    def __init__(self, *, when: str, target: str, reason: str, undone: str = "Never") -> None:
        self.when, self.target, self.reason, self.undone = when, target, reason, undone
        self._undo_steps: list[Callable[[], object]] = []
        PATCHES.append(self)

    @property
    def is_applied(self) -> bool:
        return bool(self._undo_steps)

    def record(self, undo: Callable[[], object]) -> None:
        """Record how to undo a change that the caller has made, such as adding a hook or a signal handler."""
        self._undo_steps.append(undo)

    def set_attribute(self, owner: object, name: str, value: object) -> None:
        """Set an attribute of a module, class, function or other object."""
        own = getattr(owner, "__dict__", {})
        # `__defaults__`, `__class__` and `cell_contents` are stored by a descriptor of the type.
        is_in_descriptor = any(hasattr(vars(cls).get(name), "__set__") for cls in type(owner).__mro__)
        if is_in_descriptor or name in own:
            previous = getattr(owner, name) if is_in_descriptor else own[name]
            setattr(owner, name, value)
            self.record(lambda: setattr(owner, name, previous))
        else:
            setattr(owner, name, value)
            self.record(lambda: delattr(owner, name))

    def wrap(self, owner: object, name: str, function: Callable[..., object]) -> None:
        """Route calls of a function or method to `function`, which gets today's first and then the arguments."""
        today = getattr(owner, name)

        @wraps(today)
        def call(*args: object, **kwargs: object) -> object:
            return function(today, *args, **kwargs)

        self.set_attribute(owner, name, call)

    def set_item(self, mapping: MutableMapping[K, V], key: K, value: V) -> None:
        """Set an entry of a mapping, such as `os.environ` or a module's `vars`."""
        if key in mapping:
            previous = mapping[key]
            self.record(lambda: mapping.__setitem__(key, previous))
        else:
            self.record(lambda: mapping.pop(key, None))
        mapping[key] = value

    def set_default(self, mapping: MutableMapping[K, V], key: K, value: V) -> None:
        """Set an entry of a mapping, unless the mapping has it."""
        if key not in mapping:
            self.set_item(mapping, key, value)

    def set_signal_handler(self, number: int, handler: SignalHandler) -> SignalHandler:
        """Install a signal handler, and return the previous one."""
        previous = signal.signal(number, handler)
        self.record(lambda: signal.signal(number, previous))
        return previous

    def call_at_exit(self, function: Callable[[], object]) -> None:
        """Register an exit hook."""
        atexit.register(function)
        self.record(lambda: atexit.unregister(function))

    def undo(self, *, keep: int = 0) -> None:
        """Undo the recorded changes, newest first, except for the oldest `keep`."""
        while len(self._undo_steps) > keep:
            self._undo_steps.pop()()

    @contextmanager
    def temporarily(self) -> Iterator[None]:
        """Undo, at the end of the block, the changes that were recorded inside it."""
        count = len(self._undo_steps)
        try:
            yield
        finally:
            self.undo(keep=count)


IMPORT_HOOK = Patch(
    when="`run`, `install`",
    target="`sys.meta_path`, and the class of Lightning's modules",
    reason="The hook provides the old import paths, and applies bridges when their library is imported.",
)
PAUSED_COLLECTOR = Patch(
    when="`run`, `install`",
    target="The garbage collector",
    reason="Importing torch and Lightning is faster without it.",
    undone="After the import",
)
CHILD_ENVIRONMENT = Patch(
    when="`run`, `install`",
    target="`PYTHONPATH`, `HYDRA_FULL_ERROR`, the `FABRIC_COMPAT_*` variables and, on request, "
    "`TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD`",
    reason="Child processes get the same import hook and settings.",
)
OLD_SIGNATURES = Patch(
    when="`run`, `install`",
    target="The constructors and subclass checks of Lightning's strategies, precision plugins and accelerators",
    reason="These classes kept their names, and old programs pass them old arguments.",
)
OLD_SUBCLASSES = Patch(
    when="`run`, `install`",
    target="`__init_subclass__` and the old methods of Lightning's base classes, such as `ClusterEnvironment`",
    reason="Subclasses that were written for 1.x implement other methods.",
)
STOCK_TRAINER = Patch(
    when="`run`, `install`",
    target="`Trainer.__init__` of Lightning 2",
    reason="Under the default release, old arguments select a release that had them.",
)
TRAINER_CLASSES = Patch(
    when="A 1.x release",
    target="The methods of `LightningModule`, `LightningDataModule`, `LightningCLI`, the callbacks and the loggers",
    reason="Old programs call them with old arguments, and their subclasses call removed ones.",
    undone="By an `install` of another release",
)
TRAINER_HOOKS = Patch(
    when="The first old Trainer",
    target="The functions in Lightning's `trainer.call`, and its list of hooks that may log",
    reason="They call an old Trainer's hooks as its release did. Any other Trainer is passed through.",
)
TRAINER_HELPERS = Patch(
    when="An old Trainer's `fit`, `test` and so on",
    target="Lightning's helpers that check the model, read checkpoints, and request and start loaders",
    reason="They refuse what 1.x accepted, or start a loader at another moment.",
    undone="After the call",
)
BRIDGES = Patch(
    when="`run`, `install`",
    target="The names and functions in the list of bridges",
    reason="Old programs use what these libraries have removed.",
)
TORCH_LOAD = Patch(
    when="`run`, `install`",
    target="`torch.load`, torch's safe globals, and a filter for its warning about pickle protocols",
    reason="Old programs load plain data and their own models with a bare `torch.load`.",
)
FAILURE_ADVICE = Patch(
    when="`run`",
    target="An exit hook",
    reason="One line of advice follows an error that has a known cause.",
)
CPU_REHEARSAL = Patch(
    when="`--accelerator cpu`",
    target="`.cuda()`, `.to()`, the tensor factories, `torch.cuda`, and torch's registries of deserializers, "
    "TorchScript operators and methods of lazy parameters",
    reason="A GPU program can be rehearsed on the CPU.",
    undone="By an `install` with other hardware. Its entries in torch's registries stay, without effect",
)
CUDNN_DEFAULTS = Patch(
    when="The constructor of `Lite`",
    target="cuDNN's benchmark flag, and deterministic mode",
    reason="Releases 1.5 to 1.7 reset both.",
)
WARNING_FILTERS = Patch(
    when="The first warning",
    target="`warnings.filters`",
    reason="Python hides a `DeprecationWarning` outside `__main__`.",
)
ENGINE_VARIABLES = Patch(
    when="Building a DeepSpeed or XLA strategy",
    target="`DS_ACCELERATOR` or `CPU_NUM_DEVICES`, if unset",
    reason="DeepSpeed and torch-xla choose their devices from these variables.",
)
ZERO_GRAD_DEFAULT = Patch(
    when="`Lite.run`, an old Trainer",
    target="The default of `zero_grad` on `Optimizer` and `Module`",
    reason="torch 1.x left zeros where 2.x leaves `None`.",
    undone="After `Lite.run` or `fit`, unless a `Lite` works outside `run`",
)
LOADER_ARGUMENTS = Patch(
    when="`Lite.run`",
    target="The constructors of `DataLoader` and `BatchSampler`",
    reason="Their arguments are recorded, so that a loader can be rebuilt with a distributed sampler.",
    undone="After `Lite.run`",
)
BACKWARD_FLAG = Patch(
    when="`Lite.backward`",
    target="A global flag in Fabric's wrappers",
    reason="Fabric rejects a backward pass that it has not started.",
    undone="After the call",
)
METHOD_GUARD = Patch(
    when="A call of a model's own method",
    target="A global forward hook",
    reason="The hook detects a method that runs layers without DDP's knowledge.",
    undone="After the call",
)
JOB_VARIABLES = Patch(
    when="Launching ranks, `distribution.initialize`",
    target="`MASTER_PORT`, `LOCAL_RANK` and the other variables that describe a job",
    reason="Fabric and torch read a process's place in the job from them.",
)
SUPERVISOR = Patch(
    when="Launching ranks",
    target="Signal handlers, the wake-up descriptor, `sys.excepthook`, exit and fork hooks, and `FABRIC_COMPAT_PARENT`",
    reason="A failure of one rank ends all ranks, and its cause is printed last.",
    undone="Partly, when the ranks have ended",
)
FRESH_STORE = Patch(
    when="Launching under torchrun",
    target="torch's handler of `env://`",
    reason="After a restart, torchrun's store still has the addresses of the earlier attempt's ranks.",
    undone="When the process group exists",
)
HYDRA_ARGUMENTS = Patch(
    when="Launching in a Hydra sweep",
    target="`sys.argv`",
    reason="The other ranks get the folder of this sweep.",
    undone="When they have started",
)
FLIGHT_RECORDER = Patch(
    when="Importing `Lite`, `Checkpoint` or a metric on torch 2.9",
    target="`TORCH_FR_BUFFER_SIZE`, if unset",
    reason="A deadlock is proven from torch's record of collectives, which later versions keep by default.",
)
RANK_MONITOR = Patch(
    when="A job of several ranks",
    target="An exit hook",
    reason="The other ranks learn that this rank has ended.",
)
EXIT_PAUSE = Patch(
    when="Several ranks on the CPU",
    target="An exit hook",
    reason="A short pause lets gloo's threads finish before Python shuts down.",
)
PREEMPTION = Patch(
    when="`preemptible=True`",
    target="The handlers of SIGTERM and SIGUSR1, and the start of a loader's workers",
    reason="The job saves a checkpoint before it ends, so its workers have to outlast the signal.",
    undone="The handlers, in a forked child",
)
CSV_LOG = Patch(
    when="A restore, with a `CSVLogger` of a fixed version",
    target="The check with which that logger deletes its old file",
    reason="A resumed run appends to its log.",
    undone="Once the logger has started",
)
GRADIENT_CLIPPING = Patch(
    when="FSDP, DeepSpeed, XLA and meshes",
    target="`clip_grad_norm_` and `clip_grad_value_`",
    reason="Clipping must see the full gradient, not one shard.",
)
DEEPSPEED_ZERO_GRAD = Patch(
    when="DeepSpeed",
    target="`Module.zero_grad`",
    reason="ZeRO keeps gradients outside the parameters.",
)
DEEPSPEED_CPU_OPERATOR = Patch(
    when="DeepSpeed on the CPU",
    target="One of DeepSpeed's compiled operators",
    reason="It is switched off, because it would be compiled at start-up.",
)
DEEPSPEED_STATE_DICT = Patch(
    when="DeepSpeed stage 3",
    target="`Module._save_to_state_dict` and `_load_from_state_dict`",
    reason="Parameters are empty between uses, so they are gathered layer by layer.",
)
DTENSOR_REDUCTIONS = Patch(
    when="Meshes",
    target="DTensor's handlers of sums, norms, `copy_` and similar operators",
    reason="A sum or norm of a sharded weight gives the value of the full weight.",
)
DTENSOR_ASSIGNMENTS = Patch(
    when="Meshes",
    target="`DTensor.data`",
    reason="Assigning to it would leave a sharded weight as it was.",
)
AVERAGED_MODEL = Patch(
    when="Meshes, FSDP and DeepSpeed",
    target="`AveragedModel.update_parameters`",
    reason="It would average shards with whole weights, or average nothing.",
)
RECORDED_CONSTRUCTION = Patch(
    when="`init_module(empty_init=True)` on a mesh or under FSDP, and `setup_pretrained`",
    target="torch's hooks for new parameters, buffers and submodules",
    reason="They find the modules whose initialization is recorded.",
    undone="At the end of the block",
)
MESH_OPTIMIZER_HOOK = Patch(
    when="Meshes",
    target="A step hook on all optimizers",
    reason="An optimizer that holds replaced parameters would train nothing.",
)
VERIFY_PROBE = Patch(
    when="`verify`",
    target="`sys.meta_path`, seeding functions, loaders, `backward` and global hooks, in the two programs",
    reason="The probe records each optimizer step.",
)
