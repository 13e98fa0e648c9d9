"""Translate `gpus` and `tpu_cores`, and choose the accelerator and the devices."""

from __future__ import annotations

from fabric_compat.config.releases import Release
from fabric_compat.diagnostics.notes import Note
from fabric_compat.translate.accelerators import get_hardware
from fabric_compat.translate.flags import parse_devices, parse_tpu_cores
from fabric_compat.translate.result import Host, LegacyArguments
from fabric_compat.translate.spec import Devices, ObjectSpec, format_keywords, quote_keywords

XLA_STRATEGIES = ("XLAStrategy", "SingleDeviceXLAStrategy", "XLAFSDPStrategy")
_NO_DEVICES: tuple[Devices, ...] = (0, [])


def translate_device_flags(arguments: LegacyArguments, release: Release) -> LegacyArguments:
    """Move `gpus` and `tpu_cores` into `accelerator` and `devices`."""
    if arguments.devices is not None:
        arguments = _shift_tpu_index(arguments.change(devices=parse_devices("devices", arguments.devices)), release)
    asked = {"gpus": arguments.gpus, "tpu_cores": arguments.tpu_cores}
    given = {flag: value for flag, value in asked.items() if value is not None}
    used = {flag: value for flag, value in given.items() if parse_devices(flag, value) not in _NO_DEVICES}
    for flag, value in given.items():
        if flag not in used:
            arguments = _drop_empty_flag(arguments, flag, value, release, alone=not used)
    return _convert_flag(arguments, used) if used else arguments


def _shift_tpu_index(arguments: LegacyArguments, release: Release) -> LegacyArguments:
    is_old_index = isinstance(arguments.devices, list) and arguments.devices not in ([], [0])
    if not (release.counts_tpu_cores_from_one and get_hardware(arguments.accelerator) == "tpu" and is_old_index):
        return arguments
    shifted = parse_tpu_cores("devices", arguments.devices)
    advice = f'{quote_keywords(devices=shifted)} on Fabric or with `release="2"`'
    return arguments.change(Note("FC109", format_keywords(devices=arguments.devices), advice), devices=shifted)


def _drop_empty_flag(
    arguments: LegacyArguments, flag: str, value: object, release: Release, *, alone: bool
) -> LegacyArguments:
    advice = (
        quote_keywords(accelerator="cpu")
        if alone and arguments.accelerator is None
        else "the other arguments without it"
    )
    arguments = arguments.change(Note("FC101" if flag == "gpus" else "FC102", format_keywords(**{flag: value}), advice))
    if alone and release.dropped_devices_beside_no_gpus and arguments.devices not in (None, "auto", 1):
        return arguments.change(
            Note("FC402", format_keywords(devices=arguments.devices, **{flag: value}), quote_keywords(devices="auto"))
        )
    return arguments


def _convert_flag(arguments: LegacyArguments, used: dict[str, object]) -> LegacyArguments:
    """Turn the first flag in `used` into `accelerator` and `devices`: `gpus=2` becomes `"cuda"` and `2`."""
    flag, value = next(iter(used.items()))
    if flag == "gpus":
        code, hardware, devices = "FC101", "cuda", parse_devices(flag, value)
    else:
        code, hardware, devices = "FC102", "tpu", parse_tpu_cores(flag, value)
    accelerator = hardware if arguments.accelerator in (None, "gpu") else arguments.accelerator
    if get_hardware(accelerator) == "cpu":
        devices = as_process_count(devices)
    advice = quote_keywords(accelerator=accelerator, devices=devices)
    notes = [Note(code, format_keywords(**{flag: value}), advice)]
    if arguments.devices is not None:
        notes.append(Note("FC106", format_keywords(devices=arguments.devices, **{flag: value}), advice))
    if len(used) > 1:
        notes.append(Note("FC107", format_keywords(**used), advice))
    return arguments.change(*notes, accelerator=accelerator, devices=devices)


def as_process_count(devices: Devices) -> Devices:
    """Convert a choice of GPUs to a number of CPU processes. All GPUs, or -1, becomes one process."""
    if isinstance(devices, list):
        return len(devices)
    return "auto" if devices == -1 else devices


def get_strategy_hardware(arguments: LegacyArguments) -> str | None:
    """Return the hardware that the strategy object is tied to, if any."""
    if isinstance(arguments.strategy, ObjectSpec) and arguments.strategy.is_a(*XLA_STRATEGIES):
        return "tpu"
    device = next(
        iter(arguments.get_strategy_argument("parallel_devices") or [arguments.get_strategy_argument("device")])
    )
    if device is None:
        return None
    kind = "cuda" if isinstance(device, int) else str(device).partition(":")[0]
    return "tpu" if kind == "xla" else kind


