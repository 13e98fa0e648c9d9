"""Run the rules over one program, and collect what they report and rewrite."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import libcst as cst

from fabric_compat.config.project import format_path
from fabric_compat.config.releases import DEFAULT
from fabric_compat.diagnostics.notes import Note
from fabric_compat.migrate import rules  # noqa: F401  (they register themselves)
from fabric_compat.migrate._rule import RULES, Context, Finding
from fabric_compat.migrate.analysis.facts import Facts
from fabric_compat.migrate.analysis.program import Program
from fabric_compat.migrate.analysis.source import Source
from fabric_compat.migrate.editing.editor import TODO, Editor, has_todo
from fabric_compat.migrate.helpers.needs import HelperNeeds
from fabric_compat.migrate.lines import restore_lines
from fabric_compat.migrate.programs import FileGroup, choose_release_of
from fabric_compat.migrate.project.config import Selection
from fabric_compat.migrate.project.reading import Project, find_reachable
from fabric_compat.migrate.report import ADVICE, Line
from fabric_compat.migrate.results import Outcome, ProgramResult, Request

_NOQA = re.compile(r"#\s*noqa\b(?::\s*((?:[A-Z]+\d*[\s,]*)+))?", re.IGNORECASE)
_FAILURES = (ValueError, RecursionError, cst.CSTValidationError, cst.ParserSyntaxError)
# Without these changes a program still runs, with other numbers, so they may be switched off.
_OPTIONAL = ("FC500", "FC513", "FC523", "FC524", "FC530", "FC54", "FC552", "FC557", "FC562", "FC6")
# With one of these changes, a file has left Lite or the old Trainer.
_LEAVING = ("FC100", "FC561", "FC565", "FC567")


def run_rules(group: FileGroup, project: Project, request: Request) -> ProgramResult:
    """Analyse one program, and rewrite it if the request says so."""
    selection, documents = (
        project.selection,
        [project.documents[path] for path in group.paths if path in project.documents],
    )
    choice = choose_release_of(group, project)
    if choice.release is DEFAULT and request.neighbour is not None:
        choice = choose_release_of(request.neighbour, project)
    result = ProgramResult(group, choice)
    result.errors |= {path: project.unreadable[path] for path in group.paths if path in project.unreadable}
    sources = []
    for document in documents:
        try:
            sources.append(Source(document))
        except _FAILURES as error:
            result.errors[document.path] = _describe_error(error)
    facts = Facts(Program(sources, project.modules, choice.release))
    found: dict[Source, _ClassifiedFindings] = {}
    for source in (source for source in sources if request.rewrites or project.is_asked(source.document.path)):
        try:
            found[source] = _classify_findings(Context(source, facts, request.target), selection)
        except _FAILURES as error:
            result.errors[source.document.path] = _describe_error(error)
    result.errors = {
        path: reason
        for path, reason in result.errors.items()
        if project.is_asked(path) or (request.rewrites and not selection.excludes(path))
    }
    if request.rewrites and request.target == "fabric":
        result.errors |= _find_half_migrations(found, project, group.uses_lite)
    for source, findings in found.items():
        if project.is_asked(path := source.document.path):
            try:
                is_inline = request.keeps_helpers_inline or source.document.cells is not None
                edit = _rewrite(source, findings.active, facts, is_inline) if request.rewrites else ()
                result.outcomes.append(Outcome(path, findings.lines, *edit))
            except _FAILURES as error:
                result.errors[path] = _describe_error(error)
    return result


@dataclass(frozen=True)
class _ClassifiedFindings:
    """A file's findings: what is reported, what a migration acts on, and what the selection leaves out."""

    lines: tuple[Line, ...]
    active: list[Finding]
    switched_off: list[Line]


def _find_half_migrations(
    found: dict[Source, _ClassifiedFindings], project: Project, uses_lite: bool
) -> dict[Path, str]:
    """Return an error if a file would leave Lite or the old Trainer while a linked one still uses it.

    Once the import is gone, leftover uses cannot be recognized.
    """
    by_path = {source.document.path: findings for source, findings in found.items()}
    asked = {path: findings for path, findings in by_path.items() if project.is_asked(path)}
    leaving = [path for path in asked if any(line.code in _LEAVING and line.is_fixable for line in asked[path].lines)]
    if not leaving:
        return {}
    # The files that get objects from those, and the files to which any of them can hand an object.
    users = find_reachable(leaving, project.importers.__getitem__)
    linked = find_reachable(users, project.imports.__getitem__)
    for path in sorted(by_path.keys() & linked if uses_lite else by_path):
        if path in asked:
            lines = [
                line for line in asked[path].switched_off if line.is_fixable and not line.code.startswith(_OPTIONAL)
            ]
            advice = "is switched off. Select it too, or put `# noqa` on that line"
        else:
            lines = [line for line in by_path[path].lines if not (line.is_advice or project.selection.excludes(path))]
            advice = "is outside the paths given. Pass the whole project, or exclude that file"
        for line in lines:
            place = f"{format_path(line.path)}:{line.line}"
            return {leaving[0]: f"a program has to be migrated as a whole, and {line.code} at {place} {advice}"}
    return {}


