"""One translator for each precision class. A translator's docstring is its entry in the manual's table."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fabric_compat import legacy
from fabric_compat.diagnostics.notes import Note
from fabric_compat.translate.flags import parse_precision
from fabric_compat.translate.registry import PRECISION_REGISTRY, read_argument
from fabric_compat.translate.spec import ObjectSpec, format_keywords, format_source
from fabric_compat.utils.classes import list_fabric_bases

if TYPE_CHECKING:
    from fabric_compat.legacy.removed_class import RemovedClass


translates = PRECISION_REGISTRY.register
_TRAINER = "lightning.pytorch.plugins.precision"


def is_precision(value: object) -> bool:
    return "Precision" in list_fabric_bases(value) or PRECISION_REGISTRY.find(value) is not None


def precision_to_spec(old: object) -> ObjectSpec:
    translator = PRECISION_REGISTRY.find(old)
    new = old if translator is None else translator(old)
    if not isinstance(new, ObjectSpec):
        if "Precision" not in list_fabric_bases(new):
            problem = "is not a precision plugin" if translator is None else f"was translated to {format_source(new)}"
            raise TypeError(f"{type(old).__name__} {problem}. Use a class from `lightning.fabric.plugins`.")
        new = ObjectSpec("plugins", type(new).__name__, source=new)
    if translator is None:
        return new
    note = Note("FC202", format_source(old), f"`{new}` from `lightning.fabric.plugins`")
    return ObjectSpec(new.package, new.name, new.arguments, (note, *new.notes), new.source)


@translates(legacy.PrecisionPlugin, f"{_TRAINER}.precision.Precision", to="Precision")
def full(old: legacy.PrecisionPlugin) -> ObjectSpec:
    """`Precision()`"""
    _require_width(old, "32-true")
    return ObjectSpec("plugins", "Precision")


@translates(legacy.DoublePrecisionPlugin, f"{_TRAINER}.double.DoublePrecision", to="DoublePrecision")
def double(old: legacy.PrecisionPlugin) -> ObjectSpec:
    """`DoublePrecision()`"""
    _require_width(old, "64-true")
    return ObjectSpec("plugins", "DoublePrecision")


def _require_width(old: legacy.PrecisionPlugin, name: str) -> None:
    if parse_precision(old.precision) != name:
        raise TypeError(
            f"{type(old).__name__} overrides precision. Pass {format_keywords(precision=old.precision)} instead."
        )


@translates(legacy.MixedPrecisionPlugin, f"{_TRAINER}.amp.MixedPrecision", to="MixedPrecision")
def mixed(old: RemovedClass) -> ObjectSpec:
    """`MixedPrecision(precision, device, scaler)`"""
    arguments = {"precision": parse_precision(old.precision), "device": old.device, "scaler": old.scaler}
    return ObjectSpec("plugins", "MixedPrecision", arguments)


@translates(f"{_TRAINER}.half.HalfPrecision", to="HalfPrecision")
def half(old: legacy.PrecisionPlugin) -> ObjectSpec:
    """`HalfPrecision(precision)`"""
    return ObjectSpec("plugins", "HalfPrecision", {"precision": old.precision})


@translates(legacy.FullyShardedNativeMixedPrecisionPlugin, f"{_TRAINER}.fsdp.FSDPPrecision", to="FSDPPrecision")
def fully_sharded(old: RemovedClass) -> ObjectSpec:
    """`FSDPPrecision(precision, scaler)`"""
    device = read_argument(old, "device")
    notes = (
        ()
        if device in (None, "cuda")
        else (Note("FC204", format_keywords(device=device), "the `accelerator` argument"),)
    )
    return ObjectSpec(
        "plugins", "FSDPPrecision", {"precision": parse_precision(old.precision), "scaler": old.scaler}, notes
    )


@translates(legacy.DeepSpeedPrecisionPlugin, f"{_TRAINER}.deepspeed.DeepSpeedPrecision", to="DeepSpeedPrecision")
def deepspeed(old: RemovedClass) -> ObjectSpec:
    """`DeepSpeedPrecision(precision)`"""
    notes = apex_notes(read_argument(old, "amp_type"), read_argument(old, "amp_level"))
    return ObjectSpec("plugins", "DeepSpeedPrecision", {"precision": parse_precision(old.precision)}, notes)


def apex_notes(amp_type: object, amp_level: object) -> tuple[Note, ...]:
    given = {"amp_type": None if amp_type == "native" else amp_type, "amp_level": amp_level}
    advice = "DeepSpeed's own mixed precision, without this Apex argument"
    return tuple(
        Note("FC204", format_keywords(**{name: value}), advice) for name, value in given.items() if value is not None
    )


@translates(legacy.TPUPrecisionPlugin, f"{_TRAINER}.xla.XLAPrecision", to="XLAPrecision")
def tpu(old: RemovedClass) -> ObjectSpec:
    """`XLAPrecision("32-true")` or `XLAPrecision("bf16-true")`"""
    return ObjectSpec("plugins", "XLAPrecision", {"precision": parse_precision(old.precision).replace("mixed", "true")})


@translates(legacy.ApexMixedPrecisionPlugin)
def apex(old: object) -> ObjectSpec:
    """refused"""
    raise TypeError(f'{type(old).__name__} needs Apex, which Fabric does not support. Pass precision="16-mixed".')
