"""Secrets that live with the worker. A pipeline names one as `${secret('name')}`, and its value is never saved."""

from __future__ import annotations

import os
from collections.abc import Callable
from urllib.parse import quote, quote_plus

from orchestrator import redaction

Lookup = Callable[[str], str | None]

_PREFIX = "ORCHESTRATOR_SECRET_"


def from_environment(name: str) -> str | None:
    return os.environ.get(_PREFIX + name.upper())


def require(lookup: Lookup, name: str) -> str:
    """The secret's value. Raises `ValueError` if this worker does not have it."""
    value = lookup(name)
    if isinstance(value, str) and value.strip():
        # A secret that is read from a file usually ends with a line break that is no part of it.
        return value if "\n" in value.rstrip("\r\n") else value.rstrip("\r\n")
    if value is not None and not isinstance(value, str):
        raise ValueError(f"the secret {name!r} must be text, and use_secrets gave {type(value).__name__}")
    remedy = f"Set {_PREFIX}{name.upper()} there" if lookup is from_environment else "Add it to those of use_secrets"
    raise ValueError(f"this worker has no secret {name!r}. {remedy}")


def forms(value: str) -> set[str]:
    """A value as it is, and as a URL or a form carries it."""
    return {value, quote(value, safe=""), quote_plus(value)}


def to_mask(values: set[str]) -> list[str]:
    """The texts that `redaction.mask` must look for to remove these values."""
    return redaction.spelt_out(redaction.values_under(["value"], {"value": [forms(value) for value in values]}))
