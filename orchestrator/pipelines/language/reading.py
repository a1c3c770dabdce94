"""YAML text to plain JSON values that remember their lines.

Values are built from the parser's events, so that an alias is weighed before its anchor's events are read again.
"""

from __future__ import annotations

import math
import re
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, NamedTuple

from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.reader import ReaderError

from orchestrator.errors import nearest
from orchestrator.pipelines.errors import Fault, InvalidPipeline
from orchestrator.pipelines.language.syntax_faults import syntax_fault
from orchestrator.pipelines.limits import DEFAULT_LIMITS, Limits
from orchestrator.pipelines.values import as_list, shown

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
_NUMBERED = re.compile(r"[ \t]+#[0-9]")
_COLON = re.compile(r"\s*:")
_TAGS = {"str": str, "int": int, "float": float, "bool": bool, "null": type(None), "seq": list, "map": dict}


class Mark(NamedTuple):
    """Where a value was written and, if YAML has read it as a number or a boolean, how."""

    line: int
    spelling: str | None = None


@dataclass
class Document:
    """The values of one YAML text, and the faults that did not stop it being read."""

    data: Any = None
    text: str = ""
    faults: list[Fault] = field(default_factory=list)
    warnings: list[Fault] = field(default_factory=list)
    # By id of a list or dict: itself (which keeps the id in use), its line and its members' marks.
    marks: dict[int, tuple[object, int, dict[Any, Mark]]] = field(default_factory=dict)

    def mark(self, container: object, key: object = None) -> Mark:
        """The mark of a member of a list or mapping, or else of the container itself."""
        _, line, members = self.marks.get(id(container), (None, 1, {}))
        return members.get(key, Mark(line))

    def fault(self, container: object, key: object, message: str) -> None:
        self.faults.append(Fault(self.mark(container, key).line, message))

    def warn(self, container: object, key: object, message: str) -> None:
        self.warnings.append(Fault(self.mark(container, key).line, message))


def read_yaml(
    source: str | bytes, limits: Limits = DEFAULT_LIMITS, count_faults: Callable[[str], int] = lambda text: 0
) -> Document:
    """Read one YAML 1.2 document, or raise `InvalidPipeline`. `count_faults` helps to find a wrong indentation."""
    text = _decode(source, limits)
    try:
        return _Builder(text, limits).build()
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


def _mark(event: Any, value: object = None) -> Mark:
    is_spelt = isinstance(value, int | float) and event.tag is None
    return Mark(event.start_mark.line + 1, event.value if is_spelt else None)


