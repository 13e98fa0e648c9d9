"""The parts of the docs that are made from the source's own tables. Run this file to rewrite them."""

import re
from dataclasses import fields

from fabric_compat.bridges.table import list_bridges
from fabric_compat.config.trainer_behaviour import TrainerBehaviour
from fabric_compat.diagnostics.notes import ADVICE, MESSAGES
from fabric_compat.translate.flags import OLD_PRECISIONS, OLD_STRATEGIES, REFUSED_STRATEGIES
from fabric_compat.translate.registry import PRECISION_REGISTRY, STRATEGY_REGISTRY
from fabric_compat.translate.strategies import IGNORED_ARGUMENTS
from fabric_compat.utils import patches
from support import ROOT

BLOCK = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def table(head, rows):
    lines = [head, ["---"] * len(head), *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def is_ours(cls):
    return isinstance(cls, str) or cls.__module__.startswith("fabric_compat.legacy")


def classes(registry):
    """Each removed class, under every name it had, beside the docstring of the function that translates it."""
    from fabric_compat import legacy

    names = {translator: [] for cls, translator in registry.translators.items() if is_ours(cls)}
    for name in sorted(legacy.__all__):
        nearest = next((base for base in getattr(legacy, name).__mro__ if base in registry.translators), None)
        if nearest is not None:
            names[registry.translators[nearest]].append(f"`{name}`")
    for cls, translator in registry.translators.items():
        if isinstance(cls, str):
            names[translator].append(f"Trainer's `{cls.rpartition('.')[2]}`")
    return table(["Class", "Becomes"], [(", ".join(old), translator.__doc__) for translator, old in names.items()])


def names():
    rows = [(f'`strategy="{old}"`', f'`"{new}"`') for old, new in OLD_STRATEGIES.items()]
    rows += [(f'`strategy="{old}"`', f'refused; the nearest is `"{new}"`') for old, new in REFUSED_STRATEGIES.items()]
    rows += [(f"`precision={old}`".replace("bf16", '"bf16"'), f'`"{new}"`') for old, new in OLD_PRECISIONS.items()]
    return table(["Old value", "Becomes"], rows)


def codes():
    rows = [
        (code + " (no warning)" * (code in ADVICE), text.format(old="OLD", new="NEW"))
        for code, text in MESSAGES.items()
        if not code.startswith("FC6")
    ]
    return table(["Code", "Message"], [*rows, ("FC600 and above", "These belong to [bridges](bridges.md#codes).")])


def bridges():
    """One table for each library."""
    rows = {}
    for bridge in list_bridges():
        heading = f"\n## {bridge.library.title}\n\n"
        rows.setdefault(heading, {})[bridge.format_code(), f"`{bridge.old}`", bridge.use.replace("|", "\\|")] = None
    return "".join(heading + table(["Code", "Old", "Use"], listed) for heading, listed in rows.items()) + "\n"


def list_patches():
    named = [(name, patch) for name, patch in vars(patches).items() if isinstance(patch, patches.Patch)]
    rows = [(patch.when, patch.target, patch.reason, patch.undone, f"`{name}`") for name, patch in named]
    return table(["When", "What changes", "Why", "Undone", "Name"], rows)


def list_trainer_behaviours():
    rows = []
    for each in fields(TrainerBehaviour):
        first, last = each.metadata["releases"][0], each.metadata["releases"][-1]
        rows.append((first if first == last else f"{first} to {last}", each.metadata["description"]))
    return table(["Releases", "What they did"], rows)


PARTS = {
    "trainer": list_trainer_behaviours,
    "patches": list_patches,
    "names": names,
    "strategies": lambda: classes(STRATEGY_REGISTRY),
    "precisions": lambda: classes(PRECISION_REGISTRY),
    "ignored": lambda: table(
        ["Argument", "Use instead"], [(f"`{name}`", new) for name, new in IGNORED_ARGUMENTS.items()]
    ),
    "codes": codes,
    "bridges": bridges,
}


def up_to_date(text):
    return BLOCK.sub(lambda found: found[1] + PARTS[found[2]]() + found[3], text)


if __name__ == "__main__":
    for page in ROOT.glob("docs/*/*.md"):
        page.write_text(up_to_date(page.read_text(encoding="utf-8")), encoding="utf-8")
