"""Follows redacted values from run to run.

A run's marked fields are found by name. A value that it got from elsewhere, or copied out of such a field, is listed
in its `hidden` column. That list only holds what the rest of the row holds too.
"""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from orchestrator import redaction
from orchestrator_stores.records import RunRow


def marked_in(run: RunRow) -> list[str]:
    """The names of the fields that were marked when the run began."""
    return list(run.options.overrides.redacted)


def listed_in(run: RunRow) -> list[str]:
    """The values in the run's `hidden` column."""
    return _parsed(run.hidden) or []


def _parsed(text: str | None) -> Any:
    """Damaged JSON reads as nothing. Loading the state is what reports it."""
    try:
        return None if text is None else json.loads(text)
    except (ValueError, RecursionError):
        return None


def _column(values: Collection[str]) -> str | None:
    return json.dumps(sorted(values)) if values else None


def _contents(run: RunRow, *more: str | None) -> list[Any]:
    """What the row holds of the application's values, with these JSON texts in place of its state."""
    first_state = run.restart.first_state.state if run.restart.first_state else None
    return [run.run_key, run.hero_id, *map(_parsed, (run.context, run.headers, run.result, first_state, *more))]


class Secrets:
    """The redacted values that one attempt knows of. It is false while there is nothing to mask."""

    def __init__(self, run: RunRow, names: Iterable[str] = ()) -> None:
        """`names` are the fields that the code marks now."""
        self.names = frozenset((*names, *marked_in(run)))
        self._run = run
        self.state: Any = None  # the loaded state, which the step may be changing
        self._values = set(listed_in(run))
        if self.names:
            self._values |= redaction.values_under(self.names, _parsed(run.state))

    def __bool__(self) -> bool:
        return bool(self.names or self._values)

    def add(self, value: Any) -> None:
        """Hide a value, or each value in a list, dict or model, from now on."""
        self._values |= redaction.values_under(["value"], {"value": value})

    def add_marked(self, text: str | None) -> None:
        """Hide the values of the marked fields in a JSON text."""
        if self.names:
            self._values |= redaction.values_under(self.names, _parsed(text))

    def remember(self) -> None:
        """Keep hiding what the marked fields hold now, even if the step goes on to clear them."""
        if self.names:
            self._values |= redaction.values_under(self.names, self.state)

    def values(self) -> set[str]:
        self.remember()
        return set(self._values)

    def texts(self) -> list[str]:
        """What `redaction.scrub` and `redaction.mask` should look for."""
        return redaction.spelt_out(self.values())

    def within(self, *contents: Any) -> set[str]:
        """The hidden values that occur in these JSON values."""
        return _Finder(self.values()).within(contents) if self else set()

    def to_save(self, state: str, result: str | None) -> str | None:
        """The `hidden` column that goes with the run's new state and result."""
        run = self._run
        held = self.within(*_contents(run, state, result))
        return _column(held - redaction.values_under(marked_in(run), _parsed(state)))

    def pass_on(self, runs: Iterable[RunRow]) -> None:
        """List in each new run the hidden values that it was given."""
        if not self:
            return
        finder = _Finder(self.values())
        for run in runs:
            # A child begins with its parent's whole list. A run that goes on from another has a list of its own.
            own = [] if run.hidden == self._run.hidden else listed_in(run)
            run.hidden = _column({*own, *finder.within(_contents(run, run.state))})


class _Finder:
    """Searches for many values at once: a run with 10,000 of them may spawn 10,000 children."""

    def __init__(self, values: Iterable[str]) -> None:
        self._by_length: dict[int, dict[str, str]] = defaultdict(dict)
        for value in values:
            for spelling in redaction.spellings(value):
                self._by_length[len(spelling)][spelling] = value

    def within(self, contents: Any) -> set[str]:
        text = "\0".join(_texts_in(contents))
        found: set[str] = set()
        for length, group in self._by_length.items():
            # Python's own search is some hundred times faster for one value than cutting the text into pieces.
            if len(group) <= 100:
                found.update(value for spelling, value in group.items() if spelling in text)
            else:
                pieces = (text[start : start + length] for start in range(len(text) - length + 1))
                found.update(group[piece] for piece in pieces if piece in group)
        return found


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list | tuple):
        for item in value:
            yield from _texts_in(item)
    elif value is not None:
        yield str(value)
