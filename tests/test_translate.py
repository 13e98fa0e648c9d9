"""Old flags and objects through `fabric_compat.translate`. Nothing here needs hardware or an optional engine."""

import copy
import dataclasses
import inspect
import pickle
import re
from datetime import timedelta
from importlib import import_module

import lightning.fabric as fabric
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from lightning.fabric.plugins import DoublePrecision, MixedPrecision, Precision, TorchCheckpointIO
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.fabric.strategies import DataParallelStrategy, DDPStrategy, SingleDeviceStrategy

from fabric_compat import Lite, LiteDeprecationWarning, legacy
from fabric_compat.translate import (
    register_precision,
    register_strategy,
    translate,
    translate_precision,
    translate_strategy,
)
from fabric_compat.translate._registry import PRECISION_REGISTRY, STRATEGY_REGISTRY

OLD = ["1.5", "1.6", "1.7", "1.8", "1.9"]
CPU = torch.device("cpu")

trainer_copies = pytest.mark.parametrize("package", ["pytorch_lightning", "lightning.pytorch"])
fabric_copies = pytest.mark.parametrize("package", ["lightning_fabric", "lightning.fabric"])


def call(*args, **kwargs):
    return str(translate(*args, **kwargs).arguments)


def codes(*args, **kwargs):
    """The codes of the notes that become warnings."""
    return [note.code for note in translate(*args, **kwargs).notes if note.warns]


def built(*args, **kwargs):
    return fabric.Fabric(**translate(*args, **kwargs).arguments.build())


