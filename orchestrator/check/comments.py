"""The comments that speak to the checker: `# orchestrator: ignore[ORC004] why` and `approved why`."""

from __future__ import annotations

import io
import re
import tokenize
from collections.abc import Collection
from dataclasses import dataclass

from orchestrator.check.syntax import Source

_DIRECTIVE = re.compile(r"#\s*orchestrator\s*:\s*(ignore|approved)\b\s*(?:\[([^\]#]*)\])?([^#]*)", re.IGNORECASE)


@dataclass(frozen=True)
class Directive:
    """A comment after code is about that line. On a line of its own, it is about the next line of code."""

    line: int
    column: int
    about: int
    is_approval: bool
    rules: tuple[str, ...]
    has_reason: bool

    def problem(self, known: Collection[str]) -> str | None:
        """What is wrong with it. A comment with a problem has no effect."""
        unknown = [rule for rule in self.rules if rule not in known]
        if not self.is_approval and not self.rules:
            return "This suppression names no rule. Write `# orchestrator: ignore[ORC004] the reason`."
        if unknown and not self.is_approval:
            return f"{unknown[0]!r} is not a rule that can be suppressed. See `orchestrator check --list-rules`."
        if not self.has_reason:
            noun = "approval" if self.is_approval else "suppression"
            return f"This {noun} gives no reason. Say why the code is right, at the end of the comment."
        return None


def directives(source: Source) -> list[Directive]:
    if not _DIRECTIVE.search(source.text):
        return []
    found, next_code = [], 0
    for token in reversed(list(tokenize.generate_tokens(io.StringIO(source.text).readline))):
        line, column = token.start
        if token.type != tokenize.COMMENT:
            next_code = line if token.string.strip() else next_code
            continue
        for match in _DIRECTIVE.finditer(token.string):
            about = line if token.line[:column].strip() else next_code
            rules = tuple((match[2] or "").upper().replace(",", " ").split())
            is_approval, has_reason = match[1].lower() == "approved", any(map(str.isalnum, match[3]))
            found.append(Directive(line, column + match.start() + 1, about, is_approval, rules, has_reason))
    return found


def suppressed(source: Source, known: Collection[str]) -> set[tuple[int, str]]:
    """Each line that a valid comment is about, with each rule that the comment turns off there."""
    found: set[tuple[int, str]] = set()
    for directive in directives(source):
        if not directive.problem(known):
            rules = ("ORC016",) if directive.is_approval else directive.rules
            found.update((directive.about, rule) for rule in rules)
    return found
