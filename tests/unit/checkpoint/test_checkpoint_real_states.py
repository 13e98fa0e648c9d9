"""States that `torch.save` and `load_state_dict` resume, and that are not a plain model with Adam."""

import warnings
from functools import partial

import fsspec
import pytest
import torch
import torchmetrics
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.fabric.utilities import AttributeDict
from omegaconf import OmegaConf
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, IterableDataset

from fabric_compat.checkpoint import Checkpoint
from fabric_compat.checkpoint.store.directory import MARKER

STEPS = 7


class Centring(nn.Module):
    """Its buffer gets a size from the first batch, or from what it loads."""

    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.empty(0))

    def forward(self, inputs):
        mean = inputs.detach().mean(0)
        self.centre = self.centre.lerp(mean, 0.1) if self.centre.numel() else mean
        return inputs - self.centre

    def _load_from_state_dict(self, state, prefix, *args):
        self.centre = torch.empty_like(state[prefix + "centre"])
        super()._load_from_state_dict(state, prefix, *args)


class Lookahead(torch.optim.Optimizer):
    def __init__(self, inner):
        super().__init__(inner.param_groups, inner.defaults)
        self.inner, self.count = inner, 0
        self.slow = [weight.detach().clone() for weight in inner.param_groups[0]["params"]]

    @torch.no_grad()
    def step(self):
        self.inner.step()
        self.count += 1
        for weight, slow in zip(self.param_groups[0]["params"], self.slow, strict=True) if self.count % 2 else ():
            weight.copy_(slow.lerp_(weight, 0.5))

    def state_dict(self):
        return {"inner": self.inner.state_dict(), "count": self.count, "slow": self.slow}

    def load_state_dict(self, state):
        self.inner.load_state_dict(state["inner"])
        self.count, self.slow, self.param_groups = state["count"], state["slow"], self.inner.param_groups


class WarmUp(lr_scheduler.LRScheduler):
    def __init__(self, optimizer):
        self.later, self.ramp = lr_scheduler.StepLR(optimizer, 2, 0.5), lambda step: (step + 1) / 3
        super().__init__(optimizer)

    def get_lr(self):
        return [rate * self.ramp(self.last_epoch) for rate in self.base_lrs]

    def step(self):
        super().step() if self.last_epoch < 2 else self.later.step()


