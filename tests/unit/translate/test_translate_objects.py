"""The removed classes, the Trainer's and Fabric's own through `fabric_compat.translate`."""

import copy
import inspect
import pickle
from datetime import timedelta

import lightning.fabric as fabric
import pytest
import torch
from lightning.fabric.plugins import DoublePrecision, Precision, TorchCheckpointIO
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.fabric.strategies import DataParallelStrategy, DDPStrategy, SingleDeviceStrategy

from fabric_compat import legacy
from fabric_compat.translate import (
    translate,
    translate_precision,
    translate_strategy,
)
from support.translating import CPU, built, call, codes, fabric_copies, part, trainer_copies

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
