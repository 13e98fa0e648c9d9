"""The API of Keras' distributions, in one process with no group."""

from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from fabric_compat.data.datasets import shard_data
from fabric_compat.distribution import (
    DataParallel,
    DeviceMesh,
    Distribution,
    LayoutMap,
    ModelParallel,
    TensorLayout,
    _backend,
    distribution,
    initialize,
    list_devices,
    set_distribution,
)
from fabric_compat.distribution._protocol import list_data_shards

DEVICES = [f"cpu:{rank}" for rank in range(8)]
VARIABLES = {"JOB_ADDRESSES": "127.0.0.1:1234,127.0.0.1:2345", "NUM_PROCESSES": "2", "PROCESS_ID": "1"}
seeded = settings(derandomize=True, deadline=None, max_examples=50)


@pytest.fixture
def mesh():
    return DeviceMesh((4, 2), ["data", "model"], DEVICES)


@pytest.fixture
def layouts(mesh):
    layouts = LayoutMap(mesh)
    layouts["dense.*kernel"] = TensorLayout([None, "model"])
    layouts["bias"] = ("model",)
    layouts["dense/output"] = ("data", None)
    return layouts


@pytest.fixture(params=[DataParallel, ModelParallel])
def either(request, mesh, layouts):
    return DataParallel(mesh) if request.param is DataParallel else ModelParallel(layout_map=layouts)


@pytest.mark.parametrize(
    ("has_variables", "arguments", "expected"),
    [
        (False, ("127.0.0.1:1", 3, 0), ("127.0.0.1:1", 3, 0)),
        (False, (), (None, None, None)),
        (True, (), (VARIABLES["JOB_ADDRESSES"], 2, 1)),
        (True, (None, None, 0), (VARIABLES["JOB_ADDRESSES"], 2, 0)),
        (True, ("127.0.0.1:1", 4), ("127.0.0.1:1", 4, 1)),
    ],
)
def test_initialize_takes_each_missing_argument_from_its_variable(monkeypatch, has_variables, arguments, expected):
    for name, value in VARIABLES.items() if has_variables else ():
        monkeypatch.setenv(f"KERAS_DISTRIBUTION_{name}", value)
    with mock.patch.object(_backend, "initialize") as backend:
        initialize(*arguments)
    backend.assert_called_once_with(*expected)


def test_initialize_alone_joins_nothing():
    initialize()
    assert not torch.distributed.is_initialized()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("127.0.0.1:1", 2), "all three"),
        (("127.0.0.1:1", 2, 2), "counts from 0"),
        (("127.0.0.1", 2, 0), "host:port"),
        (("127.0.0.1:1,127.0.0.1:2", 3, 0), "one for each process"),
    ],
)
def test_initialize_refuses_before_it_connects(arguments, message):
    with mock.patch.object(_backend, "_join") as join, pytest.raises(ValueError, match=message):
        initialize(*arguments)
    join.assert_not_called()


def test_a_variable_that_is_no_number_is_named(monkeypatch):
    monkeypatch.setenv("KERAS_DISTRIBUTION_PROCESS_ID", "first")
    with pytest.raises(ValueError, match="KERAS_DISTRIBUTION_PROCESS_ID='first'"):
        initialize()


def test_list_devices():
    assert list_devices("CPU") == ["cpu:0"]
    assert len(list_devices("cuda")) == torch.cuda.device_count()
    with pytest.raises(ValueError, match="'tpu'"):
        list_devices("tpu")


def test_a_mesh_arranges_its_devices(mesh):
    assert (mesh.shape, mesh.axis_names) == ((4, 2), ["data", "model"])
    assert mesh.devices.tolist() == [DEVICES[start : start + 2] for start in range(0, 8, 2)]
    assert DeviceMesh((2, 2, 2), ["a", "b", "c"]).devices.shape == (2, 2, 2)
    assert not torch.distributed.is_initialized()


