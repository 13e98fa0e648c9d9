"""Read Python code without running it: whether it parses, what it imports, and what its dotted names mean."""

from __future__ import annotations

import ast
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping

MAIN_GUARD = re.compile(r"__name__\s*==\s*.__main__.")
_GAP = r"(?:[ \t]|\\\r?\n)"
_IMPORT = re.compile(
    rf"\b(?:from{_GAP}+([\w.]+){_GAP}+)?import(?:{_GAP}*(\([^()]*\)|\*)|{_GAP}+((?:[^\\\r\n;]|\\\r?\n){{0,5000}}))"
)


def list_imports(code: str) -> list[str]:
    """Return the dotted names that the code may import. `from a import b` gives both `a` and `a.b`.

    This searches the text, which is quick and also works on code that does not parse, but it can match prose too.
    """
    found = []
    for module, enclosed, listed in _IMPORT.findall(code) if "import" in code else ():
        items = re.sub(r"#.*|[()\\]", " ", enclosed or listed).split(",")
        prefix = module if not module or module.endswith(".") else f"{module}."
        found += [module] * bool(module) + [prefix + words[0] for item in items if (words := item.split())]
    return found


def parse_quietly(code: str) -> ast.Module | None:
    """Return the code's tree, or `None` if Python could not run it."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(code)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def list_nodes(code: str) -> list[ast.AST]:
    """Return all nodes of the code, or none if Python could not run it."""
    tree = parse_quietly(code)
    return [] if tree is None else list(ast.walk(tree))


def list_bound_imports(nodes: Iterable[ast.AST]) -> Iterator[tuple[str, str, ast.AST]]:
    """Yield the name that each absolute import binds, the dotted name that it stands for, and its statement."""
    for node in nodes:
        if isinstance(node, ast.Import) or (isinstance(node, ast.ImportFrom) and not node.level):
            for alias in node.names:
                path = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
                yield alias.asname or alias.name, path, node


def resolve_name(node: ast.AST, aliases: Mapping[str, str]) -> str:
    """Return `a.b.c` with what `aliases` has for `a`. The first part is empty if it is no name, as in `f().b.c`."""
    names = []
    while isinstance(node, ast.Attribute):
        names.append(node.attr)
        node = node.value
    first = aliases.get(node.id, node.id) if isinstance(node, ast.Name) else ""
    return ".".join([first, *reversed(names)])
