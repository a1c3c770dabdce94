"""Runs the rules over some paths, and turns what they hit into findings."""

from __future__ import annotations

import ast
import gc
import hashlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from orchestrator.check import comments
from orchestrator.check.files import Files
from orchestrator.check.model import Model
from orchestrator.check.rules import RULES, Hit
from orchestrator.check.settings import Level, Settings
from orchestrator.check.syntax import DEFINITIONS, Source

UNREADABLE_FILE, INVALID_COMMENT = "ORC900", "ORC901"
ALWAYS_ERRORS = {
    UNREADABLE_FILE: "A file that cannot be read or parsed",
    INVALID_COMMENT: "A suppression or approval without a reason, or for an unknown rule",
}


@dataclass(frozen=True, order=True)
class Finding:
    """Lines and columns count from 1, and columns count characters."""

    path: Path
    line: int
    column: int
    rule: str
    level: Level
    message: str
    fingerprint: str = ""
    """Empty for what a baseline may not accept."""


@dataclass(frozen=True)
class Analysis:
    paths: list[Path]
    findings: list[Finding]


@contextmanager
def _without_cycle_collection() -> Iterator[None]:
    """Syntax trees are millions of objects that all stay alive, so searching them for garbage is wasted."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_cycle_collection()
def analyse(paths: Iterable[Path], settings: Settings) -> Analysis:
    """Checks files and folders.

    >>> analyse([Path("shop")], Settings(root=Path.cwd())).findings
    """
    levels = {rule.id: rule.level_in(settings) for rule in RULES.values()}
    files = Files(paths, settings)
    model = Model(files)
    suppressed = cache(lambda source: comments.suppressed(source, RULES))
    is_excluded = cache(files.is_excluded)
    findings = [_unreadable(path, error) for path, error in files.unreadable.items()]
    for source in files.checked:
        for directive in comments.directives(source):
            if problem := directive.problem(RULES):
                findings.append(
                    Finding(source.path, directive.line, directive.column, INVALID_COMMENT, "error", problem)
                )
    for rule in RULES.values():
        if levels[rule.id] == "off":
            continue
        hits: dict[ast.AST, Hit] = {}
        for hit in rule.find(model):
            hits.setdefault(hit.node, hit)
        for hit in hits.values():
            source = hit.scope.source
            is_suppressed = any((line, rule.id) in suppressed(source) for line in _comment_lines(hit))
            if not is_suppressed and not is_excluded(source.path):
                where = (source.path, *_position(hit.node, source))
                findings.append(Finding(*where, rule.id, levels[rule.id], hit.message, _fingerprint(rule.id, hit)))
    return Analysis(files.paths, sorted(findings))


def _unreadable(path: Path, error: BaseException) -> Finding:
    line, column = getattr(error, "lineno", None) or 1, getattr(error, "offset", None) or 1
    if isinstance(error, OSError):
        cause = f"{error.strerror}. Make it readable, or exclude it"
    elif isinstance(error, RecursionError | MemoryError):
        cause = "it is nested too deeply for Python's parser. Split the longest expression, or exclude it"
    elif isinstance(error, UnicodeError) or any(word in str(error) for word in ("encoding", "null bytes")):
        cause = f"{error}. Save it as UTF-8"
    else:
        cause = f"{getattr(error, 'msg', error)}. Fix the syntax, or run the check on the project's own Python"
    return Finding(path, max(line, 1), max(column, 1), UNREADABLE_FILE, "error", f"Not checked: {cause}.")


def _position(node: ast.AST, source: Source) -> tuple[int, int]:
    line, offset = getattr(node, "lineno", 1), getattr(node, "col_offset", 0)
    text = source.lines[line - 1]
    return line, 1 + (offset if text.isascii() else len(text.encode()[:offset].decode(errors="ignore")))


def _comment_lines(hit: Hit) -> set[int]:
    """Where a comment on this code may be. A formatter that wraps a line moves its comment to the end."""
    lines = {getattr(hit.node, "lineno", 0)}
    if isinstance(hit.node, DEFINITIONS):
        return lines | {decorator.lineno for decorator in hit.node.decorator_list[:1]}
    for node in (hit.node, *hit.scope.ancestors(hit.node)):
        if not hasattr(node, "body") or isinstance(node, ast.expr):
            lines |= {getattr(node, "lineno", 0), getattr(node, "end_lineno", 0)}
    return lines


def _fingerprint(rule: str, hit: Hit) -> str:
    """Made of the rule, the enclosing names and the code itself, and of no path, line, layout or comment."""
    return hashlib.sha256(ascii([rule, hit.scope.qualname, *_words(hit.node)]).encode()).hexdigest()[:24]


def _words(code: ast.AST) -> Iterator[object]:
    # ast.dump and ast.unparse differ between versions of Python, and a team shares one baseline.
    nodes = [code] if isinstance(code, DEFINITIONS) else ast.walk(code)
    for node in nodes:
        if isinstance(node, ast.Constant):
            value = hex(node.value) if isinstance(node.value, int) else node.value
            if value != "":
                yield value
        else:
            yield from (getattr(node, field) for field in ("id", "attr", "arg", "name") if hasattr(node, field))