class _Builder:
    """Each use of an anchor gets a value of its own, since it may be text for one key and a number for another."""

    def __init__(self, text: str, limits: Limits) -> None:
        self.text = text
        self.limits = limits
        self.document = Document(text=text)
        self.parser: Iterator[Any] = YAML(typ="safe", pure=True).parse(text)
        self.parsed: Any = None  # the parser's latest event
        self.line = 1
        self.read: list[Any] = []  # every event so far, with the aliases expanded
        self.repeating: deque[Any] = deque()
        self.anchors: dict[str, tuple[slice, int]] = {}  # its events in `read`, and its expanded size
        self.size = len(text.encode())

    def build(self) -> Document:
        for event in self.until(events.StreamEndEvent):
            if isinstance(event, events.NodeEvent):
                line, value = self.line, self.node(event, 0)
                if self.document.data is None:
                    self.document.data = value
                elif value is not None:
                    raise _refusal(line, "A second YAML document starts here. Keep one pipeline in a file.")
        return self.document

    def until(self, end: type) -> Iterator[Any]:
        return takewhile(lambda event: not isinstance(event, end), iter(self.next, None))

    def next(self) -> Any:
        """The next event. An alias gives those of its anchor."""
        self.read.append(self.repeating.popleft() if self.repeating else self.parse())
        return self.read[-1]

    def parse(self) -> Any:
        try:
            event = self.parsed = next(self.parser)
        except (AssertionError, ValueError, OverflowError):
            # The parser lets these escape for a version such as %YAML 1.9 and an escape such as \UFFFFFFFF.
            raise _refusal(self.line, "This is not valid YAML. Check a \\U escape or a %YAML line here.") from None
        self.line = event.start_mark.line + 1
        if not isinstance(event, events.AliasEvent):
            return event
        if event.anchor not in self.anchors:
            message = f"The alias {shown(event.anchor)} needs an anchor that ends before it."
            raise _refusal(self.line, message + nearest(event.anchor, self.anchors))
        span, size = self.anchors[event.anchor]
        self.size += size
        if self.size > self.limits.max_pipeline_bytes:
            raise _refusal(self.line, f"Aliases expand the pipeline past {_size_limit(self.limits)}")
        self.repeating += self.read[span]
        return self.repeating.popleft()

    def fault(self, line: int, message: str) -> None:
        self.document.faults.append(Fault(line, message))

    def warn(self, line: int, message: str) -> None:
        self.document.warnings.append(Fault(line, message))

    def node(self, event: Any, depth: int) -> Any:
        line, first, size_before = _mark(event).line, len(self.read) - 1, self.size
        sets_anchor = event.anchor and event is self.parsed
        if isinstance(event, events.ScalarEvent):
            value = self.scalar(event)
        elif depth >= self.limits.max_depth:
            limit = f"the limit of {self.limits.max_depth} levels (max_depth)"
            raise _refusal(self.line, f"The nesting is deeper than {limit}. Move a part into a subflow.")
        else:
            read = self.sequence if isinstance(event, events.SequenceStartEvent) else self.mapping
            value, marks = read(depth + 1)
            self.document.marks[id(value)] = (value, line, marks)
        if event.tag not in (None, "!"):
            value = self.tagged(value, event.tag, line)
        if sets_anchor:
            written = len(self.text[event.start_mark.index : self.parsed.end_mark.index].encode())
            self.anchors[event.anchor] = (slice(first, len(self.read)), written + self.size - size_before)
        return value

    def member(self, key: object, event: Any, depth: int) -> Any:
        """The value that starts with this event, with warnings for plain text that YAML ends too soon or too late."""
        value = self.node(event, depth)
        if isinstance(event, events.ScalarEvent) and event.style is None and value is not None:
            # A word after a number, as in `retry: 3 #twice`, is a comment, but `12 #3` is an address.
            is_numbered = _NUMBERED.match(self.text, event.end_mark.index)
            if key != "type" and (isinstance(value, str) or is_numbered):
                self.warn_if_cut(event.end_mark.line + 1, event.end_mark.index)
            lines = self.text[event.start_mark.index : event.end_mark.index].split("\n")
            for number, line in enumerate(lines[1:], event.start_mark.line + 2):
                if line.lstrip().startswith("- "):
                    self.warn(number, "This line is read as more of the text above it. Check its indentation.")
        return value

    def warn_if_cut(self, line: int, index: int) -> None:
        if cut := _CUT_SHORT.match(self.text, index):
            message = f"{shown(cut[1])} is read as a comment. If it is part of the value, put quotes around the value."
            self.warn(line, message)

    def warn_if_value_is_lost(self, key: Any) -> None:
        """For a key without a value."""
        if colon := _COLON.match(self.text, key.end_mark.index):
            self.warn_if_cut(key.end_mark.line + 1, colon.end())
        else:
            message = f"{shown(key.value)} is read as a key. Inside {{ }}, put quotes around a value with a comma."
            self.warn(key.end_mark.line + 1, message)

    def scalar(self, event: Any) -> Any:
        if event.style is None and event.tag not in ("!", "tag:yaml.org,2002:str"):
            return _plain_scalar(event.value)
        try:
            # JSON writes an emoji as two escapes, which the parser leaves apart.
            return event.value.encode("utf-16", "surrogatepass").decode("utf-16")
        except UnicodeDecodeError:
            raise _refusal(self.line, "A \\u escape here is half a character. Remove it.") from None

    def tagged(self, value: Any, tag: str, line: int) -> Any:
        kind = _TAGS.get(tag.removeprefix("tag:yaml.org,2002:"))
        if kind is float and type(value) is int:
            return float(value)
        if type(value) is not kind:
            self.fault(line, f"The tag {shown(tag)} cannot be used here. Remove it, or quote the value.")
        return value

    def sequence(self, depth: int) -> tuple[Any, dict[Any, Mark]]:
        items, marks = [], {}
        for index, event in enumerate(self.until(events.SequenceEndEvent)):
            items.append(self.member(index, event, depth))
            marks[index] = _mark(event, items[index])
        return items, marks

    def mapping(self, depth: int) -> tuple[Any, dict[Any, Mark]]:
        members: dict[str, Any] = {}
        marks: dict[str, Mark] = {}
        merged: list[Any] = []
        for key_event in self.until(events.MappingEndEvent):
            line, key = _mark(key_event).line, self.node(key_event, depth)
            event = self.next()
            value = self.member(key, event, depth)
            if not isinstance(key_event, events.ScalarEvent):
                self.fault(line, "A key must be text. Quote a value that starts with a brace or a bracket.")
                continue
            if not isinstance(key, str):
                key = key_event.value
            if value is None:
                self.warn_if_value_is_lost(key_event)
            if key in marks:
                self.fault(line, f"Duplicate key {shown(key)}: it is already on line {marks[key].line}.")
            elif key == "<<" and key_event.style is None:
                merged, marks[key] = as_list(value), Mark(line)
            else:
                members[key], marks[key] = value, Mark(line, _mark(event, value).spelling)
        for source in merged:
            if not isinstance(source, dict):
                self.fault(marks["<<"].line, "'<<' merges a mapping or a list of mappings, as in '<<: *defaults'.")
                continue
            for key, value in source.items():
                if key not in members:
                    members[key], marks[key] = value, self.document.mark(source, key)
        return members, marks
