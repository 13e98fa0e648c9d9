"""Translate accelerator objects. Stock ones become Fabric's, and the program's own pass through."""

from __future__ import annotations

from fabric_compat import legacy
from fabric_compat.diagnostics.notes import Note
from fabric_compat.legacy.accelerators import ACCELERATOR_PARTS
from fabric_compat.translate.registry import list_overridden, read_argument
from fabric_compat.translate.spec import ObjectSpec, format_source, quote_keywords
from fabric_compat.utils.classes import class_key, list_fabric_bases

FABRIC_NAMES = {"CPUAccelerator": "cpu", "CUDAAccelerator": "cuda", "MPSAccelerator": "mps", "XLAAccelerator": "tpu"}
_OLD_CLASSES = {
    class_key(legacy.CPUAccelerator): "CPUAccelerator",
    class_key(legacy.GPUAccelerator): "CUDAAccelerator",
    class_key(legacy.TPUAccelerator): "XLAAccelerator",
    "lightning.pytorch.accelerators.cpu.CPUAccelerator": "CPUAccelerator",
    "lightning.pytorch.accelerators.cuda.CUDAAccelerator": "CUDAAccelerator",
    "lightning.pytorch.accelerators.mps.MPSAccelerator": "MPSAccelerator",
    "lightning.pytorch.accelerators.xla.XLAAccelerator": "XLAAccelerator",
}


def is_accelerator(value: object) -> bool:
    return "Accelerator" in list_fabric_bases(value) or legacy.Accelerator in type(value).__mro__


def accelerator_to_spec(old: object, *, unpacked: bool = False) -> ObjectSpec:
    """Translate an accelerator object.

    `unpacked` says that the caller has taken out the plugins that it held in 1.5.
    """
    if not is_accelerator(old):
        raise TypeError(f"accelerator={format_source(old)} is not an accelerator object. Pass its name, such as 'cpu'.")
    if not unpacked and any(read_argument(old, name) is not None for name in ACCELERATOR_PARTS):
        raise ValueError(
            f"{format_source(old)} holds a plugin of its own, so pass it as `accelerator=`, not in a strategy."
        )
    base = next((cls for cls in type(old).__mro__ if class_key(cls) in _OLD_CLASSES), None)
    names = list_overridden(old, base or type(old))
    if base is not None and not names:
        name = _OLD_CLASSES[class_key(base)]
        return ObjectSpec(
            "accelerators",
            name,
            notes=(Note("FC203", format_source(old), quote_keywords(accelerator=FABRIC_NAMES[name])),),
        )
    lost = [name for name in names if not hasattr(base, name) or "Accelerator" not in list_fabric_bases(old)]
    if lost or "Accelerator" not in list_fabric_bases(old):
        problem = f"overrides {', '.join(lost)}, which Fabric never calls" if lost else "names no hardware"
        raise TypeError(f"{type(old).__name__} {problem}. Subclass a class from `lightning.fabric.accelerators`.")
    return ObjectSpec("accelerators", type(old).__name__, source=old)


def get_hardware(accelerator: str | ObjectSpec | None) -> str | None:
    """Return the name of the hardware that an accelerator flag or object stands for, if it is known."""
    if not isinstance(accelerator, ObjectSpec):
        return accelerator
    classes = {accelerator.name, *(cls.__name__ for cls in type(accelerator.source).__mro__)}
    return next((name for cls, name in FABRIC_NAMES.items() if cls in classes), None)