def part(package, name):
    return import_module(f"{package}.{name}")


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
    assert [translate("tpu", devices=[3], release=each).arguments.devices for each in ("1.8", "2")] == [[2], [3]]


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
        ({"release": "1.4"}, r"1\.4.*1\.5"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_argument_is_named(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        translate(**arguments)


# The removed strategy classes, with the signature of each release


def hook(*args):
    pass


VALUES = {
    "accelerator": legacy.CPUAccelerator(),
    "parallel_devices": [CPU, CPU],
    "cluster_environment": LightningEnvironment(),
    "checkpoint_io": TorchCheckpointIO(),
    "precision_plugin": legacy.DoublePrecisionPlugin(),
    "precision": DoublePrecision(),
    "process_group_backend": "gloo",
    "timeout": timedelta(seconds=7),
    "start_method": "fork",
    "device": CPU,
    "ddp_comm_state": object(),
    "ddp_comm_hook": hook,
    "ddp_comm_wrapper": hook,
    "model_averaging_period": 4,
    "num_nodes": 2,
    "sync_batchnorm": True,
    "debug": True,
}
HOOKS = "ddp_comm_state ddp_comm_hook ddp_comm_wrapper"
NO_TARGET = f"{HOOKS} model_averaging_period num_nodes sync_batchnorm debug".split()
CLUSTER = "accelerator parallel_devices cluster_environment checkpoint_io"
CLUSTER_15 = f"parallel_devices num_nodes cluster_environment checkpoint_io sync_batchnorm {HOOKS}"
GROUP = "process_group_backend timeout"
SIGNATURES = {
    "DDPPlugin 1.5": f"{CLUSTER_15} model_averaging_period",
    "DDPPlugin 1.6": f"{CLUSTER} precision_plugin {HOOKS} model_averaging_period process_group_backend",
    "DDPStrategy 1.7": f"{CLUSTER} precision_plugin {HOOKS} model_averaging_period {GROUP}",
    "DDPStrategy lightning_lite": f"{CLUSTER} precision {GROUP}",
    "DDPStrategy Fabric 1.9": f"{CLUSTER} precision {GROUP} start_method",
    "DDPSpawnPlugin 1.5": CLUSTER_15,
    "DDPSpawnPlugin 1.6": f"{CLUSTER} precision_plugin {HOOKS} process_group_backend",
    "DDPSpawnStrategy 1.7": f"{CLUSTER} precision_plugin {HOOKS} {GROUP} start_method",
    "DDPSpawnStrategy lightning_lite": f"{CLUSTER} precision {GROUP} start_method",
    "DataParallelPlugin 1.5": "parallel_devices checkpoint_io",
    "DataParallelStrategy 1.6": "accelerator parallel_devices checkpoint_io precision_plugin",
    "DataParallelStrategy lightning_lite": "accelerator parallel_devices checkpoint_io precision",
    "SingleDevicePlugin 1.5": "device checkpoint_io",
    "SingleDeviceStrategy 1.6": "device accelerator checkpoint_io precision_plugin",
    "SingleDeviceStrategy lightning_lite": "device accelerator checkpoint_io precision",
}
TARGETS = {"DD": DDPStrategy, "Da": DataParallelStrategy, "Si": SingleDeviceStrategy}


def ignored(result):
    return {note.old.partition("=")[0] for note in result.notes if note.code == "FC204"}


def calls_of(cls, names, values):
    """Every argument by position, every one by keyword, and each alone behind `None`s."""
    yield cls(*(values[name] for name in names)), names
    yield cls(**{name: values[name] for name in names}), names
    for place, name in enumerate(names):
        yield cls(*[None] * place, values[name]), [name]


@pytest.mark.parametrize("row", SIGNATURES)
def test_each_argument_of_each_signature_arrives_or_is_warned_of(row):
    for old, names in calls_of(getattr(legacy, row.split()[0]), SIGNATURES[row].split(), VALUES):
        result = translate(strategy=old)
        new = fabric.Fabric(**result.arguments.build()).strategy
        assert type(new) is TARGETS[row[:2]]
        # Where two releases put different arguments without a target in one place, either name will do.
        assert len(ignored(result)) == len(set(names) & set(NO_TARGET)), names
        assert len(names) == 1 or ignored(result) <= set(names)
        assert (type(new.precision) is DoublePrecision) == bool({"precision", "precision_plugin"} & set(names))
        attributes = {"timeout": "_timeout", "start_method": "_start_method", "device": "root_device"}
        for name in set(names) - {*NO_TARGET, "accelerator", "precision", "precision_plugin"}:
            assert getattr(new, attributes.get(name, name)) == VALUES[name], name
        assert not getattr(new, "_ddp_kwargs", None)


@pytest.mark.parametrize(
    ("cls", "start"),
    [
        (legacy.DDPPlugin, "popen"),
        (legacy.DDPStrategy, "popen"),
        (legacy.DDPSpawnPlugin, "spawn"),
        (legacy.DDPSpawnStrategy, "spawn"),
    ],
)
def test_ddp_keeps_its_start_method_and_torchs_keywords(cls, start):
    keywords = {"find_unused_parameters": True, "broadcast_buffers": False}
    new = translate_strategy(cls(**keywords))
    assert (type(new), new._start_method, new._ddp_kwargs) == (DDPStrategy, start, keywords)
    assert translate_strategy(cls())._ddp_kwargs == {}
    assert isinstance(new, cls)


@pytest.mark.parametrize(
    ("device", "hardware"), [("cpu", "cpu"), ("cuda:1", "cuda"), (torch.device("cuda", 0), "cuda"), (0, "cuda")]
)
def test_a_strategys_device_chooses_the_accelerator(device, hardware):
    arguments = translate(strategy=legacy.SingleDeviceStrategy(device)).arguments
    assert (arguments.accelerator, arguments.strategy.arguments["device"]) == (hardware, device)


def test_devices_beside_a_strategy_that_names_its_own_are_warned_of():
    arguments = {"devices": 4, "strategy": legacy.DDPStrategy(parallel_devices=[CPU, CPU])}
    assert (built(**arguments).world_size, codes(**arguments)) == (2, ["FC201", "FC114"])


@pytest.mark.parametrize(
    ("cls", "signature", "target"),
    [
        (legacy.SingleTPUPlugin, "device checkpoint_io debug", "SingleDeviceXLAStrategy"),
        (
            legacy.SingleTPUStrategy,
            "device accelerator checkpoint_io precision_plugin debug",
            "SingleDeviceXLAStrategy",
        ),
        (legacy.TPUSpawnPlugin, "parallel_devices checkpoint_io debug", "XLAStrategy"),
        (legacy.TPUSpawnStrategy, "accelerator parallel_devices checkpoint_io precision_plugin debug", "XLAStrategy"),
    ],
)
def test_tpu_strategies(cls, signature, target):
    values = {**VALUES, "device": 3, "parallel_devices": [torch.device("xla", 0)]}
    values.update(accelerator=legacy.TPUAccelerator(), precision_plugin=legacy.TPUBf16PrecisionPlugin())
    result = translate(strategy=cls(*(values[name] for name in signature.split())))
    recipe = result.arguments.strategy
    assert (result.arguments.accelerator, recipe.name, ignored(result)) == ("tpu", target, {"debug"})
    assert recipe.arguments["checkpoint_io"] is VALUES["checkpoint_io"]
    assert ('precision=XLAPrecision(precision="bf16-true")' in str(recipe)) == ("precision_plugin" in signature)
    assert ("device=2" if "Single" in target else "sync_module_states=False") in str(recipe)


def test_keywords_that_the_tpu_spawn_class_swallowed_are_warned_of():
    assert ignored(translate(strategy=legacy.TPUSpawnStrategy(find_unused_parameters=True))) == {
        "find_unused_parameters"
    }


@pytest.mark.parametrize("cls", [legacy.TPUSpawnStrategy, legacy.TPUSpawnPlugin])
@pytest.mark.parametrize("name", ["cluster_environment", "process_group_backend", "timeout", "start_method"])
def test_the_tpu_spawn_class_warns_of_its_parents_keywords_too(cls, name):
    assert ignored(translate(strategy=cls(**{name: VALUES[name]}))) == {name}


ZERO = """zero_optimization stage remote_device offload_optimizer offload_parameters offload_params_device nvme_path
params_buffer_count params_buffer_size max_in_cpu offload_optimizer_device optimizer_buffer_count block_size queue_depth
single_submit overlap_events thread_count pin_memory sub_group_size contiguous_gradients overlap_comm
allgather_partitions reduce_scatter allgather_bucket_size reduce_bucket_size zero_allow_untested_optimizer
logging_batch_size_per_gpu config logging_level"""
SCALING = """loss_scale initial_scale_power loss_scale_window hysteresis min_loss_scale partition_activations
cpu_checkpointing contiguous_memory_optimization synchronize_checkpoint_boundary load_full_weights"""


@pytest.mark.parametrize(
    ("cls", "signature"),
    [
        (legacy.DeepSpeedPlugin, f"{ZERO} num_nodes parallel_devices cluster_environment {SCALING}"),
        (
            legacy.DeepSpeedStrategy,
            f"accelerator {ZERO} parallel_devices cluster_environment {SCALING} precision_plugin process_group_backend",
        ),
    ],
    ids=["1.5", "1.6"],
)
def test_every_deepspeed_position_reaches_the_keyword_of_its_name(cls, signature):
    names = signature.split()
    values = {name: number for number, name in enumerate(names)} | VALUES
    values.update(zero_optimization=False, config={"a": 1}, precision_plugin=legacy.DeepSpeedPrecisionPlugin(16))
    result = translate(strategy=cls(*(values[name] for name in names)))
    arguments = result.arguments.strategy.arguments
    copied = set(names) - {"accelerator", "precision_plugin", "num_nodes"}
    assert {name: arguments[name] for name in copied} == {name: values[name] for name in copied}
    assert ignored(result) == {"num_nodes"} & set(names)
    assert set(arguments) <= set(inspect.signature(fabric.strategies.DeepSpeedStrategy).parameters)


def test_deepspeeds_changed_defaults():
    def arguments(**given):
        return translate("gpu", legacy.DeepSpeedStrategy(**given)).arguments.strategy.arguments

    assert arguments()["remote_device"] == "cpu"
    assert arguments(remote_device=None).get("remote_device") is None
    assert arguments(logging_batch_size_per_gpu="auto").get("logging_batch_size_per_gpu") is None


@pytest.mark.parametrize(
    "name",
    [
        *("DDP2Plugin", "DDP2Strategy", "DDPFullyShardedPlugin", "DDPFullyShardedStrategy"),
        *("DDPFullyShardedNativeStrategy", "HorovodPlugin", "HorovodStrategy", "BaguaStrategy", "IPUPlugin"),
        *("IPUStrategy", "Strategy", "TrainingTypePlugin", "ParallelStrategy", "ParallelPlugin"),
    ],
)
def test_trainer_only_strategies_are_refused_by_name(name):
    with pytest.raises(TypeError, match=rf"{name}.*lightning\.fabric\.strategies"):
        translate(strategy=getattr(legacy, name)())


@pytest.mark.parametrize(
    ("construct", "message"),
    [
        (lambda: legacy.DeepSpeedStrategy(stge=3), "Did you mean 'stage'"),
        (lambda: legacy.SingleDeviceStrategy("cpu", device="cpu"), "multiple values"),
        (lambda: legacy.DDPStrategy(precision=Precision(), precision_plugin=Precision()), "multiple values"),
        (lambda: legacy.SingleTPUStrategy(), "needs the argument 'device'"),
        (lambda: legacy.NativeMixedPrecisionPlugin(16), "needs the argument 'device'"),
        (lambda: legacy.DoublePrecisionPlugin(64), "fits no release"),
        (lambda: legacy.DDPStrategy("gloo"), "fits no release"),
    ],
)
def test_a_call_that_no_release_accepted_is_refused(construct, message):
    with pytest.raises(TypeError, match=message):
        construct()


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_record_survives_copying(duplicate):
    old = legacy.DDPSpawnStrategy(timeout=timedelta(seconds=5), find_unused_parameters=True)
    assert call(strategy=duplicate(old)) == call(strategy=old)


def test_attributes_assigned_after_construction_count():
    old = legacy.DDPStrategy()
    old.cluster_environment, old.precision_plugin = LightningEnvironment(), legacy.DoublePrecisionPlugin()
    new = translate_strategy(old)
    assert (new.cluster_environment, type(new.precision)) == (old.cluster_environment, DoublePrecision)


# The removed precision and accelerator classes

MIXED = ["MixedPrecisionPlugin", "NativeMixedPrecisionPlugin", "NativeMixedPrecision"]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (legacy.PrecisionPlugin(), "Precision()"),
        (legacy.DoublePrecisionPlugin(), "DoublePrecision()"),
        *((getattr(legacy, name)(16, "cuda"), 'MixedPrecision(precision="16-mixed", device="cuda")') for name in MIXED),
        (legacy.MixedPrecisionPlugin("16", "cuda"), 'MixedPrecision(precision="16-mixed", device="cuda")'),
        (legacy.NativeMixedPrecisionPlugin("bf16", "cpu"), 'MixedPrecision(precision="bf16-mixed", device="cpu")'),
        (legacy.FullyShardedNativeMixedPrecisionPlugin(16, "cuda"), 'FSDPPrecision(precision="16-mixed")'),
        (legacy.DeepSpeedPrecisionPlugin(16), 'DeepSpeedPrecision(precision="16-mixed")'),
        (legacy.DeepSpeedPrecisionPlugin("bf16", "native"), 'DeepSpeedPrecision(precision="bf16-mixed")'),
        (legacy.DeepSpeedPrecision(32, "native", None), 'DeepSpeedPrecision(precision="32-true")'),
        (legacy.TPUPrecisionPlugin(), 'XLAPrecision(precision="32-true")'),
        (legacy.TPUPrecision(), 'XLAPrecision(precision="32-true")'),
        (legacy.TPUBf16PrecisionPlugin(), 'XLAPrecision(precision="bf16-true")'),
        (legacy.TPUBf16Precision(), 'XLAPrecision(precision="bf16-true")'),
    ],
    ids=lambda value: "" if isinstance(value, str) else type(value).__name__,
)
def test_precision_classes(old, new):
    assert ([*map(str, translate(plugins=old).arguments.plugins)], codes(plugins=old)) == ([new], ["FC202"])


