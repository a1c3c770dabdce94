"""Finding `${…}` in text, and parsing what is inside."""

from __future__ import annotations

import ast
import re
import unicodedata
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, cast

from pydantic import BaseModel

from orchestrator.errors import nearest
from orchestrator.pipelines.errors import ExpressionError, sentence
from orchestrator.pipelines.expressions.functions import FUNCTIONS, check_call
from orchestrator.pipelines.expressions.operators import OPERATORS
from orchestrator.pipelines.values import member_keys, shown

MAX_LENGTH = 4000
MAX_NESTING = 100

_STRING = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_OPENING = re.compile(r"\$?\$\{")
_BRACE = re.compile(rf"""{_STRING}|[{{}}'"]""", re.DOTALL)
_TOKEN = re.compile(
    rf"(?P<string>{_STRING})|(?P<number>[0-9]+(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?)"
    r"|(?P<name>(?:\w|[^\x00-\x7f\s])+)|(?P<sign>&&|\|\||[!=<>]=|\*\*|//|[-+*/%<>!()\[\]{},.:])|(?P<stray>\S)",
    re.DOTALL,
)
# Python's ~ binds as tightly as ! does elsewhere, which its `not` does not.
_SIGNS = {"&&": "and", "||": "or", "!": "~"}
_KEYWORDS = {"and", "or", "not", "in", "if", "else"}
_CONSTANTS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "\\": "\\", "'": "'", '"': '"'}
_STRAY_HINTS = {"?": " Write a choice as: a if condition else b.", "=": " Compare with ==.", "^": " Use **."}
_NODES = {
    *(ast.Constant, ast.Name, ast.Attribute, ast.Subscript, ast.Slice, ast.Call, ast.Load, ast.IfExp),
    *(ast.List, ast.Set, ast.Dict, ast.UnaryOp, ast.BinOp, ast.BoolOp, ast.Compare, ast.And, ast.Or),
    *OPERATORS,
}


def normal(name: str) -> str:
    """A name in NFC. One Korean or accented word has two encodings, and macOS and Windows type different ones."""
    return unicodedata.normalize("NFC", name)


def is_name(text: str) -> bool:
    """Whether an expression can refer to a variable of this name."""
    # Persian and Indic words hold joiners, which Python before 3.13 does not count as letters.
    letters = text.replace("\u200c", "").replace("\u200d", "")
    return letters.isidentifier() and text not in _KEYWORDS and text not in _CONSTANTS


def has_expression(value: Any) -> bool:
    """Whether there is a `${…}` anywhere in a value."""
    if isinstance(value, str):
        return "${" in _OPENING.findall(value)
    return any(has_expression(value[key]) for key in member_keys(value))


def split(text: str) -> Iterator[tuple[bool, str]]:
    """The parts of a text, each with whether it is an expression's source."""
    position = 0
    while opening := _OPENING.search(text, position):
        if opening.start() > position:
            yield False, text[position : opening.start()]
        position = opening.end()
        if opening[0] == "$${":
            yield False, "${"
        else:
            end = _closing_brace(text, position)
            yield True, text[position:end]
            position = end + 1
    if position < len(text):
        yield False, text[position:]


def _closing_brace(text: str, start: int) -> int:
    depth = 1
    for token in _BRACE.finditer(text, start, start + MAX_LENGTH + 1):
        if token[0] in ("'", '"'):
            break
        depth += {"{": 1, "}": -1}.get(token[0], 0)
        if depth == 0:
            return token.start()
    within = f" within the limit of {MAX_LENGTH:,} characters" if len(text) - start > MAX_LENGTH else ""
    raise ExpressionError(
        f"The expression {shown(text[start - 2 :])} is not closed{within}. "
        "Check its quotes and braces, or write $${ for a literal ${."
    )


def refusal(source: str, problem: object) -> ExpressionError:
    return ExpressionError(sentence(f"In {shown('${' + source + '}')}: {problem}"))


@lru_cache(maxsize=4096)
def parse_expression(source: str) -> ast.expr:
    """Parse an expression, and refuse whatever the language lacks."""
    try:
        python, words = _to_python(source)
        return cast(ast.expr, _restore(ast.parse(python, mode="eval").body, words, 0))
    except SyntaxError:
        raise refusal(source, "this is not a valid expression. Check its operators and brackets") from None
    except (RecursionError, MemoryError):
        raise refusal(source, f"the nesting is deeper than the limit of {MAX_NESTING} levels") from None
    except ValueError as error:
        raise refusal(source, error) from None


