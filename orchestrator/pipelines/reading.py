"""YAML text to plain JSON values that remember their lines.

Values are built from the parser's events, so that an alias is weighed before anything expands it.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.reader import ReaderError

from orchestrator.errors import nearest
from orchestrator.pipelines.errors import Fault, InvalidPipeline
from orchestrator.pipelines.limits import DEFAULT_LIMITS, Limits
from orchestrator.pipelines.values import shown

_WORDS = {
    **dict.fromkeys(("", "~", "null", "Null", "NULL")),
    **dict.fromkeys(("true", "True", "TRUE"), True),
    **dict.fromkeys(("false", "False", "FALSE"), False),
}
# Digits with a leading zero are a postcode or an account, whose zeros must survive.
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9]{0,299})|0o[0-7]{1,200}|0x[0-9a-fA-F]{1,200}")
_FLOAT = re.compile(r"[-+]?((0|[1-9][0-9]{0,299})(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_PASTED_SPACE = re.compile(r"^ *(?:- +)?(?:[\w-]+:|-)?([\u00a0\u3000])")
_TAGS = {"str": str, "int": int, "float": float, "bool": bool, "null": type(None), "seq": list, "map": dict}


@dataclass
class Document:
    """The values of one YAML text, and the faults that did not stop it being read."""

    data: Any = None
    text: str = ""
    faults: list[Fault] = field(default_factory=list)
    warnings: list[Fault] = field(default_factory=list)
    # By id of a list or dict: itself (which keeps the id in use), its line and its members' lines.
    places: dict[int, tuple[object, int, dict[Any, int]]] = field(default_factory=dict)

    def line(self, container: object, key: object = None) -> int:
        """The line of a member of a list or mapping, or else of the container itself."""
        _, own, members = self.places.get(id(container), (None, 1, {}))
        return members.get(key, own)


def read_yaml(source: str | bytes, limits: Limits = DEFAULT_LIMITS) -> Document:
    """Read one YAML 1.2 document, or raise `InvalidPipeline`."""
    text = _decode(source, limits)
    try:
        return replace(_Builder(text, limits).build(), text=text)
    except MarkedYAMLError as error:
        raise InvalidPipeline([_syntax_fault(error, text)]) from None
    except ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise _refusal(line, f"Remove the control character U+{error.character:04X}.") from None


def _refusal(line: int, message: str) -> InvalidPipeline:
    return InvalidPipeline([Fault(line, message)])


def _decode(source: str | bytes, limits: Limits) -> str:
    data = source[: limits.max_pipeline_bytes + 1]
    if isinstance(data, str):
        data = data.encode(errors="surrogatepass")
    if len(data) > limits.max_pipeline_bytes:
        raise _refusal(1, f"The pipeline is larger than {_size_limit(limits)}")
    try:
        return re.sub(r"\r\n?", "\n", data.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise _refusal(line, "The text is not UTF-8. Save the file as UTF-8.") from None


def _size_limit(limits: Limits) -> str:
    return f"the limit of {limits.max_pipeline_bytes:,} bytes (max_pipeline_bytes). Split it into subflows."


def _syntax_fault(error: MarkedYAMLError, text: str) -> Fault:
    mark = error.problem_mark or error.context_mark
    lines = text.split("\n")
    index = min(mark.line, len(lines) - 1)
    written = lines[index]
    if "\t" in written[: mark.column + 1] and (written.startswith("\t") or "\\t" in str(error.problem)):
        return Fault(index + 1, "YAML does not allow a tab here. Use spaces.")
    # A key that is followed by such a space runs on into the next line, where the parser then stops.
    for near in (index, max(index - 1, 0)):
        if space := _PASTED_SPACE.search(lines[near]):
            return Fault(near + 1, f"U+{ord(space[1]):04X} looks like a space, but not to YAML. Retype it.")
    message = f"This is not valid YAML: {error.problem}"
    if error.context and error.context_mark:
        message += f" ({error.context} that starts on line {error.context_mark.line + 1})"
    if "${" in written:
        return Fault(index + 1, f"{message}. Put quotes around a value that holds an expression.")
    return Fault(index + 1, f"{message}. Check the indentation and the quotes.")


def _plain_scalar(text: str) -> Any:
    if text in _WORDS:
        return _WORDS[text]
    if _INTEGER.fullmatch(text):
        return int(text, 0)
    if _FLOAT.fullmatch(text) and math.isfinite(float(text)):
        return float(text)
    return text


class _Builder:
    def __init__(self, text: str, limits: Limits) -> None:
        self.text = text
        self.limits = limits
        self.document = Document()
        self.events: Iterator[Any] = YAML(typ="safe", pure=True).parse(text)
        self.anchors: dict[str, tuple[Any, int, int]] = {}
        self.size = len(text.encode())
        self.deepest = 0
        self.line = 1
        self.position = 0

    def build(self) -> Document:
        while not isinstance(event := self.next(), events.StreamEndEvent):
            if isinstance(event, events.NodeEvent):
                line, value = self.line, self.node(event, 0)
                if self.document.data is None:
                    self.document.data = value
                elif value is not None:
                    raise _refusal(line, "A second YAML document starts here. Keep one pipeline in a file.")
        return self.document

    def next(self) -> Any:
        try:
            event = next(self.events)
        except (AssertionError, ValueError, OverflowError) as error:
            # The parser lets these escape for a version such as %YAML 1.9 and an escape such as \UFFFFFFFF.
            raise _refusal(self.line, f"This is not valid YAML: {error}.") from None
        self.line, self.position = event.start_mark.line + 1, event.end_mark.index
        return event

    def fault(self, line: int, message: str) -> None:
        self.document.faults.append(Fault(line, message))

    def reach(self, depth: int) -> None:
        if depth > self.limits.max_depth:
            limit = f"the limit of {self.limits.max_depth} levels (max_depth)"
            raise _refusal(self.line, f"The nesting is deeper than {limit}. Move a part into a subflow.")
        self.deepest = max(self.deepest, depth)

    def node(self, event: Any, depth: int) -> Any:
        if isinstance(event, events.AliasEvent):
            return self.alias(event.anchor, depth)
        line, size_before, deepest_before = self.line, self.size, self.deepest
        self.deepest = depth
        if isinstance(event, events.ScalarEvent):
            value = self.scalar(event)
        else:
            self.reach(depth + 1)
            is_list = isinstance(event, events.SequenceStartEvent)
            value, lines = self.sequence(depth + 1) if is_list else self.mapping(depth + 1)
            self.document.places[id(value)] = (value, line, lines)
        if event.tag not in (None, "!"):
            value = self.tagged(value, event.tag, line)
        if event.anchor:
            written = len(self.text[event.start_mark.index : self.position].encode())
            self.anchors[event.anchor] = (value, written + self.size - size_before, self.deepest - depth)
        self.deepest = max(self.deepest, deepest_before)
        return value

    def alias(self, name: str, depth: int) -> Any:
        if name not in self.anchors:
            message = f"The alias {shown(name)} needs an anchor that ends before it."
            raise _refusal(self.line, message + nearest(name, self.anchors))
        value, size, height = self.anchors[name]
        self.size += size
        if self.size > self.limits.max_pipeline_bytes:
            raise _refusal(self.line, f"Aliases expand the pipeline past {_size_limit(self.limits)}")
        self.reach(depth + height)
        return value

    def scalar(self, event: Any) -> Any:
        if event.style is None and event.tag not in ("!", "tag:yaml.org,2002:str"):
            return _plain_scalar(event.value)
        return self.string(event)

    def string(self, event: Any) -> str:
        try:
            # JSON writes an emoji as two escapes, which the parser leaves apart.
            return str(event.value.encode("utf-16", "surrogatepass").decode("utf-16"))
        except UnicodeDecodeError:
            raise _refusal(self.line, "A \\u escape here is half a character. Remove it.") from None

    def tagged(self, value: Any, tag: str, line: int) -> Any:
        kind = _TAGS.get(tag.removeprefix("tag:yaml.org,2002:"))
        if kind is float and type(value) is int:
            return float(value)
        if type(value) is not kind:
            self.fault(line, f"The tag {shown(tag)} cannot be used here. Remove it, or quote the value.")
        return value

    def sequence(self, depth: int) -> tuple[Any, dict[Any, int]]:
        items: list[Any] = []
        lines = {}
        while not isinstance(event := self.next(), events.SequenceEndEvent):
            lines[len(items)] = self.line
            items.append(self.node(event, depth))
        return items, lines

    def mapping(self, depth: int) -> tuple[Any, dict[Any, int]]:
        members: dict[str, Any] = {}
        lines: dict[str, int] = {}
        merged: list[Any] = []
        while not isinstance(event := self.next(), events.MappingEndEvent):
            line, key = self.line, self.node(event, depth)
            is_scalar = isinstance(event, events.ScalarEvent)
            if is_scalar and not isinstance(key, str):
                key = event.value
            value = self.node(self.next(), depth)
            if not isinstance(key, str):
                self.fault(line, "A key must be text. Quote a value that starts with a brace or a bracket.")
            elif key in lines:
                self.fault(line, f"Duplicate key {shown(key)}: it is already on line {lines[key]}.")
            elif key == "<<" and is_scalar and event.style is None:
                merged, lines[key] = value if isinstance(value, list) else [value], line
            else:
                members[key], lines[key] = value, line
        for source in merged:
            if not isinstance(source, dict):
                self.fault(lines["<<"], "'<<' merges a mapping or a list of mappings, as in '<<: *defaults'.")
                continue
            for key, value in source.items():
                if key not in members:
                    members[key], lines[key] = value, self.document.line(source, key)
        return members, lines