def test_a_programs_own_scaler_is_kept():
    scaler = torch.amp.GradScaler("cpu", init_scale=4)
    assert translate_precision(legacy.NativeMixedPrecisionPlugin(16, "cpu", scaler)).scaler is scaler


def test_apex_is_refused_and_its_arguments_are_warned_of():
    with pytest.raises(TypeError, match=r"Apex.*16-mixed"):
        translate(plugins=legacy.ApexMixedPrecisionPlugin("O2"))
    old = legacy.DeepSpeedPrecisionPlugin(16, "apex", "O2")
    assert ignored(translate(plugins=old)) == {"amp_type", "amp_level"}
    assert ignored(translate(strategy=legacy.DeepSpeedStrategy(precision_plugin=old))) == {"amp_type", "amp_level"}


@pytest.mark.parametrize(("name", "hardware"), [("CPU", "cpu"), ("GPU", "cuda"), ("TPU", "tpu")])
def test_accelerator_objects_become_names(name, hardware):
    old = getattr(legacy, f"{name}Accelerator")()
    assert (translate(old).arguments.accelerator, codes(old)) == (hardware, ["FC203"])
    assert translate(strategy=legacy.DDPStrategy(old)).arguments.accelerator == hardware


def test_the_accelerator_of_1_5_is_unpacked():
    old = legacy.CPUAccelerator(legacy.DoublePrecisionPlugin(), legacy.DDPSpawnPlugin())
    new = built(old, devices=2).strategy
    assert (type(new.precision), new._start_method, new.world_size) == (DoublePrecision, "spawn", 2)
    with pytest.raises(ValueError, match="two strategies"):
        translate(old, "ddp")