def _nodes_in(value: Any) -> Iterator[ast.AST]:
    if isinstance(value, BaseModel):
        value = vars(value)
    if isinstance(value, dict | list | tuple):
        for member in value.values() if isinstance(value, dict) else value:
            yield from _nodes_in(member)
    elif isinstance(value, str) and "${" in value:
        try:
            trees = [parse_expression(part) for is_expression, part in split(value) if is_expression]
        except ExpressionError:  # text that is never evaluated, such as a script
            return
        for tree in trees:
            yield from ast.walk(tree)


def variables_in(value: Any) -> Iterator[str]:
    """The variables that the expressions in a value, or in a model, name."""
    # A walk comes to a call or an object before the names in it that are a function or a key.
    not_variables: set[ast.AST | None] = set()
    for node in _nodes_in(value):
        if isinstance(node, ast.Call):
            not_variables.add(node.func)
        elif isinstance(node, ast.Dict):
            not_variables.update(node.keys)
        elif isinstance(node, ast.Name) and node not in not_variables:
            yield node.id


def uses_secret(value: Any) -> bool:
    """Whether an expression in a value calls `secret()`."""
    return any(isinstance(node, ast.Call) and getattr(node.func, "id", "") == "secret" for node in _nodes_in(value))


def _to_python(source: str) -> tuple[str, dict[str, Any]]:
    """Swap names and literals for placeholders: Python refuses `from`, and rewrites full-width letters."""
    tokens: list[str] = []
    words: dict[str, Any] = {}
    for token in _TOKEN.finditer(source):
        text, kind = token[0], token.lastgroup
        is_key = kind == "name" and tokens[-1:] == ["."]
        if kind == "sign" or (text in _KEYWORDS and not is_key):
            tokens.append(_SIGNS.get(text, text))
            continue
        tokens.append(f"_{len(words)}")
        if is_key or (kind == "name" and is_name(text)):
            words[tokens[-1]] = ast.Name(text, ast.Load())
        elif kind == "string":
            unescaped = re.sub(r"\\(.)", lambda escape: _ESCAPES.get(escape[1], escape[0]), text[1:-1])
            words[tokens[-1]] = ast.Constant(unescaped)
        elif kind == "number":
            words[tokens[-1]] = ast.Constant(int(text) if text.isdigit() else float(text))
        elif text in _CONSTANTS:
            words[tokens[-1]] = ast.Constant(_CONSTANTS[text])
        else:
            raise ValueError(f"{shown(text)} cannot be used here.{_STRAY_HINTS.get(text, '')}")
    return " ".join(tokens), words


def _is_secret_name(node: ast.AST) -> bool:
    name = node.value if isinstance(node, ast.Constant) else None
    return isinstance(name, str) and re.fullmatch(r"[A-Za-z0-9_]+", name) is not None


def _restore(node: Any, words: dict[str, Any], depth: int) -> Any:
    if depth > MAX_NESTING:
        raise RecursionError
    if type(node) not in _NODES or (isinstance(node, ast.Dict) and None in node.keys):
        raise SyntaxError
    if isinstance(node, ast.Name):
        return words[node.id]
    for name, child in ast.iter_fields(node):
        if isinstance(child, list):
            setattr(node, name, [_restore(item, words, depth + 1) for item in child])
        elif isinstance(child, ast.AST):
            setattr(node, name, _restore(child, words, depth + 1))
    if isinstance(node, ast.Attribute):
        if not isinstance(words[node.attr], ast.Name):
            raise ValueError("a name must follow the dot. Write an index as in a[0]")
        node.attr = words[node.attr].id
    if isinstance(node, ast.Call):
        if not isinstance(node.func, ast.Name):
            raise ValueError(f"values have no methods. The functions are {', '.join(sorted(FUNCTIONS))}")
        if node.func.id not in FUNCTIONS:
            raise ValueError(f"there is no function {shown(node.func.id)}.{nearest(node.func.id, FUNCTIONS)}")
        check_call(node.func.id, len(node.args))
        # A name from a variable would let a caller choose among the worker's secrets.
        if node.func.id == "secret" and not _is_secret_name(node.args[0]):
            raise ValueError("write the secret's name in quotes, with letters, digits and _, as in secret('shop_key')")
    return node
