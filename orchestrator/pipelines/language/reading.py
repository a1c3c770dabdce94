"""YAML text to plain JSON values that remember their lines.

Values are built from the parser's events, so that an alias is weighed before anything expands it.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.reader import ReaderError

from orchestrator.errors import nearest
from orchestrator.pipelines.errors import Fault, InvalidPipeline
from orchestrator.pipelines.language.syntax_faults import syntax_fault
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
# A comment has a space after its `#`. These are an order's number, a channel or a colour.
_CUT_SHORT = re.compile(r"[ \t]+(#(?:[^\s#]| [0-9]).{0,40})")
_COLON = re.compile(r"\s*:")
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
    # By id of a list or dict, and key: how a number or a boolean without quotes was written.
    spellings: dict[tuple[int, str | int], str] = field(default_factory=dict)

    def spelling(self, container: object, key: str | int) -> str | None:
        """How a member was written, if YAML has read it as a number or a boolean."""
        return self.spellings.get((id(container), key))

    def copy(self, value: Any) -> Any:
        """A copy with the same lines and spellings. One anchor's value may be text in one place and not in another."""
        if not isinstance(value, dict | list):
            return value
        copied = value.copy()
        self.places[id(copied)] = (copied, *self.places[id(value)][1:])
        for key in value if isinstance(value, dict) else range(len(value)):
            copied[key] = self.copy(value[key])
            if written := self.spelling(value, key):
                self.spellings[id(copied), key] = written
        return copied

    def line(self, container: object, key: object = None) -> int:
        """The line of a member of a list or mapping, or else of the container itself."""
        _, own, members = self.places.get(id(container), (None, 1, {}))
        return members.get(key, own)


def read_yaml(
    source: str | bytes, limits: Limits = DEFAULT_LIMITS, count_faults: Callable[[str], int] = lambda text: 0
) -> Document:
    """Read one YAML 1.2 document, or raise `InvalidPipeline`. `count_faults` helps to find a wrong indentation."""
    text = _decode(source, limits)
    try:
        return replace(_Builder(text, limits).build(), text=text)
    except MarkedYAMLError as error:
        raise InvalidPipeline([syntax_fault(error, text, count_faults)]) from None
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
        self.anchored_spellings: dict[str, str | None] = {}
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
        except (AssertionError, ValueError, OverflowError):
            # The parser lets these escape for a version such as %YAML 1.9 and an escape such as \UFFFFFFFF.
            raise _refusal(self.line, "This is not valid YAML. Check a \\U escape or a %YAML line here.") from None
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
            self.anchored_spellings[event.anchor] = self.spelling(event, value)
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
        return self.document.copy(value)

    def member(self, container: Any, key: str | int, event: Any, depth: int) -> Any:
        """The value that starts with this event, noting how it was written."""
        value = self.node(event, depth)
        if written := self.spelling(event, value):
            self.document.spellings[id(container), key] = written
        if isinstance(event, events.ScalarEvent) and event.style is None and isinstance(value, str):
            if key != "type":
                self.warn_if_cut(event.end_mark)
            if event.end_mark.line > event.start_mark.line:
                self.warn_if_entry_is_swallowed(event)
        return value

    def spelling(self, event: Any, value: Any) -> str | None:
        if isinstance(event, events.AliasEvent):
            return self.anchored_spellings[event.anchor]
        return str(event.value) if isinstance(value, int | float) and event.tag is None else None

    def warn(self, line: int, message: str) -> None:
        self.document.warnings.append(Fault(line, message))

    def warn_if_cut(self, mark: Any, index: int | None = None) -> None:
        if cut := _CUT_SHORT.match(self.text, index or mark.index):
            message = f"{shown(cut[1])} is read as a comment. If it is part of the value, put quotes around the value."
            self.warn(mark.line + 1, message)

    def warn_if_entry_is_swallowed(self, event: Any) -> None:
        lines = self.text[event.start_mark.index : event.end_mark.index].split("\n")
        for number, line in enumerate(lines[1:], event.start_mark.line + 2):
            if line.lstrip().startswith("- "):
                self.warn(number, "This line is read as more of the text above it. Check its indentation.")

    def warn_if_value_is_lost(self, key: Any) -> None:
        """For a key without a value."""
        if colon := _COLON.match(self.text, key.end_mark.index):
            self.warn_if_cut(key.end_mark, colon.end())
        else:
            message = f"{shown(key.value)} is read as a key. Inside {{ }}, put quotes around a value with a comma."
            self.warn(key.end_mark.line + 1, message)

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
            items.append(self.member(items, len(items), event, depth))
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
            value = self.member(members, str(key), self.next(), depth)
            if value is None and is_scalar:
                self.warn_if_value_is_lost(event)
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
                    if written := self.document.spelling(source, key):
                        self.document.spellings[id(members), key] = written
        return members, lines