def test_the_parts_of_an_accelerator_inside_a_strategy_are_not_dropped():
    with pytest.raises(ValueError, match=r"CPUAccelerator.*accelerator="):
        translate(strategy=legacy.DDPStrategy(legacy.CPUAccelerator(legacy.DoublePrecisionPlugin(), None)))


@pytest.mark.parametrize("name", ["gpu", "auto"])
@pytest.mark.parametrize("kind", ["CUDA", "MPS"])
def test_a_general_accelerator_name_yields_to_the_strategys(name, kind):
    old = legacy.DDPStrategy(getattr(fabric.accelerators, f"{kind}Accelerator")())
    accelerator = translate(name, old).arguments.accelerator
    assert accelerator == kind.lower() or accelerator.source is old.accelerator


# Today's Trainer classes and Fabric's own


@trainer_copies
def test_a_trainer_ddp_strategy(package):
    names = [name for name in SIGNATURES["DDPStrategy 1.7"].split() if name not in ("accelerator", "precision_plugin")]
    old = part(package, "strategies").DDPStrategy(
        accelerator=part(package, "accelerators").CPUAccelerator(),
        precision_plugin=part(package, "plugins").DoublePrecision(),
        start_method="spawn",
        broadcast_buffers=False,
        **{name: VALUES[name] for name in names},
    )
    new = built(strategy=old).strategy
    assert (type(new), type(new.precision), new._start_method) == (DDPStrategy, DoublePrecision, "spawn")
    assert (new._timeout, new.process_group_backend) == (VALUES["timeout"], "gloo")
    assert (new.checkpoint_io, new.cluster_environment) == (VALUES["checkpoint_io"], VALUES["cluster_environment"])
    assert (new.parallel_devices, new._ddp_kwargs) == ([CPU, CPU], {"broadcast_buffers": False})
    assert ignored(translate(strategy=old)) == set(names) & set(NO_TARGET)


