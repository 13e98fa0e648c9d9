"""The steps that settle the accelerator and the devices."""

from __future__ import annotations

from fabric_compat.config.releases import Release
from fabric_compat.diagnostics.notes import Note
from fabric_compat.translate.accelerators import get_hardware
from fabric_compat.translate.flags import parse_devices, parse_tpu_cores
from fabric_compat.translate.result import Devices, Host, LegacyArguments
from fabric_compat.translate.spec import ObjectSpec, format_keywords, quote_keywords

XLA_STRATEGIES = ("XLAStrategy", "SingleDeviceXLAStrategy", "XLAFSDPStrategy")
_NO_DEVICES: tuple[Devices, ...] = (0, [])


def translate_device_flags(draft: LegacyArguments, release: Release) -> LegacyArguments:
    """Move `gpus` and `tpu_cores` into `accelerator` and `devices`."""
    if draft.devices is not None:
        draft = _shift_tpu_index(draft.change(devices=parse_devices("devices", draft.devices)), release)
    asked = {"gpus": draft.gpus, "tpu_cores": draft.tpu_cores}
    given = {flag: value for flag, value in asked.items() if value is not None}
    used = {flag: value for flag, value in given.items() if parse_devices(flag, value) not in _NO_DEVICES}
    for flag, value in given.items():
        if flag not in used:
            draft = _without_empty_flag(draft, flag, value, release, alone=not used)
    return _with_flag(draft, used) if used else draft


def _shift_tpu_index(draft: LegacyArguments, release: Release) -> LegacyArguments:
    is_old_index = isinstance(draft.devices, list) and draft.devices not in ([], [0])
    if not (release.counts_tpu_cores_from_one and get_hardware(draft.accelerator) == "tpu" and is_old_index):
        return draft
    shifted = parse_tpu_cores("devices", draft.devices)
    advice = f'{quote_keywords(devices=shifted)} on Fabric or with `release="2"`'
    return draft.change(Note("FC109", format_keywords(devices=draft.devices), advice), devices=shifted)


def _without_empty_flag(
    draft: LegacyArguments, flag: str, value: object, release: Release, *, alone: bool
) -> LegacyArguments:
    advice = (
        quote_keywords(accelerator="cpu") if alone and draft.accelerator is None else "the other arguments without it"
    )
    draft = draft.change(Note("FC101" if flag == "gpus" else "FC102", format_keywords(**{flag: value}), advice))
    if alone and release.dropped_devices_beside_no_gpus and draft.devices not in (None, "auto", 1):
        return draft.change(
            Note("FC402", format_keywords(devices=draft.devices, **{flag: value}), quote_keywords(devices="auto"))
        )
    return draft


def _with_flag(draft: LegacyArguments, used: dict[str, object]) -> LegacyArguments:
    flag, value = next(iter(used.items()))
    if flag == "gpus":
        number, hardware, devices = "FC101", "cuda", parse_devices(flag, value)
    else:
        number, hardware, devices = "FC102", "tpu", parse_tpu_cores(flag, value)
    accelerator = hardware if draft.accelerator in (None, "gpu") else draft.accelerator
    if get_hardware(accelerator) == "cpu":
        devices = as_process_count(devices)
    advice = quote_keywords(accelerator=accelerator, devices=devices)
    notes = [Note(number, format_keywords(**{flag: value}), advice)]
    if draft.devices is not None:
        notes.append(Note("FC106", format_keywords(devices=draft.devices, **{flag: value}), advice))
    if len(used) > 1:
        notes.append(Note("FC107", format_keywords(**used), advice))
    return draft.change(*notes, accelerator=accelerator, devices=devices)


def as_process_count(devices: Devices) -> Devices:
    """A choice of GPUs as a number of CPU processes. "All of them" has no number, and becomes one."""
    if isinstance(devices, list):
        return len(devices)
    return "auto" if devices == -1 else devices


def get_strategy_hardware(draft: LegacyArguments) -> str | None:
    """The hardware that the strategy object is tied to, if any."""
    if isinstance(draft.strategy, ObjectSpec) and draft.strategy.is_a(*XLA_STRATEGIES):
        return "tpu"
    device = next(iter(draft.part("parallel_devices") or [draft.part("device")]))
    if device is None:
        return None
    kind = "cuda" if isinstance(device, int) else str(device).partition(":")[0]
    return "tpu" if kind == "xla" else kind


def choose_accelerator(draft: LegacyArguments, release: Release, host: Host | None) -> LegacyArguments:
    tied = get_strategy_hardware(draft)
    if tied is not None and draft.accelerator in (None, "auto", "gpu" if tied in ("cuda", "mps") else tied):
        draft = draft.change(accelerator=tied)
    elif draft.accelerator is None and draft.strategy in ("xla", "xla_fsdp", "single_xla"):
        draft = draft.change(accelerator="tpu")
    elif draft.accelerator is None and release.default_accelerator == "cpu":
        draft = draft.change(Note("FC110", "accelerator=None", quote_keywords(accelerator="cpu")), accelerator="cpu")
    elif tied is not None and get_hardware(draft.accelerator) not in (tied, None):
        raise ValueError(
            f"{format_keywords(accelerator=draft.accelerator)} conflicts with the strategy's {tied} device."
        )
    if isinstance(draft.accelerator, ObjectSpec):
        return draft
    name = draft.accelerator or "auto"
    if release.gpu_needs_devices and draft.devices is None and tied is None:
        if name == "gpu":
            raise ValueError(f'accelerator="gpu" needed `devices` in Lightning {release.name}. Add devices=1.')
        name = "cpu" if name == "auto" else name
    if name == "gpu" and not release.gpu_includes_mps:
        name = "cuda"
    return draft.change(accelerator=name if host is None else _available(name, release, host))


def _available(name: str, release: Release, host: Host) -> str:
    """Choose here rather than in Fabric, whose search asks a cloud metadata server whenever torch-xla is installed."""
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


def choose_devices(draft: LegacyArguments, release: Release) -> LegacyArguments:
    devices = "auto" if draft.devices is None else draft.devices
    on_cpu = get_hardware(draft.accelerator) == "cpu"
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
    draft = draft.change(devices=devices)
    fixed = _devices_of_strategy(draft)
    if fixed is not None and _count(devices) not in (None, fixed):
        return draft.change(
            Note("FC114", format_keywords(devices=devices), quote_keywords(devices=fixed)), devices="auto"
        )
    return draft


def _devices_of_strategy(draft: LegacyArguments) -> int | None:
    if draft.part("parallel_devices"):
        return len(draft.part("parallel_devices"))
    return None if draft.part("device") is None else 1


def _count(devices: Devices) -> int | None:
    if isinstance(devices, list):
        return len(devices)
    return devices if isinstance(devices, int) and devices > 0 else None


def count_devices(draft: LegacyArguments, host: Host | None) -> int | None:
    """How many devices one machine will use, or `None` if only the machine can tell."""
    count = _devices_of_strategy(draft) or _count(draft.devices)
    hardware = get_hardware(draft.accelerator)
    if count is None and hardware in ("cpu", "mps"):
        return 1
    return host.gpus if count is None and host is not None and hardware == "cuda" else count
