"""What the checker knows about the value of an expression, and the patterns that recognise one."""

from __future__ import annotations

import ast
import re
from dataclasses import dataclass, replace
from pathlib import Path

from orchestrator.check.syntax import Scope

CONTEXT = "orchestrator.StepContext()"
ORCHESTRATOR = "orchestrator.Orchestrator()"
CLIENT_FACTORIES = ("client", "resource", "with_options", "bind_tools", "with_structured_output")

_SUBMODULE = re.compile(r"^orchestrator(?:\.[a-z_]+)+\.(?=[A-Z]|step$|on$)")
# Without these bounds, a long chain of assignments would cost the square of its length.
_MOST_NAMES, _LONGEST_NAME = 8, 200


@dataclass(frozen=True)
class Value:
    """Nothing is known about `Value()`.

    `names` are the dotted names that lead to it, with `()` for a call. After `flows = Orchestrator()` in
    `shop.py`, `flows.start` is both `shop.flows.start` and `orchestrator.Orchestrator().start`.
    """

    names: tuple[str, ...] = ()
    definition: Scope | None = None
    """The project's module, class or function that it is, or the class of which it is an instance."""
    is_instance: bool = False
    is_self: bool = False
    folder: Path | None = None
    """Where its submodules would be."""
    node: ast.expr | None = None
    """The literal or the call that made it, which was written in `scope`."""
    scope: Scope | None = None

    def named(self, *names: str) -> Value:
        public = (_SUBMODULE.sub("orchestrator.", name) for name in (*self.names, *names))
        kept = dict.fromkeys(name for name in public if len(name) <= _LONGEST_NAME)
        return replace(self, names=tuple(kept)[:_MOST_NAMES])

    def extended(self, suffix: str) -> list[str]:
        return [name + suffix for name in self.names]

    @property
    def text(self) -> str | None:
        is_text = isinstance(self.node, ast.Constant) and isinstance(self.node.value, str)
        return str(getattr(self.node, "value", None)) if is_text else None

    @property
    def function(self) -> Scope | None:
        return self.definition if self.definition and self.definition.is_function else None

    @property
    def cls(self) -> Scope | None:
        """The class that it is, or that it is an instance of."""
        return self.definition if self.definition and self.definition.is_class else None


class Pattern:
    """Dotted names, where `*` is any text and `{a,b}` a choice. Use it as `value in pattern`."""

    def __init__(self, *patterns: str) -> None:
        self._regex = re.compile("|".join(map(self._translate, patterns)) or "(?!)")

    def _translate(self, pattern: str) -> str:
        marks = {"*": ".*", "{": "(?:", ",": "|", "}": ")"}
        return "".join(marks.get(char) or re.escape(char) for char in pattern)

    def __contains__(self, value: Value) -> bool:
        return any(self._regex.fullmatch(name) for name in value.names)


class Api(Pattern):
    """Modules, classes or functions as the settings name them, each with all that is inside it.

    That takes in the methods of a client, but not those of a reply: `openai` covers
    `OpenAI().responses.create`, and not `OpenAI().responses.create().model_dump`.
    """

    def _translate(self, pattern: str) -> str:
        parts = pattern.replace("()", "").split(".")
        path = r"(?:\(\))?\.".join(re.escape(part).replace(r"\*", r"\w*") for part in parts)
        instance = r"(?:\(\))?" if parts[-1][0].isupper() else ""
        return rf"{path}{instance}(?:\.(?:[A-Z]\w*|{'|'.join(CLIENT_FACTORIES)})\(\)|\.\w+)*"
