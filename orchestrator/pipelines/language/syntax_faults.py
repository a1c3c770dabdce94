"""Turns the YAML parser's complaint into the line that is wrong and what to do about it.

The parser stops where it can go no further, which is often after the mistake.
"""

from __future__ import annotations

import re
from collections.abc import Callable

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from orchestrator.pipelines.errors import Fault

_PASTED_SPACE = re.compile(r"^ *(?:- +)?(?:[\w-]+:|-)?([\u00a0\u3000])")
_KEY_AND_VALUE = re.compile(r" *+(?:- ++)*+(?:[\w<][\w./<-]*+: ++)?(?:&\S++ ++)?(.*)")
_CLOSED_QUOTE = re.compile(r"""'(?:[^']|'')*+'|"(?:[^"\\]|\\.)*+\"""")
_STARTS_BLOCK_OF_TEXT = re.compile(r"[|>][-+0-9]*+\s*+(#.*)?")
_LINES_AROUND, _LINES_TO_TRY, _MOST_CHARACTERS = 15, 3, 4000


def syntax_fault(error: MarkedYAMLError, text: str, count_faults: Callable[[str], int]) -> Fault:
    """`count_faults` says how wrong a text that is valid YAML still is, which decides between two repairs."""
    lines = text.split("\n")
    mark = error.problem_mark or error.context_mark
    index = min(mark.line, len(lines) - 1)
    if "\t" in lines[index][: mark.column + 1] and (lines[index].startswith("\t") or "\\t" in str(error.problem)):
        return Fault(index + 1, "YAML does not allow a tab here. Use spaces.")
    # A key that is followed by such a space runs on into the next line, where the parser then stops.
    for near in (index, max(index - 1, 0)):
        if space := _PASTED_SPACE.search(lines[near]):
            return Fault(near + 1, f"U+{ord(space[1]):04X} looks like a space, but not to YAML. Retype it.")
    if lines[index].startswith("```"):
        return Fault(index + 1, "This line of backticks is Markdown, not YAML. Remove it.")
    if "escape" in str(error.problem):
        return Fault(index + 1, "A backslash has a special meaning in double quotes. Use single quotes, or write \\\\.")
    if fault := _unclosed_quote(lines, index) or _in_brackets(error, lines, index):
        return fault
    suspects = _written_lines(lines, index)[-_LINES_TO_TRY:]
    for suspect in reversed(suspects):
        if message := _wrong_punctuation(lines[suspect]):
            return Fault(suspect + 1, message)
    unclear = Fault(index + 1, "This is not valid YAML. Check the indentation and the quotes here and just above.")
    return _wrong_indentation(lines, suspects, count_faults) or unclear


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip(" "))


def _value(line: str) -> str:
    found = _KEY_AND_VALUE.match(line)
    return found[1].rstrip() if found else ""


def _written_lines(lines: list[str], last: int) -> list[int]:
    """The indexes up to `last`, without blank lines, comments and the insides of blocks of text."""
    written, block = [], None
    for index, line in enumerate(lines[: last + 1]):
        in_block = block is not None and _indent(line) > block and index != last
        if not line.strip() or line.lstrip().startswith("#") or in_block:
            continue
        written.append(index)
        block = None
        if _STARTS_BLOCK_OF_TEXT.fullmatch(_value(line)):
            block = len(line) - len(line.lstrip(" -"))
    return written


def _unclosed_quote(lines: list[str], last: int) -> Fault | None:
    for index in reversed(_written_lines(lines, last)):
        value = _value(lines[index])
        if not value.startswith(("'", '"')) or _CLOSED_QUOTE.match(value):
            continue
        rest = "\n".join([value, *lines[index + 1 :]])
        closed = _CLOSED_QUOTE.match(rest)
        if closed and re.match(r" *(#.*)?(\n|$)", rest[closed.end() :]):  # a quotation of several lines
            return None
        return Fault(index + 1, f"The quote {value[0]} that opens here is not closed. Add one at the value's end.")
    return None


