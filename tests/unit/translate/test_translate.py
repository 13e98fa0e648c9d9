"""Old flags through `fabric_compat.translate`. Nothing here needs hardware or an optional engine."""

import copy
import dataclasses
import inspect
import re

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from lightning.fabric.plugins import DoublePrecision, MixedPrecision, Precision, TorchCheckpointIO
from lightning.fabric.strategies import DataParallelStrategy, DDPStrategy

from fabric_compat import legacy
from fabric_compat.translate import (
    translate,
)
from support.translating import OLD, built, call, codes, part

# Flags


def test_the_old_order_of_arguments():
    assert call("cpu", "ddp", 2, 3, 64, [], None, None) == (
        'Fabric(accelerator="cpu", strategy="ddp", devices=2, num_nodes=3, precision="64-true")'
    )
    assert call(None, "ddp", None, 1, 32, None, 2) == 'Fabric(accelerator="cuda", strategy="ddp", devices=2)'
    assert call(None, None, None, 1, 32, None, None, 8) == 'Fabric(accelerator="tpu", devices=8)'


@pytest.mark.parametrize("release", [*OLD, "default"])
def test_no_accelerator_meant_the_cpu(release):
    assert call(num_nodes=None, release=release) == 'Fabric(accelerator="cpu")'


def test_release_2_leaves_every_default_to_fabric():
    assert translate(release="2").arguments.build() == {}
    assert call(devices=2, release="2") == "Fabric(devices=2)"


@pytest.mark.parametrize("name", ["cpu", "gpu", "cuda", "mps", "tpu", "auto"])
def test_accelerator_names_stay(name):
    assert (translate(name).arguments.accelerator, codes(name)) == (name, [])


def test_gpu_meant_cuda_until_1_6():
    found = [translate("gpu", devices=1, release=release).arguments.accelerator for release in OLD]
    assert found == ["cuda", "cuda", "gpu", "gpu", "gpu"]


def test_a_gpu_needed_devices_in_1_5():
    assert call("auto", release="1.5") == 'Fabric(accelerator="cpu")'
    assert call("auto", release="1.6") == "Fabric()"
    with pytest.raises(ValueError, match="devices=1"):
        translate("gpu", release="1.5")


@pytest.mark.parametrize("release", ["1.5", "1.6", "1.7", "1.8", "default"])
def test_several_devices_were_spawned_on_the_cpu(release):
    assert call(devices=2, release=release) == 'Fabric(accelerator="cpu", strategy="ddp_spawn", devices=2)'


@pytest.mark.parametrize("arguments", [{"release": "1.9"}, {"release": "2"}, {"release": "1.8", "num_nodes": 2}])
def test_1_9_and_several_machines_run_the_script_again(arguments):
    assert built("cpu", devices=2, **arguments).strategy._start_method == "popen"


@pytest.mark.parametrize(
    "name",
    [
        *("auto", "ddp", "ddp_spawn", "ddp_fork", "ddp_notebook", "dp", "deepspeed", "xla", "fsdp"),
        *(f"deepspeed_stage_{stage}" for stage in ("1", "2", "2_offload", "3", "3_offload", "3_offload_nvme")),
    ],
)
@pytest.mark.parametrize("spelling", [str.lower, str.upper])
def test_current_strategy_names_stay(name, spelling):
    assert (translate("auto", spelling(name), 2).arguments.strategy, codes("auto", spelling(name), 2)) == (name, [])


@pytest.mark.parametrize(
    ("old", "new"),
    [
        *((f"{name}_find_unused_parameters_false", name) for name in ("ddp", "ddp_spawn", "ddp_fork", "ddp_notebook")),
        ("tpu_spawn", "xla"),
        ("fsdp_full_shard_offload", "fsdp_cpu_offload"),
    ],
)
def test_old_strategy_names_are_replaced(old, new):
    assert (translate("auto", old, 2).arguments.strategy, codes("auto", old, 2)) == (new, ["FC104"])


