"""Seeded batches of every kind, and a way to record what a metric makes of them."""

import random

import torch

SHAPES = {
    # The shape of one sample's prediction, its bound if it is a label, and the same for the target.
    "binary": ((), None, (), 2),
    "column": ((1,), None, (1,), 2),
    "labels": ((), 3, (), 3),
    "scores": ((3,), None, (), 3),
    "absent": ((3,), None, (), 2),
    "multilabel": ((3,), None, (3,), 2),
    "label_rows": ((3,), 2, (3,), 2),
    "pixels": ((3, 2, 2), None, (2, 2), 3),
}


def draw(seed, *shape, bound=None):
    """Return labels below the bound, or else probabilities with ties. Python's generator is the same everywhere."""
    generator = random.Random(seed)
    values = [generator.random() for _ in range(torch.Size(shape).numel())]
    return torch.tensor([int(x * bound) if bound else (int(x * 20) + 0.5) / 20 for x in values]).view(shape)


def make_batch(kind, seed, size=6):
    if kind == "logits":
        preds, target = make_batch("binary", seed, size)
        return preds * 6 - 3, target
    if kind == "padded":
        preds, target = make_batch("scores", seed, size)
        return preds, target.index_fill(0, torch.tensor([1]), -100)
    preds_shape, preds_bound, target_shape, target_bound = SHAPES[kind]
    preds = draw(seed, size, *preds_shape, bound=preds_bound)
    if kind == "absent":
        preds[:, 2] = 0.01
    return preds, draw(seed + 100, size, *target_shape, bound=target_bound)


def describe(value):
    """Return a result with its dtype. The nesting of the list shows its shape."""
    if isinstance(value, (list, tuple)):
        return [describe(item) for item in value]
    if isinstance(value, dict):
        return {key: describe(item) for key, item in value.items()}
    if value is None:
        return None
    rounded = value.double().mul(1e7).round().div(1e7) if value.is_floating_point() else value
    return {str(value.dtype)[6:]: rounded.tolist()}


def feed(metric, *batches):
    """Return the value of the last batch and that of all batches."""
    for batch in batches[:-1]:
        metric.update(*batch)
    return describe([metric(*batches[-1]), metric.compute()])


def unless_refused(function):
    try:
        return function()
    except (ValueError, RuntimeError, IndexError):
        return "refused"
