"""Meshes by name, rules for the models of `mesh_models`, and the comparison with one process. For use on ranks."""

from functools import partial

import torch

from fabric_compat import Lite
from fabric_compat.distribution import DeviceMesh, LayoutMap, ModelParallel
from mesh_models import COLUMNS, RULES, adam, build, train
from oracle import PlainTorch, distance
from support.caller import Caller

PLAIN = PlainTorch()


SPLIT_MLP = {**RULES["mlp"], "up_proj/output": ("data", "model")}


FSDP_MLP = {r"up_proj\.w": ("data", "model"), r"down_proj\.w": ("model", "data"), r"head\.w": ("data", None)}
FSDP_MLP["scale"] = ("data",)


SPLIT_FSDP = {r"up_proj\.weight": COLUMNS, r"down_proj\.weight": ("data", "model"), "scale": ("data",)}


def mesh_of(name):
    """Return the mesh of a name: `2x2` is data by model, `2x2t` model by data, and `1x2x2` has a second model axis."""
    shape = tuple(map(int, name.rstrip("t").split("x")))
    return DeviceMesh(shape, ["model", "data"] if name.endswith("t") else ["data", "model", "other"][: len(shape)])


def on_mesh(name, function, *args):
    """Return `function(mesh, *args)`, called inside a `run`, where loaders record their arguments."""
    return Caller("cpu", "ddp", torch.distributed.get_world_size()).run(lambda _: function(mesh_of(name), *args))


def parallel(mesh, rules, **options):
    layouts = LayoutMap(mesh)
    layouts.update(rules)
    return ModelParallel(layout_map=layouts, batch_dim_name="data", **options)


class Launched(Lite):
    def run(self):
        """Do nothing. The old releases require this method."""


def started(mesh, rules, release="2", **arguments):
    lite = Launched("cpu", parallel(mesh, rules), release=release, **arguments)
    lite.launch()
    return lite


def rules_for(kind, mesh, data_axis=None):
    return RULES.get(kind) or LayoutMap.from_tp_plan(build(kind), mesh, data_axis=data_axis)


def compared(lite, kind, make=None, optimizer=adam, loop=train, **options):
    """Train from different weights on each rank, and return the distance from the result of one process."""
    make = make or partial(build, kind)
    own, plain = make(seed=lite.global_rank), make(seed=0)
    actual = loop(lite, *lite.setup(own, optimizer(own)), kind, **options)
    expected = loop(PLAIN, plain, optimizer(plain), kind, **options)
    assert distance({key: expected[key] for key in plain.state_dict()}, make(seed=0).state_dict()) > 1e-3
    return distance(actual, expected)


def seeded(make):
    return lambda seed: (torch.manual_seed(seed), make())[1]