@trainer_copies
def test_a_trainer_ddp_strategy_with_the_keywords_of_1_5(package):
    result = translate(strategy=part(package, "strategies").DDPStrategy(num_nodes=2, sync_batchnorm=True))
    assert (str(result.arguments.strategy), ignored(result)) == ("DDPStrategy()", {"num_nodes", "sync_batchnorm"})


@pytest.mark.parametrize("cls", [legacy.DDPStrategy, legacy.DDPPlugin, legacy.DDPSpawnStrategy])
def test_arguments_that_asked_for_nothing_are_not_warned_of(cls):
    assert codes(strategy=cls(sync_batchnorm=False, ddp_comm_hook=None)) == ["FC201"]


@trainer_copies
def test_a_trainer_single_device_strategy(package):
    old = part(package, "strategies").SingleDeviceStrategy("cuda:1")
    assert call(strategy=old) == (
        'Fabric(accelerator="cuda", strategy=SingleDeviceStrategy(device=torch.device("cuda:1")))'
    )


@trainer_copies
def test_trainer_fsdp_is_refused(package):
    with pytest.raises(TypeError, match="FSDPStrategy is a Trainer feature"):
        translate(strategy=part(package, "strategies").FSDPStrategy())


@trainer_copies
@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("Precision", ()),
        ("DoublePrecision", ()),
        ("HalfPrecision", ("bf16-true",)),
        ("MixedPrecision", ("bf16-mixed", "cpu")),
        ("FSDPPrecision", ("bf16-mixed",)),
    ],
)
def test_trainer_precision_plugins(package, name, args):
    old = getattr(part(package, "plugins"), name)(*args)
    new = translate_precision(old)
    assert (type(new), new.precision) == (getattr(fabric.plugins, name), old.precision)