@pytest.mark.parametrize(
    ("shape", "names", "message"),
    [
        ((), ["data"], "Shape and axis_names cannot be empty"),
        ((8,), [], "Shape and axis_names cannot be empty"),
        ((4, 2), ["data"], "should have same size"),
        ((4, 4), ["data", "model"], "Shape does not match the number of devices"),
        ((4, 2), ["data", "data"], "a name of its own"),
        ((-4, -2), ["data", "model"], "1 or more"),
    ],
)
def test_a_bad_mesh(shape, names, message):
    with pytest.raises(ValueError, match=message):
        DeviceMesh(shape, names, DEVICES)


def test_a_layout_takes_its_mesh_once(mesh):
    layout = TensorLayout(["data", None])
    assert (layout.axes, layout.device_mesh) == (("data", None), None)
    layout.device_mesh = mesh
    assert layout.device_mesh is mesh is TensorLayout(["model"], mesh).device_mesh
    with pytest.raises(ValueError, match="Cannot override device mesh"):
        layout.device_mesh = mesh


def test_a_layout_refuses_an_unknown_axis(mesh):
    with pytest.raises(ValueError, match=r"Invalid axis names for Layout.*Did you mean 'model'"):
        TensorLayout(["modle"], mesh)
    layout = TensorLayout(["unknown"])
    with pytest.raises(ValueError, match="Invalid axis names for Layout"):
        layout.device_mesh = mesh
    assert layout.device_mesh is None


def test_scopes_nest_and_restore(mesh):
    outer, inner = Distribution(mesh), Distribution(mesh)
    assert distribution() is None
    with outer.scope():
        with pytest.raises(KeyError), inner.scope():
            assert distribution() is inner
            raise KeyError
        assert distribution() is outer
    assert distribution() is None


def test_set_distribution(mesh):
    with Distribution(mesh).scope():
        set_distribution(chosen := DataParallel(mesh))
        assert distribution() is chosen
        set_distribution(None)
        assert distribution() is None
    with pytest.raises(TypeError, match="not 'ddp'"):
        set_distribution("ddp")


def test_data_parallel_takes_a_mesh_or_devices(mesh):
    on_mesh, on_devices = DataParallel(device_mesh=mesh), DataParallel(devices=DEVICES)
    assert (on_mesh.device_mesh, on_mesh.batch_dim_name) == (mesh, "data")
    assert (on_devices.device_mesh.devices.tolist(), on_devices.device_mesh.axis_names) == (DEVICES, ["batch"])
    assert (on_devices.batch_dim_name, on_devices.process_id, on_devices.num_processes) == ("batch", 0, 1)
    with pytest.raises(ValueError, match="not both"):
        DataParallel(mesh, DEVICES)


def test_data_parallel_lists_the_devices_once():
    with mock.patch.object(_backend, "list_devices", return_value=DEVICES) as listed:
        assert DataParallel().device_mesh.devices.tolist() == DEVICES
    listed.assert_called_once()


def test_data_parallel_replicates(mesh):
    layout = DataParallel(mesh).get_variable_layout(torch.nn.Parameter(torch.ones(2, 3)))
    assert (layout.axes, layout.device_mesh) == ((None, None), mesh)
    assert DataParallel(mesh).get_tensor_layout("dense/output") is None


def test_model_parallel_consults_its_map(mesh, layouts):
    parallel, weight = ModelParallel(layout_map=layouts, batch_dim_name="data"), torch.nn.Parameter(torch.ones(2, 3))
    assert (parallel.device_mesh, parallel.batch_dim_name) == (mesh, "data")
    assert parallel.get_variable_layout(weight, path="dense_1/kernel").axes == (None, "model")
    assert parallel.get_variable_layout(weight, path="other").axes == (None, None)
    with pytest.raises(TypeError, match="path="):
        parallel.get_variable_layout(weight)
    weight.path = "dense_2/kernel"
    assert parallel.get_variable_layout(weight).axes == (None, "model")
    assert parallel.get_tensor_layout("dense/output").axes == ("data", None)
    assert parallel.get_tensor_layout("other/output") is None


