"""Fill in the functions of `torch.cuda` that a CPU-only build leaves out."""

import os
from types import SimpleNamespace

import fake_cuda_core as core
import torch
from torch import cuda

PROPERTIES = SimpleNamespace(name="Simulated GPU", major=7, minor=5, total_memory=2**36, multi_processor_count=1)
_initialized_in_process = None


def count_cards():
    count, visible = int(os.environ["FAKE_CUDA"]), os.environ.get("CUDA_VISIBLE_DEVICES")
    return count if visible is None else min(count, len([card for card in visible.split(",") if card]))


def initialize():
    global _initialized_in_process
    _initialized_in_process = os.getpid()
    cuda.default_generators = tuple(map(core.get_generator, range(count_cards())))


def is_in_bad_fork():
    """Return whether this process was forked after CUDA was used, in which case torch refuses to use it."""
    return _initialized_in_process not in (None, os.getpid())


def forget_context_after_fork():
    if is_in_bad_fork():
        cuda._initialized = False


def set_device(index):
    cuda._lazy_init()
    if index >= count_cards():
        raise RuntimeError("CUDA error: invalid device ordinal")
    core.set_device(index)


def exchange_device(index):
    if index < 0:
        return -1
    before = core.get_device()
    set_device(index)
    return before


def do_nothing(*_, **__):
    pass


def find_index(device):
    return cuda._get_device_index(device, optional=True)


def get_usage(device=None):
    return core.get_card_usage(find_index(device) if cuda.is_initialized() else 0)


class Stream(torch.Stream):
    """All streams share one queue, so none has to wait for another."""

    def __new__(cls, device=None, priority=0, **_):
        return super().__new__(cls, torch.device("cuda", find_index(device)))

    wait_stream = wait_event = do_nothing

    def record_event(self, event=None):
        (event := event or Event()).record()
        return event


class Event:
    __init__ = wait = do_nothing
    _place = 0

    def record(self, stream=None):
        self._place = core.count_queued()

    def synchronize(self):
        core.synchronize()

    def query(self):
        return core.count_finished() >= self._place

    def elapsed_time(self, other):
        return 0.0


def scatter(tensor, cards, sizes, dim, streams):
    """Split a batch for `DataParallel`."""
    return [part.to(card) for part, card in zip(tensor.chunk(len(cards), dim), cards, strict=False)]


def install():
    vars(torch._C).update(
        _accelerator_getAccelerator=lambda: torch.device("cuda"),
        _cuda_clearCublasWorkspaces=do_nothing,
        _cuda_emptyCache=do_nothing,
        _cuda_getCurrentRawStream=lambda *_: 0,
        _cuda_getDevice=core.get_device,
        _cuda_getDeviceCount=count_cards,
        _cuda_init=initialize,
        _cuda_isCurrentStreamCapturing=lambda: False,
        _cuda_setDevice=set_device,
        _cuda_sleep=do_nothing,
        _cuda_synchronize=core.synchronize,
        _scatter=scatter,
    )
    torch.accelerator.current_stream = lambda device=None: Stream(device)  # Dynamo needs a distinct function.
    vars(cuda).update(
        _cudart=object(),
        _exchange_device=exchange_device,
        _is_in_bad_fork=is_in_bad_fork,
        _maybe_exchange_device=lambda index: exchange_device(index),  # Dynamo needs two distinct functions.
        current_stream=Stream,
        default_stream=Stream,
        device_count=count_cards,
        Event=Event,
        get_device_properties=lambda *_: PROPERTIES,
        host_memory_stats=lambda: {"allocated_bytes.current": core.get_pinned_usage().allocated},
        is_available=lambda: count_cards() > 0,
        is_bf16_supported=lambda *_, **__: True,
        max_memory_allocated=lambda device=None: get_usage(device).peak,
        max_memory_reserved=lambda device=None: get_usage(device).reserved,
        mem_get_info=lambda *_: (PROPERTIES.total_memory, PROPERTIES.total_memory),
        memory_allocated=lambda device=None: get_usage(device).allocated,
        memory_reserved=lambda device=None: get_usage(device).reserved,
        memory_stats=lambda *_: {},
        reset_peak_memory_stats=lambda device=None: get_usage(device).reset_peak(),
        set_stream=do_nothing,
        Stream=Stream,
        # This one is the simulator's own.
        host_syncs=core.count_host_syncs,
    )
    vars(cuda.nvtx).update(range_push=do_nothing, range_pop=do_nothing)
    cuda._queued_calls.clear()  # These check the driver and the card's architecture.
    os.register_at_fork(after_in_child=forget_context_after_fork)
