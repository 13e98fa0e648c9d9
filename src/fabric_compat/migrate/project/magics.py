"""Turn the text of a notebook's cell into Python with the same lines, and back.

IPython's own transformer says which lines are meant for IPython. Each becomes a statement that holds its text.
"""

from __future__ import annotations

import difflib
import json
import re

from fabric_compat.utils.syntax import parse_quietly

_MASK = "pass  # for IPython: "
_MASKED = re.compile(rf'^[ \t]*{_MASK}(".*")(?=\r?$)', re.MULTILINE)
# The statement behind these two magics is part of the program.
_TIMED = re.compile(r"^([ \t]*)%(time|timeit) (?!-)", re.MULTILINE)
_UNTIMED = re.compile(r"__ipython_(time|timeit)__; ")
# IPython runs these without their `%`.
_AUTOMAGIC = re.compile(
    r"^([ \t]*)(?=(?:cat|cd|conda|cp|env|load_ext|ls|mamba|matplotlib|mkdir|mv|pip|rm|run|uv) +[^\s=(,])", re.MULTILINE
)


def is_python(code: str) -> bool:
    return parse_quietly(code) is not None


def mask_magics(source: str) -> str | None:
    """Return the cell as Python, or `None` if IPython could not run it either."""
    if is_python(source):
        return source
    if indent := re.match(r"(?:[ \t]*\r?\n)*([ \t]+)\S", source):  # IPython drops the first line's indentation.
        source = re.sub(rf"(?m)^{indent[1]}", "", source)
    timed = _TIMED.sub(r"\1__ipython_\2__; ", source)
    attempts = ((timed, timed), (timed, _AUTOMAGIC.sub(r"\1%", timed)), (source, _AUTOMAGIC.sub(r"\1%", source)))
    return next(filter(None, (_mask_transformed_lines(*attempt) for attempt in dict.fromkeys(attempts))), None)


def _mask_transformed_lines(source: str, for_ipython: str) -> str | None:
    from IPython.core.inputtransformer2 import TransformerManager  # It takes a while to import.

    try:
        transformed = TransformerManager().transform_cell(for_ipython)  # type: ignore[no-untyped-call]
    except (SyntaxError, RuntimeError):
        return None
    lines, after = source.split("\n"), transformed.split("\n")
    for kind, start, end, first, last in difflib.SequenceMatcher(None, lines, after, autojunk=False).get_opcodes():
        if kind == "equal" or not "".join(lines[start:end]).strip():
            continue
        if not all("get_ipython()" in line for line in after[first:last] if line.strip()):
            return None  # Code behind prompts such as `>>>`, which a mask would hide.
        indent, goes_on = "", False
        for number in range(start, end):
            if line := lines[number].removesuffix("\r"):
                indent = indent if goes_on else line[: len(line) - len(line.lstrip())]
                lines[number] = f"{indent}{_MASK}{json.dumps(line)}{lines[number][len(line) :]}"
            goes_on = line.endswith("\\")
    code = "\n".join(lines)
    return code if is_python(code) else None


def mask_cell(source: str) -> str:
    """Return Python that holds the whole cell as text."""
    return "\n".join(_MASK + json.dumps(line) for line in source.split("\n"))


def unmask_magics(code: str) -> str:
    return _UNTIMED.sub(r"%\1 ", _MASKED.sub(lambda found: json.loads(found[1]), code))
