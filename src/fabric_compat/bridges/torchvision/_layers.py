"""The layers that torchvision has removed."""

from __future__ import annotations

from collections.abc import Callable

from torch import nn

from fabric_compat.bridges.table import import_target


class ConvBNActivation(nn.Sequential):
    """The convolution, normalization and activation of MobileNetV2, with the arguments of torchvision 0.9."""

    def __init__(
        self,
        in_planes: int,
        out_planes: int,
        kernel_size: int = 3,
        stride: int = 1,
        groups: int = 1,
        norm_layer: Callable[..., nn.Module] | None = None,
        activation_layer: Callable[..., nn.Module] | None = None,
        dilation: int = 1,
    ) -> None:
        build = import_target("torchvision.ops:Conv2dNormActivation")
        norm, activation = norm_layer or nn.BatchNorm2d, activation_layer or nn.ReLU6
        super().__init__(*build(in_planes, out_planes, kernel_size, stride, None, groups, norm, activation, dilation))
        self.out_channels = out_planes
