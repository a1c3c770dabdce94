"""Reads what a run's children came to, for `ctx.results`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from orchestrator.authoring import hidden_values
from orchestrator.authoring.results import ChildResult, LargeResults
from orchestrator.client.views import result_of
from orchestrator.errors import NonRetryable
from orchestrator.runtime.engine import Engine
from orchestrator.runtime.outages import retry_during_outage
from orchestrator_stores.engine_state import ChildGroup
from orchestrator_stores.enums import Status
from orchestrator_stores.records import RunRow
from orchestrator_stores.runs import queries

_AT_ONCE_BYTES = 4 * 2**20
_BATCH_BYTES = 2**20
_BATCH_CHILDREN = 500
_PRUNED = "The children's results have been pruned. Restart the run at the step that spawns them."


def child_results(engine: Engine, group: ChildGroup, secrets: hidden_values.Secrets) -> Any:
    """A dict of named children, or else a list, which is read as it is used if it would be too large to save.

    The redacted values in it are added to `secrets`.
    """

    def measure() -> list[queries.ChildSize]:
        with engine.database.connect() as connection:
            return queries.child_sizes(connection, group.parent, group.visit)

    def read_named(places: range) -> list[tuple[str | None, Any]]:
        numbers = [sizes[place].number for place in places]
        children = retry_during_outage(lambda: _read_children(engine, group, numbers))
        if len(children) != len(numbers):
            raise NonRetryable(_PRUNED)
        return [(_name_of(child), _outcome(engine, child, group.on_error, secrets)) for child in children]

    def read(places: range) -> list[Any]:
        return [result for _, result in read_named(places)]

    sizes = retry_during_outage(measure)
    if len(sizes) != group.total:
        raise NonRetryable(_PRUNED)
    if group.until is not None:
        sizes = [sizes[number] for number in sorted(group.winners or ())]
    for child in sizes:
        if child.status != Status.FINISHED and group.on_error != "collect":
            raise NonRetryable(
                f'Child {child.id} is {child.status} and has no result. Spawn with on_error="collect" to see it.'
            )
    batches = list(_batches(sizes))
    if group.named:
        return dict(pair for batch in batches for pair in read_named(batch))
    if sum(child.outcome for child in sizes) > max(_AT_ONCE_BYTES, 2 * engine.bounds.max_state_bytes):
        return LargeResults(batches, read)
    return [result for batch in batches for result in read(batch)]


def _name_of(child: RunRow) -> str | None:
    return child.options.branch.name if child.options.branch else None


def _batches(sizes: Sequence[queries.ChildSize]) -> Iterator[range]:
    start, size = 0, 0
    for stop, child in enumerate(sizes, 1):
        size += child.row
        if size >= _BATCH_BYTES or stop - start == _BATCH_CHILDREN or stop == len(sizes):
            yield range(start, stop)
            start, size = stop, 0


def _read_children(engine: Engine, group: ChildGroup, numbers: Sequence[int]) -> list[RunRow]:
    """Only a child's state tells which values of its result are redacted."""
    with engine.database.connect() as connection:
        children = queries.children(connection, group.parent, group.visit, numbers)
        marked = [child.id for child in children if child.state is None and _marked_names(engine, child)]
        states = queries.states(connection, marked) if marked else {}
    for child in children:
        child.state = states.get(child.id, child.state)
    return children


def _marked_names(engine: Engine, child: RunRow) -> list[str]:
    definition = engine.registry.flows.get(child.flow)
    return [*hidden_values.marked_in(child), *(definition.redacted if definition else ())]


def _outcome(engine: Engine, child: RunRow, on_error: str, secrets: hidden_values.Secrets) -> Any:
    value = result_of(child)
    if its_own := hidden_values.Secrets(child, _marked_names(engine, child)):
        its_own.add_marked(child.result)
        secrets.add(its_own.within(value, child.reason))
    if on_error != "collect":
        return value
    ok = child.status is Status.FINISHED
    return ChildResult(ok, value, None if ok else child.reason)
