"""Finds the passwords, tokens and keys that are written into a pipeline's text, and masks them.

A credential is known by the name that it is given or by where it stands in a URL or a command.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, ScalarNode, SequenceNode

from orchestrator.pipelines.values import as_text
from orchestrator.redaction import MASK

Span = tuple[int, int]

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[0-9]+")
_CREDENTIAL_NAME = re.compile(
    r"\b(\w*password|passwd|passphrase|pwd|\w*secrets?|\w*token|credentials?|auth|authorization|cookie|signature|sig"
    r"|apikey|(api|access|private|subscription|license|signing|encryption|app|master) key)\b|\bpass$"
)
# As in `tokenUrl` and `passwordFile`, which say where a credential is or what it is like.
_ABOUT_A_CREDENTIAL = ("url", "uri", "endpoint", "file", "path", "name", "type", "id", "length", "count", "limit")
# Under these, a bare `key` is a credential too. Elsewhere it is that of a switch's case.
_SENT_BY_NAME = ("headers", "query", "env")
_NO_CREDENTIAL = re.compile(
    r"\s*+(?:(?:bearer|basic|token)\s++)?(?:\$\{(?:secret\( *+['\"]++\w++['\"]++ *+\)|[^{}'\"])*+\}[\s:]*+)*+"
    r"|true|false|null|~|\$\w+",
    re.IGNORECASE,
)
_URL = re.compile(r"://[^\s\"'<>]++")
_PATTERNS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"://[^\s:/\"'\[]*+:(?!\d+[/?#])([^\s\"]{1,2000})(?=@)",
        r"https?://([^\s:/\"'@]++)@",
        r"\b(?:bearer|basic) ++(?=\S{0,200}[0-9=])([\w.~+/=-]{6,}+)",
        r"(?<!\S)(?:-u|--user)[ =]['\"]?[^\s:'\"]++:([^\s'\"]++)",
        r"\b(?:mysql|mysqldump|mariadb|sshpass)\b[^\n]{0,200}? -p ?['\"]?([^\s'\"]++)",
        r"[?&]key=((?:\$\{[^{}\n]*+\}|[^\s&\"'#])++)",
        r"(?s)-----BEGIN [A-Z ]{0,30}PRIVATE KEY-----(.*?)(?:-----END|\Z)",
    )
]
# `PASSWORD=x`, `?token=x`, `--password x`, `"secret": "x"` and `Authorization: Bearer x`. The value is only looked at,
# since a harmless name's value may hold the next pair.
_NAME_BEFORE_VALUE = re.compile(r"(?<![\w-])(?:(--[\w-]{1,80}+) ++(?!-)|([\w-]{1,80}+)\\?['\"]?(?:=|: *+))")
_VALUE = re.compile(
    r"\\?\"([^\"\\\n]*+)|'([^'\n]*+)|(?:(?:bearer|basic|token) ++)?((?:\$\{[^{}\n]*+\}|[^\s&;,'\"\\{}\[\]|>])++)",
    re.IGNORECASE,
)
_SHORTEST_TOKEN = 16
_SHORTEST_FOLLOWED = 6


def is_credential_name(name: str) -> bool:
    """Whether a value of this name is a credential, as those of `apiKey`, `DB_PASSWORD` and `Authorization` are."""
    words = [word.lower() for word in _WORD.findall(name[:200])]
    if not words or words[-1] in _ABOUT_A_CREDENTIAL:
        return False
    return _CREDENTIAL_NAME.search(" ".join(words)) is not None


def masked(text: str) -> str:
    """A pipeline's YAML, or any other text, without its credentials. Every line keeps its number.

    >>> masked("headers: {Authorization: Bearer 4f9a1c77}")
    'headers: {Authorization: [redacted]}'
    """
    return _without(text, find(text))


def _without(text: str, spans: list[Span]) -> str:
    parts, position = [], 0
    for start, end in spans:
        parts += [text[position:start], MASK, "\n" * text.count("\n", start, end)]
        position = end
    return "".join([*parts, text[position:]])


def find(text: str) -> list[Span]:
    """Where each credential starts and ends, in order and without overlaps."""
    scalars: list[tuple[Any, bool]] = []
    try:
        for root in YAML(typ="safe", pure=True).compose_all(text):
            scalars += _scalars(root, False, "", set())
    except (YAMLError, RecursionError, AssertionError, ValueError, OverflowError):
        pass  # not YAML, so only the patterns apply
    spans = list(_by_pattern(text))
    for node, is_named in scalars:
        if is_named and not _NO_CREDENTIAL.fullmatch(node.value):
            start = node.start_mark.index
            spans.append((start, start + len(text[start : node.end_mark.index].rstrip())))
    return _merged(spans)


def values_in(data: Any) -> set[str]:
    """The credentials in a pipeline's values, to be masked wherever a job repeats one."""
    found: set[str] = set()
    for node, is_named in _scalars(_as_node(data), False, "", set()):
        if len(node.value) < _SHORTEST_FOLLOWED:
            continue
        found.update(node.value[start:end] for start, end in _by_pattern(node.value))
        if is_named and not _NO_CREDENTIAL.fullmatch(node.value):
            found.add(node.value)
    return {value for value in found if len(value) >= _SHORTEST_FOLLOWED}