def choose_accelerator(arguments: LegacyArguments, release: Release, host: Host | None) -> LegacyArguments:
    tied = get_strategy_hardware(arguments)
    if tied is not None and arguments.accelerator in (None, "auto", "gpu" if tied in ("cuda", "mps") else tied):
        arguments = arguments.change(accelerator=tied)
    elif arguments.accelerator is None and arguments.strategy in ("xla", "xla_fsdp", "single_xla"):
        arguments = arguments.change(accelerator="tpu")
    elif arguments.accelerator is None and release.default_accelerator == "cpu":
        arguments = arguments.change(
            Note("FC110", "accelerator=None", quote_keywords(accelerator="cpu")), accelerator="cpu"
        )
    elif tied is not None and get_hardware(arguments.accelerator) not in (tied, None):
        raise ValueError(
            f"{format_keywords(accelerator=arguments.accelerator)} conflicts with the strategy's {tied} device."
        )
    if isinstance(arguments.accelerator, ObjectSpec):
        return arguments
    name = arguments.accelerator or "auto"
    if release.gpu_needs_devices and arguments.devices is None and tied is None:
        if name == "gpu":
            raise ValueError(f'accelerator="gpu" needed `devices` in Lightning {release.name}. Add devices=1.')
        name = "cpu" if name == "auto" else name
    if name == "gpu" and not release.gpu_includes_mps:
        name = "cuda"
    return arguments.change(accelerator=name if host is None else _choose_available(name, release, host))


def _choose_available(name: str, release: Release, host: Host) -> str:
    """Resolve `name` to hardware that exists.

    Fabric's own search asks a cloud metadata server if torch-xla is installed.
    """
    if name == "tpu" and host.simulates_tpu:
        return name
    probes = {"tpu": lambda: host.has_tpu, "mps": lambda: host.has_mps, "cuda": lambda: host.gpus > 0}
    gpus = ["mps", "cuda"] if release.gpu_includes_mps else ["cuda"]
    for candidate in {"auto": ["tpu", *gpus, "cpu"], "gpu": gpus}.get(name, [name]):
        if candidate not in probes or probes[candidate]():
            return candidate
    missing = "TPU that torch-xla can use (the `xla` extra installs it)" if name == "tpu" else "such GPU"
    rehearsal = " To rehearse on torch-xla's CPU backend, set PJRT_DEVICE=CPU." if name == "tpu" else ""
    raise RuntimeError(
        f"{format_keywords(accelerator=name)} was requested, but this machine has no {missing}. "
        f'To use the CPU, pass accelerator="cpu" or start with `fabric-compat run --accelerator cpu`.{rehearsal}'
    )


def choose_devices(arguments: LegacyArguments, release: Release) -> LegacyArguments:
    devices = "auto" if arguments.devices is None else arguments.devices
    on_cpu = get_hardware(arguments.accelerator) == "cpu"
    if on_cpu and release.cpu_devices_below_one_mean_one and devices in (0, -1):
        devices = 1
    if devices in _NO_DEVICES:
        raise ValueError(
            f"{format_keywords(devices=devices)} leaves nothing to run on. Pass 1 or more, or leave it out."
        )
    if on_cpu and (devices == -1 or isinstance(devices, list)):
        raise TypeError(
            f"{format_keywords(devices=devices)} names GPUs, but on the CPU `devices` is a number of processes."
        )
    arguments = arguments.change(devices=devices)
    fixed = _count_strategy_devices(arguments)
    if fixed is not None and _count_listed(devices) not in (None, fixed):
        return arguments.change(
            Note("FC114", format_keywords(devices=devices), quote_keywords(devices=fixed)), devices="auto"
        )
    return arguments


def _count_strategy_devices(arguments: LegacyArguments) -> int | None:
    if arguments.get_strategy_argument("parallel_devices"):
        return len(arguments.get_strategy_argument("parallel_devices"))
    return None if arguments.get_strategy_argument("device") is None else 1


def _count_listed(devices: Devices) -> int | None:
    if isinstance(devices, list):
        return len(devices)
    return devices if isinstance(devices, int) and devices > 0 else None


def count_devices(arguments: LegacyArguments, host: Host | None) -> int | None:
    """Return how many devices one machine will use, or `None` if that depends on an unknown host."""
    count = _count_strategy_devices(arguments) or _count_listed(arguments.devices)
    hardware = get_hardware(arguments.accelerator)
    if count is None and hardware in ("cpu", "mps"):
        return 1
    return host.gpus if count is None and host is not None and hardware == "cuda" else count
