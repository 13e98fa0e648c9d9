"""The removed precision classes."""

from __future__ import annotations

from fabric_compat.legacy.removed_class import RemovedClass


class PrecisionPlugin(RemovedClass):
    _successor = "Precision"
    precision: int | str = 32


class DoublePrecisionPlugin(PrecisionPlugin):
    _successor = "DoublePrecision"
    precision = 64


class MixedPrecisionPlugin(PrecisionPlugin):
    _successor = "MixedPrecision"
    _signatures = (("precision", "device", "scaler"),)
    _required = ("precision", "device")


class NativeMixedPrecisionPlugin(MixedPrecisionPlugin):
    _successor = MixedPrecisionPlugin._successor


class ShardedNativeMixedPrecisionPlugin(NativeMixedPrecisionPlugin):
    pass


class FullyShardedNativeMixedPrecisionPlugin(NativeMixedPrecisionPlugin):
    pass


class FullyShardedNativeNativeMixedPrecisionPlugin(FullyShardedNativeMixedPrecisionPlugin):
    pass


class ApexMixedPrecisionPlugin(PrecisionPlugin):
    _signatures = (("amp_level",),)


class DeepSpeedPrecisionPlugin(PrecisionPlugin):
    _successor = "DeepSpeedPrecision"
    _signatures = (("precision", "amp_type", "amp_level"),)
    _required = ("precision",)


class TPUPrecisionPlugin(PrecisionPlugin):
    _successor = "XLAPrecision"


class TPUBf16PrecisionPlugin(TPUPrecisionPlugin):
    precision = "bf16"


# The spellings of `lightning_lite`.
class NativeMixedPrecision(MixedPrecisionPlugin):
    _successor = MixedPrecisionPlugin._successor


class DeepSpeedPrecision(DeepSpeedPrecisionPlugin):
    _successor = DeepSpeedPrecisionPlugin._successor


class TPUPrecision(TPUPrecisionPlugin):
    _successor = TPUPrecisionPlugin._successor


class TPUBf16Precision(TPUBf16PrecisionPlugin):
    pass