def test_model_parallel_needs_a_map_and_a_known_axis(layouts):
    with pytest.raises(ValueError, match="must specify a layout_map"):
        ModelParallel()
    with pytest.raises(ValueError, match="'batch' is no axis"):
        ModelParallel(layout_map=layouts, batch_dim_name="batch")


def test_a_batch_is_split_along_its_first_dimension(either, mesh):
    layout = either.get_data_layout((8, 2, 3))
    assert (layout.axes, layout.device_mesh) == (("data", None, None), mesh)


def test_a_variables_own_layout_wins_even_on_another_mesh(either):
    weight = torch.nn.Parameter(torch.ones(2))
    weight._layout = TensorLayout(["x"], DeviceMesh((8,), ["x"]))
    assert either.get_variable_layout(weight, path="bias") is weight._layout


def test_one_process_gets_its_own_dataset_back(either):
    for data in (range(4), DataLoader(range(4)), object()):
        assert either.distribute_dataset(data) is data


def test_a_map_is_an_ordered_mapping(layouts, mesh):
    assert list(layouts) == ["dense.*kernel", "bias", "dense/output"]
    assert len(layouts) == 3
    assert [layout.axes for layout in layouts.values()] == [(None, "model"), ("model",), ("data", None)]
    layouts["late"] = given = TensorLayout(["data"])
    assert layouts["late"] is given
    assert given.device_mesh is mesh


def test_a_map_searches_and_an_exact_key_wins(layouts):
    assert layouts["conv2d/bias"] is layouts["bias"]
    assert layouts["conv2d/kernel"] is None
    assert ("conv2d/bias" in layouts, "conv2d/kernel" in layouts) == (True, False)
    with pytest.raises(ValueError, match="Path 'dense/kernel_bias' matches multiple layout"):
        layouts["dense/kernel_bias"]
    layouts["dense/kernel_bias"] = ("data",)
    assert layouts["dense/kernel_bias"].axes == ("data",)


@pytest.mark.parametrize(
    ("rule", "layout", "message"),
    [("new", ["model"], "should be a TensorLayout"), ("bias", (None,), "bias already exist"), ("(", (), "re.escape")],
)
def test_a_bad_entry_is_not_kept(layouts, rule, layout, message):
    with pytest.raises(ValueError, match=message):
        layouts[rule] = layout
    assert len(layouts) == 3


def test_pop_and_del_take_exact_keys_only(layouts):
    for remove in (layouts.pop, layouts.__delitem__):
        with pytest.raises(KeyError):
            remove("conv2d/bias")
    assert layouts.pop("bias").axes == ("model",)
    del layouts["dense.*kernel"]
    assert list(layouts) == ["dense/output"]


@seeded
@given(st.lists(st.integers(1, 4), min_size=1, max_size=3), st.data())
def test_a_ranks_data_shard_is_its_coordinate(shape, data):
    at, names = data.draw(st.integers(0, len(shape) - 1)), list("abc"[: len(shape)])
    shards = list_data_shards(Distribution(DeviceMesh(shape, names), names[at]))
    assert list(shards) == [np.unravel_index(rank, shape)[at] for rank in range(len(shards))]


@seeded
@given(st.integers(1, 30), st.integers(2, 5), st.sampled_from(["dataset", "loader", "shuffled"]))
def test_the_parts_of_a_dataset_are_equally_long_and_leave_nothing_out(length, count, kind):
    data = range(length) if kind == "dataset" else DataLoader(range(length), None, shuffle=kind == "shuffled")
    parts = [list(shard_data(data, index, count)) for index in range(count)]
    assert {len(part) for part in parts} == {-(-length // count)}
    assert {sample for part in parts for sample in part} == set(range(length))