def _as_node(value: Any) -> Any:
    if isinstance(value, dict):
        return MappingNode("", [(_as_node(key), _as_node(member)) for key, member in value.items()])
    if isinstance(value, list):
        return SequenceNode("", [_as_node(item) for item in value])
    return ScalarNode("", as_text(value))


def in_label(label: str) -> str:
    """A task's label without credentials. It is a sentence, so it is not read as YAML."""
    return _without(label, _merged(list(_by_pattern(label))))


def _scalars(node: Any, is_named: bool, parent: str, seen: set[tuple[int, bool]]) -> Iterator[tuple[Any, bool]]:
    """Each scalar under a node, and whether it has a credential's name. An alias leads to its anchor's node."""
    if (id(node), is_named) in seen:
        return
    seen.add((id(node), is_named))
    if isinstance(node, ScalarNode):
        yield node, is_named
    elif isinstance(node, SequenceNode):
        for item in node.value:
            yield from _scalars(item, is_named, parent, seen)
    elif isinstance(node, MappingNode):
        members = [(key.value, value) for key, value in node.value if isinstance(key, ScalarNode)]
        texts = {key: value.value for key, value in members if isinstance(value, ScalarNode)}
        for key, value in members:
            yield from _scalars(value, is_named or _names_a_credential(key, texts, parent), key, seen)


def _names_a_credential(key: str, siblings: dict[str, Any], parent: str) -> bool:
    if key in ("default", "value"):
        is_secret = str(siblings.get("secret")).lower() == "true"
        return is_secret or any(is_credential_name(str(siblings.get(other, ""))) for other in ("name", "output"))
    if parent in _SENT_BY_NAME and re.search(r"(?<![a-z])(?<!idempotency.)key$", key, re.IGNORECASE):
        return True
    return is_credential_name(key)


def _by_pattern(text: str) -> Iterator[Span]:
    for pattern in _PATTERNS:
        for found in pattern.finditer(text):
            if not _NO_CREDENTIAL.fullmatch(found[1]):
                yield found.span(1)
    done = 0
    for name in _NAME_BEFORE_VALUE.finditer(text):
        if name.end() < done or not is_credential_name(name[1] or name[2]):
            continue
        value = _VALUE.match(text, name.end())
        if value and value.lastindex:
            done = value.end()
            if not _NO_CREDENTIAL.fullmatch(value[value.lastindex]):
                yield value.span(value.lastindex)
    for url in _URL.finditer(text):
        host_end = url[0].find("/", len("://"))
        if host_end < 0:
            continue
        for segment in re.compile(r"(?<=/)[\w:=+%.~-]++").finditer(text, url.start() + host_end, url.end()):
            if _is_token(segment[0]):
                yield segment.span()


def _is_token(segment: str) -> bool:
    """Whether a segment of a URL's path is long and is not made of words, as a webhook's secret is."""
    if len(segment) < _SHORTEST_TOKEN:
        return False
    words = _WORD.findall(segment)
    unbroken = max(re.split(r"[^A-Za-z0-9]", segment), key=len)
    if len(unbroken) >= _SHORTEST_TOKEN and (unbroken.isupper() or not unbroken.isalpha()):
        return True
    return len(segment) < 4 * len(words)


def _merged(spans: list[Span]) -> list[Span]:
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
        else:
            merged.append((start, end))
    return merged
