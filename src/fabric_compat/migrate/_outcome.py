"""Running the rules over one program."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import libcst as cst

from fabric_compat.migrate import rules  # noqa: F401  (they register themselves)
from fabric_compat.migrate._config import Selection
from fabric_compat.migrate._document import Document
from fabric_compat.migrate._editor import TODO, Editor, has_todo
from fabric_compat.migrate._facts import Facts
from fabric_compat.migrate._modules import Modules
from fabric_compat.migrate._program import Program
from fabric_compat.migrate._report import Line
from fabric_compat.migrate._rule import RULES, Context, Finding, Target
from fabric_compat.migrate._source import Source
from fabric_compat.releases import Release

_NOQA = re.compile(r"#\s*noqa\b(?::\s*((?:[A-Z]+\d*[\s,]*)+))?", re.IGNORECASE)
FAILURES = (ValueError, RecursionError, cst.CSTValidationError, cst.ParserSyntaxError)


@dataclass(frozen=True)
class Outcome:
    document: Document
    lines: tuple[Line, ...]
    # Gives the whole file as a migration leaves it. That takes as long as all the rest, and `check` does not need it.
    rewritten: Callable[[], str]


def outcomes_of(
    documents: Sequence[Document],
    wanted: Collection[Path],
    modules: Modules,
    release: Release,
    target: Target,
    selection: Selection,
    errors: dict[Path, str],
) -> Iterator[Outcome]:
    sources = []
    for document in documents:
        try:
            sources.append(Source(document))
        except (ValueError, RecursionError) as error:
            if document.path in wanted:
                errors[document.path] = reason_for(error)
    facts = Facts(Program(sources, modules, release))
    for source in (each for each in sources if each.document.path in wanted):
        try:
            yield _outcome(Context(source, facts, target), selection)
        except FAILURES as error:
            errors[source.document.path] = reason_for(error)


def reason_for(error: Exception) -> str:
    return "it is nested too deeply" if isinstance(error, RecursionError) else str(error)


def _findings(at: Context) -> Iterator[Finding]:
    for kind, listed in RULES.items():
        for each in listed:
            if at.target in each.targets and (at.facts.has_lite or not each.needs_lite):
                for node in at.source.all(kind):
                    found = each.function(node, at)
                    yield from (
                        one for one in found if one.place is at.source.module or not at.facts.is_in_helper(one.place)
                    )


def _outcome(at: Context, selection: Selection) -> Outcome:
    source, document = at.source, at.source.document
    lines: list[Line] = []
    active: list[Finding] = []
    for finding in _findings(at):
        start = source.positions[finding.place].start
        notes = [
            each
            for each in finding.notes
            if selection.includes(each.code, document.path) and not _is_silenced(each.code, finding.place, source)
        ]
        # A change that has several reasons is made only if none of them is switched off.
        is_whole = len(notes) == len(finding.notes)
        active += [finding] * is_whole
        is_fixed = is_whole and finding.fix is not None
        lines += [
            Line(document.path, document.file_line(start.line), start.column + 1, each.code, each.message, is_fixed)
            for each in notes
        ]
    lines += (each for each in _earlier_todos(source, active) if selection.includes(each.code, document.path))
    return Outcome(document, tuple(sorted(set(lines))), lambda: _rewritten(source, active))


def _is_silenced(code: str, place: cst.CSTNode, source: Source) -> bool:
    """By a `# noqa` on the finding's line, or on the first or last line of its statement."""
    statement = source.statement_of(place)
    span = source.positions[statement if isinstance(statement, cst.SimpleStatementLine) else place]
    for number in {span.start.line, span.end.line, source.positions[place].start.line}:
        for found in _NOQA.finditer(source.lines[number - 1]):
            if found[1] is None or any(
                each.startswith("FC") and code.startswith(each) for each in re.findall(r"\w+", found[1].upper())
            ):
                return True
    return False


def _earlier_todos(source: Source, active: Sequence[Finding]) -> Iterator[Line]:
    """A TODO from an earlier migration stays a finding until it is removed."""
    code = source.document.code
    statements = [
        (note.code, source.statement_of(each.place)) for each in active if each.fix is None for note in each.notes
    ]
    again = {
        (number, source.positions[statement].start.line)
        for number, statement in statements
        if has_todo(statement, number)
    }
    for found in TODO.finditer(code):
        line = len(re.findall(r"\r\n?|\n", code[: found.start()])) + 1
        is_comment = source.lines[line - 1].lstrip().startswith("#") and line not in source.lines_in_strings
        below = next(
            (
                number
                for number in range(line, len(source.lines) + 1)
                if not source.lines[number - 1].lstrip().startswith("#")
            ),
            0,
        )
        if is_comment and (found[1], below) not in again:
            message = "".join(
                each for each in " ".join(re.sub(r"\n[ \t]*#", " ", found[2]).split()) if each.isprintable()
            )
            yield Line(
                source.document.path,
                source.document.file_line(line),
                source.lines[line - 1].index("#") + 1,
                found[1],
                message,
                False,
            )


def _rewritten(source: Source, findings: Sequence[Finding]) -> str:
    if not findings:
        return source.document.text
    if source.module.code != source.document.code:
        raise ValueError("its layout would not survive a rewrite. Run a formatter over it first")
    editor = Editor(source, [alias for each in findings for alias in each.retires])
    for finding in findings:
        if finding.fix is not None:
            finding.fix(editor)
        for note in finding.notes if finding.fix is None else ():
            editor.todo(finding.place, note)
    code = editor.result()
    cst.parse_module(code)  # Never write what does not parse.
    return source.document.text_with(code)