@trainer_copies
def test_the_trainers_aliases_and_engine_plugins(package):
    plugins = part(package, "plugins")
    assert type(translate_precision(plugins.DoublePrecisionPlugin())) is DoublePrecision
    assert 'DeepSpeedPrecision(precision="16-mixed")' in call(plugins=plugins.DeepSpeedPrecision("16-mixed"))


@trainer_copies
@pytest.mark.parametrize("name", ["CPU", "CUDA", "MPS"])
def test_trainer_accelerators(package, name):
    assert (
        translate(getattr(part(package, "accelerators"), f"{name}Accelerator")()).arguments.accelerator == name.lower()
    )


@fabric_copies
def test_fabric_objects_of_either_copy_work_without_a_warning(package):
    plugins = part(package, "plugins")
    environment, io = part(package, "plugins.environments").LightningEnvironment(), plugins.TorchCheckpointIO()
    arguments = {
        "accelerator": part(package, "accelerators").CPUAccelerator(),
        "strategy": part(package, "strategies").DDPStrategy(start_method="spawn", find_unused_parameters=True),
        "devices": 2,
        "plugins": (plugins.DoublePrecision(), environment, io),
    }
    assert codes(**arguments) == []
    new = built(**arguments).strategy
    assert (type(new), new._start_method, new._ddp_kwargs) == (DDPStrategy, "spawn", {"find_unused_parameters": True})
    assert (type(new.precision), type(new.accelerator)) == (DoublePrecision, fabric.accelerators.CPUAccelerator)
    assert vars(new.cluster_environment) is vars(environment) and vars(new.checkpoint_io) is vars(io)


@fabric_copies
def test_subclasses_of_fabric_classes_pass_through_with_their_overrides(package):
    class Loud(part(package, "strategies").SingleDeviceStrategy):
        def broadcast(self, obj, src=0):
            return obj.upper()

    class Halving(part(package, "plugins").Precision):
        def convert_input(self, data):
            return data / 2

    class Counting(part(package, "accelerators").CPUAccelerator):
        @staticmethod
        def auto_device_count():
            return 1

    new = built(Counting(), Loud(), plugins=Halving())
    assert (new.broadcast("a"), new.strategy.precision.convert_input(4)) == ("A", 2)
    assert isinstance(new.accelerator, Counting)


def test_an_old_precision_inside_a_fabric_strategy_is_translated():
    arguments = {"strategy": SingleDeviceStrategy(precision=legacy.DoublePrecisionPlugin())}
    assert codes(**arguments) == ["FC202"]
    assert type(built(**arguments).strategy.precision) is DoublePrecision


@fabric_copies
def test_a_fabric_strategy_keeps_its_own_accelerator_when_it_is_used_again(package):
    class Own(part(package, "accelerators").CPUAccelerator):
        pass

    strategy = part(package, "strategies").SingleDeviceStrategy(accelerator=Own())
    assert all(isinstance(built(strategy=strategy).accelerator, Own) for _ in range(2))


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


# Subclasses and the registries

DDP_CLASSES = [
    legacy.DDPPlugin,
    *(part(each, "strategies").DDPStrategy for each in ("pytorch_lightning", "lightning.pytorch")),
]


@pytest.fixture
def registries():
    before = [
        (registry.translators, dict(registry.translators)) for registry in (STRATEGY_REGISTRY, PRECISION_REGISTRY)
    ]
    yield
    for translators, content in before:
        translators.clear()
        translators.update(content)


@pytest.mark.parametrize("base", DDP_CLASSES)
def test_a_subclass_that_presets_arguments_translates_as_its_parent(base):
    class Patient(base):
        def __init__(self):
            super().__init__(timeout=self.patience(), find_unused_parameters=True)

        def patience(self):
            return timedelta(hours=1)

    assert str(translate(strategy=Patient()).arguments.strategy) == (
        "DDPStrategy(timeout=timedelta(seconds=3600), find_unused_parameters=True)"
    )


class Method:
    def __call__(self):
        pass


