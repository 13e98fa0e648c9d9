"""A ResNet-18 and a small GPT, with random data for each."""

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset


def convolution(inputs: int, outputs: int, size: int, stride: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.long = nn.Sequential(
            convolution(inputs, outputs, 3, stride), nn.ReLU(), convolution(outputs, outputs, 3, 1)
        )
        self.short = nn.Identity() if stride == 1 else convolution(inputs, outputs, 1, stride)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.long(x) + self.short(x)).relu()


def resnet(is_tiny: bool) -> nn.Module:
    widths = [4, 8] if is_tiny else [64, 64, 64, 128, 128, 256, 256, 512, 512]
    stem = [convolution(3, widths[0], 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], 1000)]
    return nn.Sequential(*stem, *map(Residual, widths, widths[1:]), *head)


def images(count: int, is_tiny: bool) -> TensorDataset:
    side = 32 if is_tiny else 224
    return TensorDataset(torch.randn(count, 3, side, side), torch.randint(1000, (count,)))


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv, self.mix = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width)), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = self.qkv(x).unflatten(2, (3, 8, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    """Returns one row of logits for each token of the batch."""

    def __init__(self, is_tiny: bool) -> None:
        super().__init__()
        (words, length), (width, depth) = text_size(is_tiny), (32, 1) if is_tiny else (512, 8)
        self.words, self.places = nn.Embedding(words, width), nn.Parameter(torch.zeros(length, width))
        self.blocks = nn.Sequential(*(Block(width) for _ in range(depth)), nn.LayerNorm(width), nn.Linear(width, words))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.blocks(self.words(tokens) + self.places).flatten(0, 1)


def text_size(is_tiny: bool) -> tuple[int, int]:
    """Of the vocabulary, and of a sample."""
    return (64, 8) if is_tiny else (8192, 256)


def texts(count: int, is_tiny: bool) -> TensorDataset:
    words, length = text_size(is_tiny)
    tokens = torch.randint(words, (count, length + 1))
    return TensorDataset(tokens[:, :-1], tokens[:, 1:])
