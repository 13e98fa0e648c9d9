"""Run the rules over one program, and collect what they report and rewrite."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import libcst as cst

from fabric_compat.config.releases import Release
from fabric_compat.migrate import rules  # noqa: F401  (they register themselves)
from fabric_compat.migrate._rule import RULES, Context, Finding, Target
from fabric_compat.migrate._whole import Withheld, check_migrated_together
from fabric_compat.migrate.analysis.facts import Facts
from fabric_compat.migrate.analysis.program import Program
from fabric_compat.migrate.analysis.source import Source
from fabric_compat.migrate.editing.editor import TODO, Editor, has_todo
from fabric_compat.migrate.project.config import Selection
from fabric_compat.migrate.project.document import Document
from fabric_compat.migrate.project.modules import Modules, linked_to
from fabric_compat.migrate.report import Line

_NOQA = re.compile(r"#\s*noqa\b(?::\s*((?:[A-Z]+\d*[\s,]*)+))?", re.IGNORECASE)
FAILURES = (ValueError, RecursionError, cst.CSTValidationError, cst.ParserSyntaxError)


@dataclass(frozen=True)
class Outcome:
    document: Document
    lines: tuple[Line, ...]
    # Returns the migrated file. That takes as long as all the rest, and `check` does not need it.
    rewritten: Callable[[], str]


def run_rules(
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
                errors[document.path] = describe_error(error)
    job = _Job(Facts(Program(sources, modules, release)), wanted, target, selection)
    for source in (source for source in sources if source.document.path in wanted):
        try:
            yield Outcome(source.document, job.classify_findings(source).lines, partial(job.rewritten, source))
        except FAILURES as error:
            errors[source.document.path] = describe_error(error)


@dataclass(frozen=True)
class _ClassifiedFindings:
    """A file's findings: what is reported, what a migration acts on, and what the selection leaves out."""

    lines: tuple[Line, ...]
    active: list[Finding]
    switched_off: list[Line]


class _Job:
    def __init__(self, facts: Facts, wanted: Collection[Path], target: Target, selection: Selection) -> None:
        self.facts, self.wanted, self.target, self.selection = facts, wanted, target, selection
        self._classified: dict[Source, _ClassifiedFindings] = {}

    def classify_findings(self, source: Source) -> _ClassifiedFindings:
        if source not in self._classified:
            self._classified[source] = _classify_findings(Context(source, self.facts, self.target), self.selection)
        return self._classified[source]

    def rewritten(self, source: Source) -> str:
        found = self.classify_findings(source)
        if self.target == "fabric" and found.active and self._leaving_lite and self._withheld:
            linked = linked_to(source.document.path, self._imports)
            if not linked.isdisjoint(self._leaving_lite):
                check_migrated_together(self._withheld, linked)
        return _rewrite(source, found.active)

    @cached_property
    def _leaving_lite(self) -> set[Path]:
        sources = (source for source in self.facts.program.sources if source.document.path in self.wanted)
        lines = (line for source in sources for line in self.classify_findings(source).lines)
        return {line.path for line in lines if line.code == "FC100" and line.is_fixable}

    @cached_property
    def _imports(self) -> dict[Path, set[Path]]:
        documents = [source.document for source in self.facts.program.sources]
        return {
            document.path: set(self.facts.program.modules.imported_by(document.path, document.code))
            for document in documents
        }

    @cached_property
    def _withheld(self) -> list[Withheld]:
        found = []
        for source in self.facts.program.sources:
            if source.document.path in self.wanted:
                found += [Withheld(line, True) for line in self.classify_findings(source).switched_off]
            elif not self.selection.excludes(source.document.path):
                found += [Withheld(line, False) for line in self.classify_findings(source).lines]
        return found


def describe_error(error: Exception) -> str:
    return "it is nested too deeply" if isinstance(error, RecursionError) else str(error)


def _apply_rules(context: Context) -> Iterator[Finding]:
    for kind, listed in RULES.items():
        for rule in listed:
            if context.target in rule.targets and (context.facts.has_lite or not rule.needs_lite):
                for node in context.source.all(kind):
                    found = rule.function(node, context)
                    yield from (
                        finding
                        for finding in found
                        if finding.place is context.source.module or not context.facts.is_in_helper(finding.place)
                    )


def _classify_findings(context: Context, selection: Selection) -> _ClassifiedFindings:
    source, document = context.source, context.source.document
    lines: list[Line] = []
    switched_off: list[Line] = []
    active: list[Finding] = []
    for finding in _apply_rules(context):
        start = source.positions[finding.place].start
        place = document.path, document.file_line(start.line), start.column + 1
        reported = [note for note in finding.notes if not _is_silenced(note.code, finding.place, source)]
        notes = [note for note in reported if selection.includes(note.code, document.path)]
        # A change that has several reasons is made only if none of them is switched off.
        is_whole, has_fix = len(notes) == len(finding.notes), finding.fix is not None
        active += [finding] * is_whole
        lines += [
            Line(*place, note.code, note.message + document.cell_of(start.line), is_whole and has_fix) for note in notes
        ]
        switched_off += [Line(*place, note.code, note.message, has_fix) for note in reported if note not in notes]
    lines += (todo for todo in _find_earlier_todos(source, active) if selection.includes(todo.code, document.path))
    return _ClassifiedFindings(tuple(sorted(set(lines))), active, switched_off)


def _is_silenced(code: str, place: cst.CSTNode, source: Source) -> bool:
    """Return whether a `# noqa` on the finding's line, or on the first or last line of its statement, covers it."""
    statement = source.statement_of(place)
    span = source.positions[statement if isinstance(statement, cst.SimpleStatementLine) else place]
    for number in {span.start.line, span.end.line, source.positions[place].start.line}:
        for found in _NOQA.finditer(source.lines[number - 1]):
            if found[1] is None or any(
                named.startswith("FC") and code.startswith(named) for named in re.findall(r"\w+", found[1].upper())
            ):
                return True
    return False


def _find_earlier_todos(source: Source, active: Sequence[Finding]) -> Iterator[Line]:
    """A TODO from an earlier migration stays a finding until it is removed."""
    code = source.document.code
    statements = [
        (note.code, source.statement_of(other.place)) for other in active if other.fix is None for note in other.notes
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
                char for char in " ".join(re.sub(r"\n[ \t]*#", " ", found[2]).split()) if char.isprintable()
            )
            yield Line(
                source.document.path,
                source.document.file_line(line),
                source.lines[line - 1].index("#") + 1,
                found[1],
                message + source.document.cell_of(line),
                False,
            )


def _rewrite(source: Source, findings: Sequence[Finding]) -> str:
    if not findings:
        return source.document.text
    if source.module.code != source.document.code:
        raise ValueError("its layout would not survive a rewrite. Run a formatter over it first")
    editor = Editor(source, [alias for finding in findings for alias in finding.retires])
    for finding in findings:
        if finding.fix is not None:
            finding.fix(editor)
        for note in finding.notes if finding.fix is None else ():
            editor.todo(finding.place, note)
    code = editor.result()
    cst.parse_module(code)  # Never write what does not parse.
    return source.document.text_with(code)