def test_single_tpu_is_one_tpu_device():
    assert call(strategy="single_tpu") == 'Fabric(accelerator="tpu", devices=1)'
    assert call(strategy="single_tpu", tpu_cores=[3]) == 'Fabric(accelerator="tpu", devices=[2])'


def test_dp_on_the_cpu_became_ddp_in_1_6():
    assert type(built("cpu", "dp", 2, release="1.5").strategy) is DataParallelStrategy
    assert type(built("cpu", "dp", 2, release="1.6").strategy) is DDPStrategy


@pytest.mark.parametrize(
    ("old", "on_cpu", "on_gpu", "on_tpu"),
    [
        (32, None, None, None),
        ("32", None, None, None),
        (16, "bf16-mixed", "16-mixed", "bf16-true"),
        ("16", "bf16-mixed", "16-mixed", "bf16-true"),
        ("bf16", "bf16-mixed", "bf16-mixed", "bf16-true"),
        ("bf16-true", "bf16-true", "bf16-true", "bf16-true"),
    ],
)
def test_precision_depends_on_the_hardware(old, on_cpu, on_gpu, on_tpu):
    found = [translate(hardware, precision=old).arguments.precision for hardware in ("cpu", "gpu", "tpu")]
    assert found == [on_cpu, on_gpu, on_tpu]


@pytest.mark.parametrize("old", [64, "64"])
def test_double_precision(old):
    assert translate(precision=old).arguments.precision == "64-true"


@pytest.mark.parametrize(("flag", "expected"), [(32, ["FC202"]), (16, ["FC202", "FC108"])])
def test_a_precision_plugin_wins_over_the_flag(flag, expected):
    arguments = {"precision": flag, "plugins": legacy.DoublePrecisionPlugin()}
    assert type(built(**arguments).strategy.precision) is DoublePrecision
    assert codes(**arguments) == expected


@pytest.mark.parametrize("plugins", ["ddp", ["ddp"], ("ddp",), legacy.DDPPlugin(), [legacy.DDPPlugin()]])
def test_a_strategy_moves_out_of_plugins(plugins):
    assert built("cpu", devices=2, plugins=plugins).strategy._start_method == "popen"
    assert "FC105" in codes("cpu", devices=2, plugins=plugins)


@pytest.mark.parametrize("flag", ["gpus", "tpu_cores"])
@pytest.mark.parametrize("nothing", [None, 0, [], "0"])
@pytest.mark.parametrize("release", OLD)
def test_asking_for_no_gpus_or_cores_leaves_devices_alone(flag, nothing, release):
    assert call(devices=2, release=release, **{flag: nothing}) == call(devices=2, release=release)


@pytest.mark.parametrize(
    ("gpus", "devices"),
    [(2, 2), ("3", 3), (-1, -1), ("-1", -1), ([1, 3], [1, 3]), ((0,), [0]), ("1, 3", [1, 3]), ("3,", [3]), ("0,", [0])],
)
@pytest.mark.parametrize("accelerator", [None, "gpu"])
def test_gpus_become_cuda_devices_and_the_advice_says_so(accelerator, gpus, devices):
    result = translate(accelerator, gpus=gpus)
    assert (result.arguments.accelerator, result.arguments.devices) == ("cuda", devices)
    assert result.notes[0].new == f'`accelerator="cuda", devices={devices}`'


def test_gpus_override_devices():
    assert (translate(devices=4, gpus=2).arguments.devices, codes(devices=4, gpus=2)) == (2, ["FC101", "FC106"])


def test_gpus_on_the_cpu_are_processes():
    assert call("cpu", "ddp", gpus=2) == 'Fabric(accelerator="cpu", strategy="ddp", devices=2)'