class Stream(IterableDataset):
    """Its state holds the position only if it `seeks`."""

    def __init__(self, seeks):
        self.seeks, self.position = seeks, 0

    def __iter__(self):
        for index in range(self.position, 2 * STEPS):
            self.position += self.seeks
            yield (index + torch.arange(48.0)).sin().view(3, 4, 4)

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def train(folder, stops, memory_format, is_fused, is_wrapped, make_scheduler, unfreezes_at, data, dtype):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 3, 2).requires_grad_(False), Centring(), nn.Dropout(0.2), nn.Conv2d(3, 2, 2)
    model = nn.Sequential(*layers).to(memory_format=memory_format)
    optimizer = torch.optim.AdamW(model.parameters(), 0.05, fused=is_fused)
    optimizer = Lookahead(optimizer) if is_wrapped else optimizer
    loader = (
        DataLoader(list(Stream(False)), 2, shuffle=True)
        if data == "shuffled"
        else DataLoader(Stream(data != "plain"), 2)
    )
    checkpoint = Checkpoint(
        folder, {"data": loader, **({"stream": loader.dataset} if data in ("plain", "registered") else {})}
    )
    scheduler, scaler = (
        make_scheduler(optimizer),
        torch.amp.GradScaler("cpu", 4.0, growth_interval=2, enabled=dtype is torch.half),
    )
    state = {"model": model, "optimizer": optimizer, "rates": scheduler, "scaler": scaler, "step": 0}
    state = checkpoint.restore_or_initialize(state)
    for batch in loader:
        if state["step"] == unfreezes_at:
            model[0].requires_grad_(True)
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            outputs = model(batch)
        scaler.scale((outputs.float() - 1).square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
        state["step"] += 1
        if state["step"] in stops:
            checkpoint.save(state)
            break
    return state["step"], scaler.get_scale(), {name: value.tolist() for name, value in model.state_dict().items()}


@settings(max_examples=25, derandomize=True, database=None, deadline=None)
@given(
    st.sets(st.integers(1, STEPS), min_size=1, max_size=2),
    st.tuples(
        st.sampled_from([torch.channels_last, torch.contiguous_format]),
        st.booleans(),
        st.booleans(),
        st.sampled_from([WarmUp, partial(lr_scheduler.ExponentialLR, gamma=0.9)]),
        st.integers(0, STEPS),
        st.sampled_from(["plain", "seeking", "registered", "shuffled"]),
        st.sampled_from([None, torch.bfloat16, torch.half]),
    ),
)
def test_an_interrupted_run_ends_as_a_whole_one(tmp_path_factory, stops, parts):
    folder = tmp_path_factory.mktemp("runs")
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        for _ in stops:
            train(folder / "cut", stops, *parts)
        assert train(folder / "cut", (), *parts) == train(folder / "whole", (), *parts)


def test_layers_that_a_second_phase_unfreezes_stay_so_with_a_warning(tmp_path):
    Checkpoint(tmp_path).save({"model": nn.Linear(2, 2).requires_grad_(False)})
    with pytest.warns(RuntimeWarning, match=r"requires_grad of 2 parameter\(s\) of state\['model'\], such as 'bias'"):
        model = Checkpoint(tmp_path).restore({"model": nn.Linear(2, 2)})["model"]
    assert model.weight.requires_grad


def test_a_model_that_refuses_a_resized_entry_is_unchanged(tmp_path):
    class Picky(nn.Sequential):
        def load_state_dict(self, state):
            return super().load_state_dict(state)

    Checkpoint(tmp_path).save({"model": Picky(nn.Linear(2, 2), nn.Linear(2, 3))})
    model = Picky(nn.Linear(2, 2), nn.Linear(2, 4))
    before = model[0].weight.tolist()
    with pytest.raises(ValueError, match="size mismatch"):
        Checkpoint(tmp_path).restore({"model": model})
    assert model[0].weight.tolist() == before


@pytest.mark.parametrize("steps_before_restore", [0, 5])
def test_a_metric_tracker_gets_its_history_back(tmp_path, steps_before_restore):
    def make(scores):
        tracker = torchmetrics.MetricTracker(torchmetrics.MetricCollection([torchmetrics.MeanMetric()]), maximize=True)
        for score in scores:
            tracker.increment()
            tracker.update(score)
        return nn.ModuleDict({"scores": tracker})

    Checkpoint(tmp_path).save({"model": make([0.25, 0.75, 0.5])})
    model = Checkpoint(tmp_path).restore({"model": make([1.0] * steps_before_restore)})["model"]
    assert model["scores"].compute_all()["MeanMetric"].tolist() == [0.25, 0.75, 0.5]


@pytest.mark.parametrize(
    "make", [OmegaConf.create, lambda values: AttributeDict(values, net=AttributeDict(values["net"]))]
)
def test_a_configuration_keeps_its_class(tmp_path, make):
    Checkpoint(tmp_path).save({"config": make({"rate": 0.1, "net": {"widths": [8, 4]}})})
    config = Checkpoint(tmp_path).restore({"config": make({"rate": 0.5, "net": {"widths": [1]}})})["config"]
    assert (config.rate, config.net.widths) == (0.1, [8, 4])


def test_a_run_whose_markers_are_all_missing_is_not_started_again(tmp_path):
    checkpoint = Checkpoint(tmp_path)
    for step in range(3):
        checkpoint.save({"step": step})
    for marker in tmp_path.glob(f"*/{MARKER}"):
        marker.unlink()
    files = sorted(tmp_path.rglob("*"))
    with pytest.raises(FileExistsError, match="ckpt-3 has data but no"):
        Checkpoint(tmp_path).restore_or_initialize({"step": 0})
    assert sorted(tmp_path.rglob("*")) == files


def test_a_chained_url_reaches_its_store(tmp_path):
    Checkpoint(f"simplecache::memory://{tmp_path.name}/run").save({"step": 1})
    assert fsspec.filesystem("memory").exists(f"/{tmp_path.name}/run/ckpt-1/{MARKER}")
