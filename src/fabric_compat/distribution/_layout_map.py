"""`LayoutMap`, the rules that give layouts to parameters and activations by name."""

from __future__ import annotations

import re
from collections.abc import ItemsView, Iterable, Iterator, MutableMapping, ValuesView
from typing import TYPE_CHECKING, Any

from fabric_compat.distribution._mesh import Axes, DeviceMesh, TensorLayout

if TYPE_CHECKING:
    from torch.nn import Module


_REQUIRED = object()


class DefaultRule(str):
    """A rule that applies only to a weight that no ordinary rule matches."""


def is_default(rule: object) -> bool:
    return isinstance(rule, DefaultRule)


class LayoutMap(MutableMapping[str, Any]):
    """An ordered mapping from rules to layouts. A rule is a parameter's name, or a pattern that is searched in it.

    Looking up a path that no rule matches gives `None`. A path that ends in `/output` names a module's output.

    Args:
        device_mesh: The mesh of every layout that has none of its own.

    Example:
        >>> from fabric_compat.distribution import DeviceMesh, LayoutMap
        >>> layouts = LayoutMap(DeviceMesh((2, 4), ["data", "model"]))
        >>> layouts["up_proj.weight"] = ("model", None)
        >>> layouts["layers.0.up_proj.weight"]
        TensorLayout(('model', None))
    """

    def __init__(self, device_mesh: DeviceMesh | None = None) -> None:
        if not (device_mesh is None or isinstance(device_mesh, DeviceMesh)):
            raise TypeError(f"`LayoutMap` takes a `fabric_compat.distribution.DeviceMesh`, not {device_mesh!r}.")
        self._device_mesh = device_mesh
        self._layouts: dict[str, TensorLayout] = {}

    @classmethod
    def from_tp_plan(
        cls,
        model: Module,
        device_mesh: DeviceMesh,
        *,
        model_axis: str = "model",
        data_axis: str | None = None,
        expert_axis: str | None = None,
    ) -> LayoutMap:
        """Make the rules from a transformers model's `tp_plan`.

        Args:
            model: The model, which may be on the meta device, and may have peft's adapters.
            device_mesh: The mesh.
            model_axis: The axis over which the plan's layers are sharded.
            data_axis: If given, each weight's other dimension is sharded over this axis, and so is every matrix
                that the plan does not name, unless you add a rule for it.
            expert_axis: The axis over which the experts of a mixture are split. The default is `model_axis`.

        Raises:
            ValueError: If the model has no plan, or the plan uses a style that has no layout here.
        """
        from fabric_compat.distribution.planning.tp_plan import convert_tp_plan

        layouts = cls(device_mesh)
        rules, defaults = convert_tp_plan(model, device_mesh, model_axis, data_axis, expert_axis or model_axis)
        layouts.update([*rules.items(), *((DefaultRule(rule), axes) for rule, axes in defaults.items())])
        return layouts

    @property
    def device_mesh(self) -> DeviceMesh | None:
        """The mesh of the layouts."""
        return self._device_mesh

    def __getitem__(self, path: str) -> TensorLayout | None:
        rule = find_rule(path, self._layouts)
        return None if rule is None else self._layouts[rule]

    def __setitem__(self, rule: str, layout: TensorLayout | Axes) -> None:
        if not isinstance(rule, str):
            raise TypeError(f"A rule is a string, not {rule!r}.")
        if any(is_default(known) and known == rule for known in self._layouts):
            del self._layouts[rule]
        if rule in self._layouts:
            raise ValueError(f"{rule} already exists in the layout map, as {self._layouts[rule]}. Delete it first.")
        layout = TensorLayout(layout) if isinstance(layout, tuple) else layout
        if not isinstance(layout, TensorLayout):
            raise ValueError(f"The value for {rule} should be a TensorLayout or a tuple, not {layout!r}.")
        try:
            re.compile(rule)
        except re.error as error:
            raise ValueError(f"The rule `{rule}` is not a regular expression: {error}. Use `re.escape`.") from None
        if layout.device_mesh is None and self._device_mesh is not None:
            layout.device_mesh = self._device_mesh
        self._layouts[rule] = layout

    def __delitem__(self, rule: str) -> None:
        del self._layouts[rule]

    def __contains__(self, path: object) -> bool:
        return isinstance(path, str) and any(matches(rule, path) for rule in self._layouts)

    def __iter__(self) -> Iterator[str]:
        return iter(self._layouts)

    def __len__(self) -> int:
        return len(self._layouts)

    def __repr__(self) -> str:
        return f"LayoutMap({self._device_mesh}, {self._layouts})"

    # The inherited methods expect a KeyError from a path that is missing.
    def get(self, path: str, default: object = None) -> Any:
        return self[path] or default

    def pop(self, rule: str, default: object = _REQUIRED) -> Any:
        return self._layouts.pop(rule) if default is _REQUIRED else self._layouts.pop(rule, default)

    def setdefault(self, rule: str, default: Any = None) -> Any:
        if rule not in self._layouts:
            self[rule] = default
        return self._layouts[rule]

    def items(self) -> ItemsView[str, TensorLayout]:
        return self._layouts.items()

    def values(self) -> ValuesView[TensorLayout]:
        return self._layouts.values()


def matches(rule: str, path: str) -> bool:
    return rule == path or re.search(rule, path) is not None


def find_rule(path: str, rules: Iterable[str]) -> str | None:
    found = [rule for rule in rules if matches(rule, path)]
    found = [rule for rule in found if not is_default(rule)] or found
    if path in found:
        return path
    if len(found) > 1:
        raise ValueError(
            f"Path '{path}' matches multiple layout rules: {', '.join(f'`{rule}`' for rule in found)}. "
            r"Narrow them with `^`, `$` or `\.`, or add a rule that is the whole name."
        )
    return next(iter(found), None)