def _in_brackets(error: MarkedYAMLError, lines: list[str], index: int) -> Fault | None:
    if "flow" not in str(error.context) or not error.context_mark:
        return None
    if re.search(r"""[\[{,:] *[^\s'"\[{,:][^'"\[{,:]{0,200}\$\{|[\[{,:] *\$\{|^ *\$\{""", lines[index][:2000]):
        return Fault(index + 1, "Inside [ ] or { }, put quotes around a value that holds an expression.")
    opened = min(error.context_mark.line, len(lines) - 1)
    return Fault(opened + 1, "The [ ] or { } here lacks its closing bracket, or a comma. If it is text, quote it.")


def _wrong_punctuation(line: str) -> str | None:
    value = _value(line)
    has_key = re.match(r" *+(?:- ++)*+[\w<][\w./<-]*+: ", line) is not None
    if quoted := _CLOSED_QUOTE.match(value):
        if re.match(r" *+[^#:,\]}]", value[quoted.end() :]):
            return "There is more after the closing quote. Put one pair of quotes around the whole value."
        return None
    value = value.partition(" #")[0]
    if value.startswith(("[", "{", "'", '"')):
        return None
    if value.startswith(("@", "`", "%", ",", "- ")) and has_key:
        return f"A value cannot start with {value[0]}. Put quotes around it."
    if has_key:
        return "The value holds a colon. Put quotes around it." if re.search(r":( |$)", value) else None
    if re.match(r" *-[\w]+:", line):
        return "Put a space after the dash."
    if re.match(r"\w+:[^\s/]", value):
        return "Put a space after the colon."
    if re.match(r" *+\w[^:]*$", line) or re.match(r" *- type [^:]*$", line):
        return "This line has no colon after its key. Write it as key: value."
    return None


def _wrong_indentation(lines: list[str], suspects: list[int], count_faults: Callable[[str], int]) -> Fault | None:
    """Try each suspect line at the indentations of its neighbours, and report the repair that works best."""
    if not suspects:
        return None
    near = _excerpt(lines, suspects[-1])
    if sum(len(lines[index]) for index in near) > _MOST_CHARACTERS:
        return None
    indents = {_indent(lines[index]) for index in near} | {0}
    indents |= {len(lines[index]) - len(lines[index].lstrip(" -")) for index in near}
    indents |= {_indent(lines[index]) + 2 for index in suspects}
    repairs = []
    for suspect in suspects:
        has = _indent(lines[suspect])
        for indent in sorted(indents - {has}, key=lambda other: abs(other - has))[:6]:
            moved = " " * indent + lines[suspect].lstrip(" ")
            repaired = "\n".join(moved if index == suspect else lines[index] for index in near)
            stop = _line_of_error(repaired)
            if stop is None:
                faults = count_faults(repaired)
            elif near[min(stop, len(near) - 1)] > suspects[-1] + 1:  # another mistake, further down
                faults = 1000
            else:
                continue
            repairs.append((faults, indent % 2, -suspect, abs(indent - has), indent))
    if not repairs:
        return None
    _, _, negated, _, indent = min(repairs)
    has = _indent(lines[-negated])
    return Fault(1 - negated, f"The indentation is wrong. Indent this line by {indent} spaces, not {has}.")


def _excerpt(lines: list[str], index: int) -> list[int]:
    """The indexes of the lines around one, and of the lines that those are nested in."""
    first = max(index - _LINES_AROUND, 0)
    near = list(range(first, min(index + _LINES_AROUND, len(lines))))
    written = _written_lines(lines, index)
    near = [each for each in near if each > index or each in written]
    depth = _depth(lines[near[0]])
    for earlier in reversed(written):
        if earlier < first and _depth(lines[earlier]) < depth:
            near.insert(0, earlier)
            depth = _depth(lines[earlier])
    return near


def _depth(line: str) -> float:
    """A list's entry is inside the key above it, even at the same indentation."""
    return _indent(line) + (0.5 if line.lstrip().startswith("- ") else 0)


def _line_of_error(text: str) -> int | None:
    try:
        for _ in YAML(typ="safe", pure=True).parse(text):
            pass
    except MarkedYAMLError as error:
        return int((error.problem_mark or error.context_mark).line)
    except (YAMLError, AssertionError, ValueError, OverflowError):
        return 0
    return None
