"""What the warnings say, where they point, who shows them, and how to silence them."""

import inspect
import re
import warnings

import pytest
import torch
from lightning.fabric.plugins import DoublePrecision
from lightning.fabric.strategies import SingleDeviceStrategy
from torch import nn
from torch.utils.data import BatchSampler, DataLoader

from fabric_compat import Lite, LiteDeprecationWarning, legacy
from fabric_compat.translate import translate, translate_precision, translate_strategy

RELEASES = ["1.5", "1.6", "1.7", "1.8", "1.9", "2", "default"]


class Program(Lite):
    def run(self, function):
        return function(self)


@pytest.fixture
def shown():
    """A function that returns our warnings since it was last called."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")

        def take():
            ours = [warning for warning in caught if warning.category is LiteDeprecationWarning]
            caught.clear()
            return ours

        yield take


def codes(caught):
    return [str(warning.message)[:5] for warning in caught]


def with_optimizer(lite):
    model = nn.Linear(1, 1)
    return lite.setup(model, torch.optim.SGD(model.parameters(), lr=0.1))


def test_it_is_a_deprecation_warning():
    assert issubclass(LiteDeprecationWarning, DeprecationWarning)


CONSTRUCTOR_CAUSES = [
    ({"accelerator": "cpu", "gpus": 2}, {"FC101": ("gpus=2", 'accelerator="cpu", devices=2')}),
    ({"gpus": 0}, {"FC101": ("gpus=0", 'accelerator="cpu"')}),
    ({"tpu_cores": 0}, {"FC102": ("tpu_cores=0", 'accelerator="cpu"')}),
    ({"precision": "bf16"}, {"FC103": ('precision="bf16"', 'precision="bf16-mixed"')}),
    ({"precision": 16}, {"FC103": ("precision=16", 'precision="bf16-mixed"')}),
    (
        {"strategy": "ddp_find_unused_parameters_false"},
        {"FC104": ('strategy="ddp_find_unused_parameters_false"', 'strategy="ddp"')},
    ),
    ({"plugins": ["ddp"]}, {"FC105": ('plugins="ddp"', 'strategy="ddp"')}),
    (
        {"accelerator": "cpu", "gpus": 2, "devices": 3},
        {"FC101": ("gpus=2", "devices=2"), "FC106": ("devices=3, gpus=2", 'accelerator="cpu", devices=2')},
    ),
    (
        {"accelerator": "cpu", "gpus": 2, "tpu_cores": 8},
        {"FC101": ("gpus=2", "devices=2"), "FC107": ("gpus=2, tpu_cores=8", "devices=2")},
    ),
    ({"precision": 16, "plugins": DoublePrecision()}, {"FC108": ("precision=16", "DoublePrecision(...)")}),
    ({"devices": 2, "strategy": SingleDeviceStrategy()}, {"FC114": ("devices=2", "devices=1")}),
    (
        {"strategy": legacy.DDPSpawnPlugin(find_unused_parameters=True)},
        {"FC201": ("DDPSpawnPlugin(...)", 'DDPStrategy(start_method="spawn", find_unused_parameters=True)')},
    ),
    (
        {"plugins": legacy.NativeMixedPrecisionPlugin("bf16", "cpu")},
        {"FC202": ("NativeMixedPrecisionPlugin(...)", 'MixedPrecision(precision="bf16-mixed", device="cpu")')},
    ),
    ({"accelerator": legacy.CPUAccelerator()}, {"FC203": ("CPUAccelerator(...)", 'accelerator="cpu"')}),
    (
        {"strategy": legacy.DDPPlugin(sync_batchnorm=True)},
        {"FC201": ("DDPPlugin(...)", "DDPStrategy()"), "FC204": ("sync_batchnorm=True", "convert_sync_batchnorm")},
    ),
    (
        {"strategy": legacy.SingleDeviceStrategy(), "precision": 64},
        {"FC201": ("SingleDeviceStrategy(...)", 'device="cpu"'), "FC401": ("precision=64", "precision=32")},
    ),
    (
        {"devices": 2, "gpus": 0},
        {"FC101": ("gpus=0", 'accelerator="cpu"'), "FC402": ("devices=2, gpus=0", 'devices="auto"')},
    ),
]


@pytest.mark.parametrize(
    ("arguments", "expected"), CONSTRUCTOR_CAUSES, ids=["+".join(causes) for _, causes in CONSTRUCTOR_CAUSES]
)
def test_each_cause_warns_once_with_its_code_and_the_users_values(shown, arguments, expected):
    Program(**arguments)
    line = inspect.currentframe().f_lineno - 1
    caught = shown()
    assert codes(caught) == list(expected)
    for warning, (old, new) in zip(caught, expected.values(), strict=True):
        assert re.fullmatch(rf"FC\d\d\d `{re.escape(old)}`.*{re.escape(new)}.*\.", str(warning.message))
        assert (warning.filename, warning.lineno) == (__file__, line)
    assert [str(warning.message) for warning in caught] == [
        str(note) for note in translate(**arguments).notes if note.warns
    ]


def test_the_advice_for_hardware_that_is_not_here():
    notes = [*translate(tpu_cores=[3]).notes, *translate("tpu", devices=[3]).notes, *translate(gpus="1,").notes]
    assert [(note.code, note.old, note.new.split("`")[1]) for note in notes] == [
        ("FC102", "tpu_cores=[3]", 'accelerator="tpu", devices=[2]'),
        ("FC109", "devices=[3]", "devices=[2]"),
        ("FC101", 'gpus="1,"', 'accelerator="cuda", devices=[1]'),
    ]


@pytest.mark.parametrize("release", RELEASES)
def test_the_backend_variable_is_read_until_1_7(shown, monkeypatch, release):
    monkeypatch.setenv("PL_TORCH_DISTRIBUTED_BACKEND", "gloo")
    lite = Program("cpu", "ddp", 2, release=release)
    expected = ("gloo", ["FC113"]) if release in ("1.5", "1.6", "1.7") else (None, [])
    assert (lite.strategy.process_group_backend, codes(shown())) == expected


@pytest.mark.parametrize("release", RELEASES)
def test_a_fixed_fault_is_announced_only_where_the_release_had_it(shown, release):
    Program("cpu", legacy.DDPStrategy(), 2, precision=64, gpus=0, release=release)
    _, optimizer = with_optimizer(Program("cpu", release=release))
    optimizer.load_state_dict(optimizer.state_dict())
    expected = {"FC401", "FC402"} if release in ("1.8", "1.9", "default") else set()
    assert {code for code in codes(shown()) if code >= "FC4"} == expected | (set() if release == "2" else {"FC403"})


def batches():
    return DataLoader(range(4), batch_sampler=BatchSampler(range(4), 2, False))


@pytest.mark.parametrize(
    ("code", "arguments", "action"),
    [
        ("FC301", {}, lambda lite: lite.setup_dataloaders(DataLoader([1]), replace_sampler=False)),
        ("FC303", {"devices": 2}, lambda lite: lite.setup_dataloaders(DataLoader([1, 2]))),
        ("FC304", {"release": "1.8"}, lambda lite: lite.setup_dataloaders(batches())),
        (
            "FC305",
            {"release": "1.8"},
            lambda lite: lite.setup(nn.PReLU()).load_state_dict({"_module.weight": 1}, False),
        ),
        ("FC403", {}, lambda lite: with_optimizer(lite)[1].load_state_dict(with_optimizer(lite)[1].state_dict())),
        ("FC406", {}, lambda lite: lite.setup_dataloaders(batches())),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_method_warns_at_the_line_that_calls_it(shown, code, arguments, action):
    action(Program(**arguments))
    (warning,) = shown()
    assert (codes([warning]), warning.filename, warning.lineno) == ([code], __file__, action.__code__.co_firstlineno)


def test_a_subclass_with_its_own_constructor_is_pointed_at_its_call(shown):
    class Own(Program):
        def __init__(self):
            super().__init__(gpus=0)

    Own()
    assert [warning.lineno for warning in shown()] == [Own.__init__.__code__.co_firstlineno + 1]


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize(
    "arguments",
    [
        dict,
        lambda: {"accelerator": "cpu", "devices": 2},
        lambda: {"accelerator": "cpu", "strategy": "dp", "devices": 1, "num_nodes": 1, "precision": "bf16-mixed"},
        lambda: {"accelerator": "cpu", "strategy": "auto", "devices": "auto", "precision": "32-true", "plugins": []},
        lambda: {"strategy": SingleDeviceStrategy(), "precision": "64-true"},
        lambda: {"plugins": DoublePrecision(), "callbacks": [], "loggers": []},
    ],
)
def test_current_arguments_never_warn(shown, release, arguments):
    Program(**arguments(), release=release)
    assert shown() == []


def test_a_current_training_step_never_warns(shown, tmp_path):
    def train(lite):
        model, optimizer = with_optimizer(lite)
        for batch in lite.setup_dataloaders(DataLoader(torch.ones(2, 1)), use_distributed_sampler=True):
            lite.backward(model(batch).sum())
            optimizer.step()
        lite.save(model.state_dict(), tmp_path / "last.pt")
        model.load_state_dict(lite.load(tmp_path / "last.pt"))

    Program().run(train)
    assert shown() == []


def test_the_translating_functions_warn_only_of_what_is_lost(shown):
    translate(gpus=2, strategy=legacy.DDPPlugin(sync_batchnorm=True))
    translate_precision(legacy.DoublePrecisionPlugin())
    translate_strategy(legacy.DDPPlugin())
    assert shown() == []
    translate_strategy(legacy.DDPPlugin(sync_batchnorm=True))
    assert [(codes([warning]), warning.filename) for warning in shown()] == [(["FC204"], __file__)]


@pytest.mark.parametrize("variable", ["RANK", "LOCAL_RANK", "NODE_RANK", "SLURM_PROCID"])
def test_only_rank_zero_warns(shown, monkeypatch, variable):
    for rank, expected in (("1", []), ("0", ["FC301"])):
        lite = Program()
        with monkeypatch.context() as patch:
            patch.setenv(variable, rank)
            lite.setup_dataloaders(DataLoader([1]), replace_sampler=True)
        assert codes(shown()) == expected


def test_filters_in_the_program_choose_by_class_and_by_code(shown):
    warnings.filterwarnings("ignore", "FC101", LiteDeprecationWarning)
    Program(gpus=0, precision="bf16")
    assert codes(shown()) == ["FC103"]
    warnings.simplefilter("ignore", DeprecationWarning)
    Program(precision="bf16")
    assert shown() == []
    warnings.simplefilter("error", LiteDeprecationWarning)
    with pytest.raises(LiteDeprecationWarning, match="FC103"):
        Program(precision="bf16")
