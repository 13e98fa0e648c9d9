"""A run that was saved on one mesh resumes on another, and without any."""

import sys
import warnings

import pytest

from fabric_compat.checkpoint import Checkpoint
from mesh_models import adam, build, shard_of, train
from oracle import STEPS, distance
from support import PROGRAMS, execute, write
from support.meshes import (
    FSDP_MLP,
    PLAIN,
    on_mesh,
    rules_for,
    started,
)

pytestmark = pytest.mark.slow


def resumable(lite, kind):
    net = build(kind, 5)
    return dict(zip(("model", "optimizer"), lite.setup(net, adam(net)), strict=True))


def saves(mesh, kind, root):
    """Two steps, then a `Checkpoint` and a file."""
    lite = started(mesh, FSDP_MLP if kind == "mlp" else rules_for(kind, mesh, "data"))
    state = resumable(lite, kind)
    state["model"].load_state_dict(build(kind).state_dict())
    train(lite, *state.values(), kind, steps=range(2))
    folder = Checkpoint(root / kind, {}).save(state)
    lite.save({name: part.state_dict() for name, part in state.items()}, root / f"{kind}.pt")
    lite.barrier()
    return folder


def resumes(mesh, kind, source, root):
    lite = started(mesh, rules_for(kind, mesh))
    state = resumable(lite, kind)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if source == "checkpoint":
            Checkpoint(root / kind, {}).restore(state)
        else:
            for name, saved in lite.load(root / f"{kind}.pt").items():
                state[name].load_state_dict(saved)
    is_exact = not any("data shard(s)" in str(warning.message) for warning in caught)
    assert lite.broadcast(is_exact) == (source == "file" or shard_of(lite)[1] == 2)
    train(lite, *state.values(), kind, steps=range(2, STEPS))
    train(PLAIN, plain := build(kind), adam(plain), kind)
    return distance(state["model"].state_dict(), plain.state_dict())


WITHOUT_A_MESH = """
    import json, sys, torch
    from fabric_compat.checkpoint import Checkpoint
    from mesh_models import adam, build, train
    from oracle import STEPS, PlainTorch, distance

    kind = sys.argv[1]
    train(PlainTorch(), expected := build(kind), adam(expected), kind)
    for source in ("checkpoint", "file"):
        state = {"model": (model := build(kind, 7)), "optimizer": adam(model)}
        if source == "checkpoint":
            Checkpoint(kind).restore(state)
        for name, saved in torch.load(f"{kind}.pt", weights_only=True).items() if source == "file" else ():
            state[name].load_state_dict(saved)
        train(PlainTorch(), *state.values(), kind, steps=range(2, STEPS))
        print("RESULT", json.dumps(distance(model.state_dict(), expected.state_dict())))
"""


@pytest.mark.parametrize("kind", ["mlp", pytest.param("llama", marks=pytest.mark.full)])
def test_a_run_saved_on_2x2_resumes_on_1x2_and_in_one_process(ranks, tmp_path, kind):
    assert ranks(4).run(on_mesh, "2x2", saves, kind, tmp_path) == [f"{tmp_path}/{kind}/ckpt-1"] * 4
    for count, mesh in ((4, "2x2"), (2, "1x2")):
        for source in ("checkpoint", "file"):
            assert max(ranks(count).run(on_mesh, mesh, resumes, kind, source, tmp_path)) <= 1e-6
    alone = [sys.executable, write(tmp_path / "alone.py", WITHOUT_A_MESH), kind]
    assert execute(alone, tmp_path, env={"PYTHONPATH": str(PROGRAMS)}).results == pytest.approx([0, 0], abs=1e-6)