@pytest.mark.parametrize("base", DDP_CLASSES)
@pytest.mark.parametrize(
    ("name", "member"),
    [
        ("barrier", hook),
        ("configure_ddp", hook),
        ("_setup_model", staticmethod(hook)),
        ("root_device", property(hook)),
        ("distributed_sampler_kwargs", {"num_replicas": 1, "rank": 0}),
        ("teardown", Method()),
    ],
    ids=["method", "removed method", "static", "property", "constant", "callable"],
)
@pytest.mark.parametrize("through_mixin", [False, True])
def test_a_subclass_that_overrides_behaviour_is_refused_with_the_override_named(base, name, member, through_mixin):
    cls = (
        type("Own", (type("Mixin", (), {name: member}), base), {})
        if through_mixin
        else type("Own", (base,), {name: member})
    )
    with pytest.raises(TypeError, match=rf"Own overrides {name} .*register_strategy\(Own\)"):
        translate(strategy=cls())


@pytest.mark.parametrize("base", DDP_CLASSES)
@pytest.mark.parametrize("replacement", [hook, Method()], ids=["function", "callable"])
def test_a_method_replaced_on_the_object_is_refused_too(base, replacement):
    old = base()
    old.barrier = replacement
    with pytest.raises(TypeError, match="overrides barrier"):
        translate(strategy=old)


def test_a_precision_subclass_that_overrides_behaviour_is_refused():
    class Own(legacy.NativeMixedPrecisionPlugin):
        def backward(self, *args):
            pass

    with pytest.raises(TypeError, match=r"Own overrides backward.*register_precision"):
        translate(plugins=[Own(16, "cuda")])


@pytest.mark.parametrize("base", [legacy.PrecisionPlugin, legacy.DoublePrecisionPlugin])
def test_a_precision_subclass_does_not_lose_another_width(base):
    with pytest.raises(TypeError, match="overrides precision"):
        translate(plugins=type("Own", (base,), {"precision": 16})())


def test_an_accelerator_subclass_whose_override_would_never_be_called_is_refused():
    class Own(legacy.CPUAccelerator):
        def setup_environment(self):
            pass

    with pytest.raises(TypeError, match="Own overrides setup_environment"):
        translate(Own())


@pytest.mark.usefixtures("registries")
@pytest.mark.parametrize("base", [object, *DDP_CLASSES])
def test_a_registered_strategy_is_found_along_the_mro(base):
    class Own(base):
        def barrier(self):
            pass

    class Preset(Own):
        pass

    class Changed(Own):
        def barrier(self):
            pass

    @register_strategy(Own)
    def own(old):
        return DDPStrategy(start_method="fork")

    assert own(None)._start_method == built("cpu", Preset(), 2).strategy._start_method == "fork"
    assert codes(strategy=Own()) == ["FC201"]
    with pytest.raises(TypeError, match="Changed overrides barrier of Own"):
        translate(strategy=Changed())


@pytest.mark.usefixtures("registries")
def test_a_registered_precision_works_alone_inside_a_strategy_and_in_lite():
    class Wide:
        pass

    register_precision(Wide)(lambda old: DoublePrecision())
    assert type(translate_precision(Wide())) is DoublePrecision
    assert type(translate_strategy(legacy.DDPStrategy(precision_plugin=Wide())).precision) is DoublePrecision
    with pytest.warns(LiteDeprecationWarning, match="FC202 `Wide"):
        assert type(Lite(plugins=Wide()).strategy.precision) is DoublePrecision


@pytest.mark.usefixtures("registries")
def test_a_translation_is_called_once_for_a_strategy_in_plugins():
    class Own:
        pass

    seen = []
    register_strategy(Own)(lambda old: seen.append(old) or DDPStrategy())
    assert codes(plugins=Own()) == ["FC105", "FC201"]
    assert len(seen) == 1


@pytest.mark.usefixtures("registries")
@pytest.mark.parametrize(
    ("register", "apply"), [(register_strategy, translate_strategy), (register_precision, translate_precision)]
)
def test_mistakes_in_registering_are_explained(register, apply):
    class Own:
        pass

    with pytest.raises(TypeError, match="Name the class"):
        register(hook)
    with pytest.raises(TypeError, match=r"Own.* is not a"):
        apply(Own())
    register(Own)(lambda old: None)
    with pytest.raises(TypeError, match="translated to None"):
        apply(Own())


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


@quick
@given(st.sampled_from(list(inspect.signature(translate).parameters)), anything)
def test_any_value_is_accepted_or_gets_an_error_that_names_its_argument(name, value):
    try:
        result = translate(**{name: value})
    except (ValueError, TypeError) as error:
        assert name in str(error) or (name == "plugins" and "strateg" in str(error))
    else:
        assert str(result.arguments).startswith("Fabric(")