@pytest.mark.parametrize(
    ("cores", "devices"), [(1, 1), (8, 8), ("1", 1), ("8", 8), ([1], [0]), ([8], [7]), ("5,", [4])]
)
def test_tpu_cores_count_from_zero_now(cores, devices):
    assert call(tpu_cores=cores) == f'Fabric(accelerator="tpu", devices={devices})'


def test_a_tpu_index_in_devices_counted_from_one_too():
    assert [translate("tpu", devices=[3], release=release).arguments.devices for release in ("1.8", "2")] == [[2], [3]]


def test_gpus_win_over_tpu_cores():
    assert call(gpus=1, tpu_cores=8) == 'Fabric(accelerator="cuda", devices=1)'
    assert "FC107" in codes(gpus=1, tpu_cores=8)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *(({"strategy": name}, f'"{name}".*nearest') for name in ("ddp2", "ddp_cpu", "horovod", "fsdp_native")),
        ({"accelerator": "ddp"}, 'Pass strategy="ddp"'),
        ({"accelerator": "ipu"}, '"ipu" is not an accelerator'),
        ({"accelerator": "cdua"}, "Did you mean 'cuda'"),
        ({"accelerator": 1}, "accelerator=1"),
        ({"strategy": "ddp_spwan"}, "Did you mean 'ddp_spawn'"),
        ({"strategy": 2}, "strategy=2"),
        ({"strategy": legacy.DDPStrategy}, "strategy=DDPStrategy"),
        ({"precision": "bf61"}, "Did you mean 'bf16'"),
        ({"precision": 8}, "precision=8"),
        ({"precision": 64, "tpu_cores": 1}, "precision=64.*TPU"),
        ({"devices": 0}, "devices=0"),
        ({"devices": "two"}, 'devices="two"'),
        ({"devices": 1.5}, r"devices=1\.5"),
        ({"devices": [0, 1]}, "number of processes"),
        ({"gpus": -2}, "gpus=-2"),
        ({"gpus": [1, 1]}, "each index once"),
        ({"tpu_cores": [0]}, r"tpu_cores=\[0\]"),
        ({"tpu_cores": [9]}, r"tpu_cores=\[9\]"),
        ({"tpu_cores": [1, 2]}, r"tpu_cores=\[1, 2\]"),
        ({"num_nodes": 0}, "num_nodes=0"),
        ({"plugins": object()}, r"not a plugin.*lightning\.fabric\.plugins"),
        ({"plugins": "ddp", "strategy": "ddp"}, "two strategies"),
        ({"plugins": ["ddp", "ddp_spawn"]}, "two strategies"),
        ({"plugins": [Precision(), legacy.DoublePrecisionPlugin()]}, "both set the precision"),
        ({"plugins": [TorchCheckpointIO(), TorchCheckpointIO()]}, "both set the checkpoint_io"),
        ({"plugins": Precision(), "strategy": legacy.DDPStrategy(precision_plugin=Precision())}, "both set"),
        ({"accelerator": "cpu", "strategy": legacy.SingleDeviceStrategy("cuda:0")}, "conflicts"),
        ({"accelerator": "gpu", "strategy": legacy.DDPStrategy(legacy.CPUAccelerator())}, "conflicts"),
        ({"release": "0.9"}, r"0\.9.*1\.0"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_argument_is_named(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        translate(**arguments)


# The faults of 1.9's converter

STRATEGY_CLASSES = [
    legacy.DDPStrategy,
    legacy.SingleDeviceStrategy,
    part("pytorch_lightning", "strategies").DDPStrategy,
    part("lightning.pytorch", "strategies").SingleDeviceStrategy,
]


@pytest.mark.parametrize("cls", STRATEGY_CLASSES)
@pytest.mark.parametrize("release", OLD)
def test_precision_applies_beside_a_strategy_object(cls, release):
    assert built(strategy=cls(), precision="bf16", release=release).strategy.precision.precision == "bf16-mixed"


@pytest.mark.parametrize("cls", STRATEGY_CLASSES)
@pytest.mark.parametrize("container", [list, tuple, iter])
def test_plugins_beside_a_strategy_object_are_no_conflict(cls, container):
    io = TorchCheckpointIO()
    new = built(strategy=cls(), plugins=container([legacy.DoublePrecisionPlugin(), io])).strategy
    assert (type(new.precision), new.checkpoint_io) == (DoublePrecision, io)


def test_no_plain_precision_is_invented_for_deepspeed():
    arguments = translate("gpu", legacy.DeepSpeedStrategy(), precision=16).arguments
    assert (arguments.strategy.arguments.get("precision"), arguments.precision) == (None, "16-mixed")


@pytest.mark.parametrize("cls", STRATEGY_CLASSES)
def test_a_fabric_precision_inside_an_old_strategy_is_kept(cls):
    precision = MixedPrecision("bf16-mixed", "cpu")
    assert built(strategy=cls(precision_plugin=precision)).strategy.precision is precision


# Laws

quick = settings(
    max_examples=300, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
counts = st.sampled_from([None, None, 0, 1, 2, -1, "2", "1,", "auto", [], [1], [0, 2]])
flags = st.fixed_dictionaries(
    {"release": st.sampled_from([*OLD, "2", "default"])},
    optional={
        "accelerator": st.sampled_from(["cpu", "gpu", "cuda", "tpu", "auto"]),
        "strategy": st.sampled_from(
            ["ddp", "DDP_spawn", "ddp_find_unused_parameters_false", "tpu_spawn", "single_tpu"]
        ),
        "devices": counts,
        "gpus": counts,
        "tpu_cores": counts,
        "num_nodes": st.sampled_from([None, 1, 2]),
        "precision": st.sampled_from([16, 32, 64, "16", "bf16", "16-mixed", "bf16-true"]),
    },
)


def accepted(arguments):
    try:
        return translate(**arguments)
    except (ValueError, TypeError):
        return None


translations = flags.map(accepted).filter(bool)


@quick
@given(translations)
def test_translating_a_result_again_changes_nothing_and_warns_of_nothing(result):
    again = translate(**dataclasses.asdict(result.arguments), release="2")
    assert (again.arguments, again.notes) == (result.arguments, ())


@quick
@given(translations.filter(lambda result: not re.search("tpu|xla", str(result.arguments))))
def test_the_printed_call_is_the_built_one(result):
    assert eval(str(result.arguments), {"Fabric": dict}) == result.arguments.build()


@quick
@given(flags.filter(accepted))
def test_translating_is_pure_and_each_removed_flag_has_a_note(arguments):
    before = copy.deepcopy(arguments)
    result = translate(**arguments)
    assert (arguments, result) == (before, translate(**before))
    assert len(set(result.notes)) == len(result.notes)
    for flag in ("gpus", "tpu_cores"):
        assert (arguments.get(flag) is not None) == any(f"{flag}=" in note.old for note in result.notes)


@quick
@given(flags.filter(accepted))
def test_advice_on_devices_agrees_with_the_result(arguments):
    result = translate(**arguments)
    for note in result.notes:
        advised = re.fullmatch(r"`(accelerator=.*, devices=.*)`", note.new)
        if advised and note.code in ("FC101", "FC102", "FC106", "FC107") and arguments.get("strategy") != "single_tpu":
            assert eval(f"dict({advised[1]})")["devices"] == result.arguments.devices


anything = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=6), st.lists, max_leaves=3
)


@pytest.mark.exhaustive
@quick
@given(st.sampled_from(list(inspect.signature(translate).parameters)), anything)
def test_any_value_is_accepted_or_gets_an_error_that_names_its_argument(name, value):
    try:
        result = translate(**{name: value})
    except (ValueError, TypeError) as error:
        assert name in str(error) or (name == "plugins" and "strateg" in str(error))
    else:
        assert str(result.arguments).startswith("Fabric(")
