"""For `--to lite`, name the release in the code. For plain Fabric, take the traces of our package out again."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import libcst as cst

from fabric_compat.bridges.table import LIBRARIES
from fabric_compat.migrate._rule import Context, Finding, change_node, rewrite_keywords, rule
from fabric_compat.migrate.analysis.names import is_lite_class, is_seed_everything
from fabric_compat.migrate.editing.calls import arguments, is_starred, keyword, last_name
from fabric_compat.migrate.editing.editor import Editor
from fabric_compat.migrate.rules._bridges import find_bridged_uses
from fabric_compat.migrate.rules._imports import imports_lightning_by_name
from fabric_compat.migrate.rules._moves import needs_install
from fabric_compat.migrate.rules._names import is_old_environment_method

_INSTALL = "fabric_compat.install"


def _is_base(node: cst.BaseExpression, context: Context) -> bool:
    return any(is_lite_class(path, context.release) for path in context.paths(node))


def _names_release(given: Sequence[cst.Arg]) -> bool:
    return any(last_name(arg.keyword) == "release" for arg in given)


@rule(cst.ClassDef, targets=("lite",))
def pin_class(cls: cst.ClassDef, context: Context) -> Iterator[Finding]:
    pin = f'"{context.release.name}"'

    def pinned(new: cst.ClassDef) -> cst.ClassDef:
        return new.with_changes(keywords=[*new.keywords, keyword("release", pin)])

    if any(_is_base(base.value, context) for base in cls.bases) and not _names_release(cls.keywords):
        yield context.finding(cls.name, "FC580", f"`release={pin}`", change_node(cls, pinned))


@rule(cst.Call, targets=("lite",))
def pin_call(call: cst.Call, context: Context) -> Iterator[Finding]:
    found = context.facts.constructions.get(call)
    if found is None:
        return
    # 1.9's Fabric had `callbacks` and `loggers` where Lite has `gpus` and `tpu_cores`.
    names: dict[int, str | None] = {
        index: name
        for name, index in found.positions.items()
        if name in ("callbacks", "loggers") and not call.args[index].keyword
    }
    values = (
        {"release": f'"{context.release.name}"'}
        if _is_base(call.func, context) and not _names_release(call.args)
        else {}
    )
    if names or values:
        fix = rewrite_keywords(call, names, values)
        yield context.finding(call, "FC580", f'`release="{context.release.name}"`', fix)


def _differs_without_install(call: cst.Call, context: Context) -> bool:
    paths = context.paths(call.func)
    is_bare_load = paths == ["torch.load"] and "weights_only" not in arguments(call)
    picks_seed = not call.args and any(map(is_seed_everything, paths))
    return is_bare_load or picks_seed or imports_lightning_by_name(call, context)


@rule(cst.Module, targets=("lite",), programs="any")
def install_for_the_rest(module: cst.Module, context: Context) -> Iterator[Finding]:
    """Old helpers and wrapper classes have no public name in our package, and keep their old imports."""
    source = context.source
    sites = [
        binding.site
        for group in source.bindings.values()
        for binding in group
        if needs_install(binding.imported or "") and not isinstance(binding.site, cst.ImportStar)
    ]
    used = [*source.all(cst.Attribute), *filter(source.is_reference, source.all(cst.Name))]
    sites += [node for node in used if any(map(needs_install, context.paths(node)))]
    if context.facts.has_lite:
        sites += [call for call in source.all(cst.Call) if _differs_without_install(call, context)]
        sites += [function for function in source.all(cst.FunctionDef) if is_old_environment_method(function, context)]
    bridged = [finding.place for finding in find_bridged_uses(context)] if context.facts.has_lite else []
    sites += bridged
    if not sites or any(_INSTALL in context.paths(call.func) for call in source.all(cst.Call)):
        return
    imports = [
        binding.site
        for group in source.bindings.values()
        for binding in group
        if "lightning" in (binding.imported or "")
    ]
    if bridged:  # A function that is imported before the call would not have its bridge.
        bindings = (binding for group in source.bindings.values() for binding in group)
        imports += [binding.site for binding in bindings if (binding.imported or "").partition(".")[0] in LIBRARIES]
    first = source.top_level(min([*sites, *imports], key=source.order.__getitem__))
    call = f'{_INSTALL}(release="{context.release.name}")'

    def fix(editor: Editor) -> None:
        editor.insert_before(first, "import fabric_compat")
        editor.insert_before(first, call)

    place = min(sites, key=source.order.__getitem__)
    yield context.finding(
        source.parents[place] if isinstance(place, cst.ImportStar) else place, "FC580", f"`{call}` before it", fix
    )


@rule(cst.ClassDef)
def unpin_class(cls: cst.ClassDef, context: Context) -> Iterator[Finding]:
    def unpinned(new: cst.ClassDef) -> cst.ClassDef:
        kept = [keyword for keyword in new.keywords if last_name(keyword.keyword) != "release"]
        *bases, last = new.bases
        return new.with_changes(
            keywords=kept, bases=[*bases, last if kept else last.with_changes(comma=cst.MaybeSentinel.DEFAULT)]
        )

    if _names_release(cls.keywords) and context.program.classes.is_lite(cls):
        yield context.finding(cls.name, "FC100", "no `release`", change_node(cls, unpinned), "release=...")


@rule(cst.Expr)
def uninstall(statement: cst.Expr, context: Context) -> Iterator[Finding]:
    call = statement.value
    if not (isinstance(call, cst.Call) and _INSTALL in context.paths(call.func)):
        return
    if is_starred(call) or any(last_name(arg.keyword) not in ("", "release") for arg in call.args):
        yield context.finding(call, "FC505", "pass these settings to the constructor, and remove the call.")
        return
    root = call.func.value if isinstance(call.func, cst.Attribute) else call.func

    def fix(editor: Editor) -> None:
        editor.remove(statement)
        for binding in context.source.lookup(call, last_name(root)):
            editor.imports.retire_if_unused(binding.site, last_name(root))

    yield context.finding(call, "FC100", "no such call", fix)