def _describe_error(error: Exception) -> str:
    return "it is nested too deeply" if isinstance(error, RecursionError) else str(error)


def _apply_rules(context: Context) -> Iterator[Finding]:
    source, facts = context.source, context.facts
    applies = {"any": True, "lite": facts.has_lite, "trainer": facts.has_old_trainer, "old": facts.is_old}
    for kind, listed in RULES.items():
        for rule in listed:
            if context.target in rule.targets and applies[rule.programs]:
                for node in source.list_named(kind, rule.names) if rule.names else source.all(kind):
                    for finding in rule.function(node, context):
                        if not source.is_in_helper(finding.place):
                            yield finding


def _classify_findings(context: Context, selection: Selection) -> _ClassifiedFindings:
    source = context.source
    lines: list[Line] = []
    switched_off: list[Line] = []
    active: list[Finding] = []
    for finding in _apply_rules(context):
        place = source.find_start(finding.place)
        reported = [note for note in finding.notes if not _is_silenced(note.code, finding.place, source)]
        notes = [note for note in reported if selection.includes(note.code, source.document.file.path)]
        # A change that has several reasons is made only if none of them is switched off.
        is_whole, has_fix = len(notes) == len(finding.notes), finding.fix is not None
        active += [finding] * (is_whole and any(note.code not in ADVICE for note in notes))
        lines += [_make_line(source, *place, note.code, note.message, is_whole and has_fix) for note in notes]
        switched_off += [
            _make_line(source, *place, note.code, note.message, has_fix) for note in reported if note not in notes
        ]
    others = (*_find_earlier_todos(source, active), *_find_unread_cells(source))
    lines += (line for line in others if selection.includes(line.code, line.path))
    return _ClassifiedFindings(tuple(sorted(set(lines))), active, switched_off)


def _make_line(source: Source, line: int, column: int, code: str, message: str, is_fixable: bool) -> Line:
    document = source.document
    place = document.file.path, document.find_file_line(line), column + 1
    return Line(*place, code, message + document.describe_cell(line), is_fixable, line)


def _is_silenced(code: str, place: cst.CSTNode, source: Source) -> bool:
    """Return whether a `# noqa` on the finding's line, or on the first or last line of its statement, covers it."""
    if not source.comments:
        return False
    statement = source.statement_of(place)
    whole = statement if isinstance(statement, cst.SimpleStatementLine) else place
    for number in {source.find_start(whole)[0], source.find_last_line(whole), source.find_start(place)[0]}:
        for found in _NOQA.finditer(source.comments.get(number, (0, ""))[1]):
            if found[1] is None or any(
                named.startswith("FC") and code.startswith(named) for named in re.findall(r"\w+", found[1].upper())
            ):
                return True
    return False


def _find_earlier_todos(source: Source, active: Sequence[Finding]) -> Iterator[Line]:
    """A TODO from an earlier migration stays a finding until it is removed."""
    if "TODO(FC" not in source.document.code:
        return
    statements = [
        (note.code, source.statement_of(other.place)) for other in active if other.fix is None for note in other.notes
    ]
    again = {(code, source.find_start(statement)[0]) for code, statement in statements if has_todo(statement, code)}
    own_lines = {
        line: text for line, (_, text) in source.comments.items() if source.lines[line - 1].strip() == text.strip()
    }
    for line, text in own_lines.items():
        if found := TODO.match(text):
            words, below = found[2].split(), line + 1
            while own_lines.get(below, "").startswith("#   "):
                words, below = words + own_lines[below][1:].split(), below + 1
            while below in own_lines or source.lines[min(below, len(source.lines)) - 1].lstrip().startswith("@"):
                below += 1
                if below > len(source.lines):
                    break
            if (found[1], below) not in again:
                message = "".join(filter(str.isprintable, " ".join(words)))
                yield _make_line(source, line, source.comments[line][0], found[1], message, False)


def _find_unread_cells(source: Source) -> Iterator[Line]:
    cells = source.document.cells
    for line, (cell, inside) in enumerate(cells.places if cells else (), 1):
        if cell.python is None and inside == cell.head.count("\n") + 1:
            note = Note("FC505", "This cell", "it is not Python that IPython can run, so it was not read.")
            yield _make_line(source, line, 0, note.code, note.message, False)


def _rewrite(
    source: Source, findings: Sequence[Finding], facts: Facts, is_inline: bool
) -> tuple[()] | tuple[str, HelperNeeds]:
    """Return the file's new code and the shared helpers that it imports, or nothing if it stays as it is."""
    if not findings:
        return ()
    retired = [alias for finding in findings for alias in finding.retires]
    editor = Editor(source, retired, facts, has_own_helpers=is_inline)
    for finding in findings:
        if finding.fix is not None:
            finding.fix(editor)
        for note in finding.notes if finding.fix is None else ():
            editor.todo(finding.place, note)
    code = editor.result()
    if source.generated_code != source.document.code:
        code = restore_lines(source.document.code, source.generated_code, code)
    cst.parse_module(code)  # Never write what does not parse.
    return () if code == source.document.code else (code, HelperNeeds() if is_inline else editor.helper_needs)
