"""A backend for `torch.compile` that records its graphs."""

import inspect
from functools import partial

import pytest
import torch
from lightning.fabric.wrappers import _capture_compile_kwargs


@pytest.fixture
def graphs(monkeypatch):
    """Each graph that Dynamo captures. A break is an error, and no code is generated."""
    found = []
    torch.compiler.reset()
    # Below Lightning's wrapper, which would leave these options on the model.
    noting = partial(
        inspect.unwrap(torch.compile), backend=lambda graph, _: found.append(graph) or graph, fullgraph=True
    )
    monkeypatch.setattr(torch, "compile", _capture_compile_kwargs(noting))
    return found
