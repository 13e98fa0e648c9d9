"""Subclasses of the old classes, and translators that users register."""

from datetime import timedelta

import pytest
from lightning.fabric.plugins import DoublePrecision
from lightning.fabric.strategies import DDPStrategy

from fabric_compat import Lite, LiteDeprecationWarning, legacy
from fabric_compat.translate import (
    register_precision,
    register_strategy,
    translate,
    translate_precision,
    translate_strategy,
)
from fabric_compat.translate.registry import PRECISION_REGISTRY, STRATEGY_REGISTRY
from support.translating import built, codes, part


def hook(state, bucket):
    pass


DDP_CLASSES = [
    legacy.DDPPlugin,
    *(part(package, "strategies").DDPStrategy for package in ("pytorch_lightning", "lightning.pytorch")),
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
