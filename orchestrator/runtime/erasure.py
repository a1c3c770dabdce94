"""Works through an erasure's list: its runs from the top down, then quotes of their failures, then their events."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator, Sequence
from functools import partial

from orchestrator import validation
from orchestrator.authoring.definition import CANVAS, Definition
from orchestrator.authoring.options import Event
from orchestrator.machine.decide import decide
from orchestrator.machine.inputs import Cancel
from orchestrator.runtime import delivery, publishing
from orchestrator.runtime.current import outside_steps
from orchestrator.runtime.engine import Engine
from orchestrator_stores import canvases
from orchestrator_stores.enums import LIVE, InboxKind, Status
from orchestrator_stores.messages import events, inbox, spent_events
from orchestrator_stores.messages.spent_events import Address
from orchestrator_stores.records import RunRow
from orchestrator_stores.runs import checkpoints, debounces, erasure, queries, relatives
from orchestrator_stores.runs.erasure import Item, Kind
from orchestrator_tasks.canvas import backend, nodes

_REASON = "Erased."
_PAGE = 100
# The rest of an ending's messages are for the run itself.
_FOR_OTHERS = (InboxKind.CHILD, InboxKind.RESOURCE_FREE, InboxKind.RELEASE_TICKET)


def complete_abandoned(engine: Engine) -> bool:
    """Do a batch of each erasure that is not complete. True if there may be more."""
    with engine.database.connect() as connection:
        requests = erasure.requests(connection)
    advanced = [Erasure(engine, request, in_worker=True).advance() for request in requests]
    return any(advanced)


class Erasure:
    """Several processes may work on one at once."""

    def __init__(self, engine: Engine, request: str, *, in_worker: bool = False) -> None:
        self.request = request
        self._engine, self._in_worker = engine, in_worker
        self._mirror = backend.Mirror(engine.app)
        self._last_event = 0

    def complete(self) -> None:
        with outside_steps():
            while self.advance():
                pass

    def advance(self) -> bool:
        """Do one batch. False if nothing is left that this process can do."""
        if items := self._listed(Kind.RUN):
            self._delete_runs(items)
        elif items := self._listed(Kind.QUOTE):
            self._remove_quotes(items)
        elif items := self._listed(Kind.TOPIC):
            self._list_events(items)
        else:
            while items := self._listed(Kind.EVENT, self._last_event):
                self._last_event = items[-1].id
                if self._remove_events(items):
                    break
        return bool(items)

    def _listed(self, kind: Kind, after: int = 0) -> list[Item]:
        with self._engine.database.connect() as connection:
            return erasure.listed(connection, self.request, kind, after)

    def _strike(self, items: Sequence[Item]) -> None:
        with self._engine.database.connect() as connection:
            inbox.remove(connection, [item.id for item in items])

    def _delete_runs(self, items: Sequence[Item]) -> None:
        engine, ids = self._engine, list({item.name for item in items})
        with engine.database.connect() as connection:
            found = relatives.read(connection, ids)
        if not found:
            self._finish_runs(items)
            return
        # Before any lock is taken, since this calls the application's code and its result backend.
        addresses = {address for run in found for address in self._use_state(run)}
        now = engine.database.now()
        with engine.database.transaction() as connection:
            locked = erasure.lock(connection, [run.id for run in found])
            deleted = {run.id for run in locked}
            addresses |= spent_events.addresses_of(connection, deleted)
            erasure.delete(connection, self.request, deleted, now)
            # With its row gone, a running attempt can commit nothing. Others hear of it as of a cancel by force.
            cancel = Cancel(None, _REASON, True)
            endings = [decide(run, cancel, now, engine.rules, None) for run in locked if not run.status.ended]
            parents = {run.id for run in relatives.read(connection, {run.parent_id or "" for run in locked})}
            messages = [
                message
                for ending in endings
                for message in ending.messages
                if message.kind in _FOR_OTHERS and (message.kind is not InboxKind.CHILD or message.run_id in parents)
            ]
            inbox.post(connection, messages, now)
            quoted = [run for run in locked if run.status in (Status.FAILED, Status.CANCELLED)]
            quotes = [Item(run.parent_id, run.id) for run in quoted if run.parent_id and run.parent_id in parents]
            erasure.add(connection, self.request, Kind.QUOTE, quotes, now)
            erasure.add(connection, self.request, Kind.TOPIC, [Item(*address) for address in addresses], now)
            recipients = {*erasure.with_messages(connection, deleted), *(message.run_id for message in messages)}
        busy = {run.id for run in found} - deleted
        for ending in endings:
            publishing.announce(engine, ending, in_worker=self._in_worker)
        for recipient in recipients:
            delivery.deliver(engine, [recipient], in_worker=self._in_worker)
        self._finish_runs([item for item in items if item.name not in busy])

    def _finish_runs(self, items: Sequence[Item]) -> None:
        """A deleted run stays listed until its latest debounced start is deleted too."""
        debounces.delete_orphans(self._engine.database, [item.name for item in items])
        self._strike(items)

    def _use_state(self, found: relatives.Relative) -> set[Address]:
        """Clear a canvas's results, and give the addresses of the events that a flow's run could wait for."""
        engine, definition = self._engine, self._engine.registry.flows.get(found.flow)
        has_results = found.flow.startswith(CANVAS) and backend.has_backend(engine.app)
        if not (has_results or (definition and _keyed_events(definition))):
            return set()
        run = checkpoints.read_whole(engine.database, found.id)
        if run and has_results:
            self._mirror.attempt(partial(self._revoke_tasks, run))
        return _addresses(definition, run) if run and definition else set()

    def _revoke_tasks(self, run: RunRow) -> None:
        """Replace the results that the state still names. A result that was only forgotten would keep `get` waiting."""
        app, state = self._engine.app, json.loads(run.state or "{}")
        part = {"nodes": [state.get("done", {}), *state.get("nodes", ())], "later": state.get("later")}
        while True:
            for node in nodes.tasks_in(part["nodes"]):
                results = app.tasks.get(node["task"], app).backend
                if "id" in node and not backend.sends_replies(results):
                    results.forget(node["id"])
                error = backend.TaskRevokedError(_REASON)
                self._mirror.store(node, backend.states.REVOKED, error, {"reply_to": state.get("reply_to")})
            if not part["later"]:
                return
            with self._engine.database.connect() as connection:
                part = json.loads(canvases.read_page(connection, part["later"]["id"]) or '{"nodes":[],"later":null}')

    def _remove_quotes(self, items: Sequence[Item]) -> None:
        for item in items:
            ancestor: str | None = item.name
            while ancestor:
                with self._engine.database.transaction() as connection:
                    ancestor = erasure.remove_quotes(connection, ancestor, item.detail or "")
        self._strike(items)

    def _list_events(self, items: Sequence[Item]) -> None:
        with self._engine.database.connect() as connection:
            found = spent_events.sent_to(connection, {Address(item.name, item.detail) for item in items})
        self._replace(items, [Item(str(event.id), "[]") for event in found])

    def _replace(self, items: Sequence[Item], event_items: Sequence[Item]) -> None:
        now = self._engine.database.now()
        with self._engine.database.transaction() as connection:
            erasure.add(connection, self.request, Kind.EVENT, event_items, now)
            inbox.remove(connection, [item.id for item in items])

    def _remove_events(self, items: Sequence[Item]) -> bool:
        """An event stays if another run has it, waits for it, or would wait for it with the state that it has now.

        Only a flow's code can tell the last, so an item stays listed until processes that have each flow have seen it.
        Returns whether this one had anything to add.
        """
        engine = self._engine
        with engine.database.connect() as connection:
            found = spent_events.read(connection, {int(item.name) for item in items})
        unwanted = {str(event.id): event for event in found}
        cleared = {item: set(json.loads(item.detail or "[]")) for item in items}
        undecided, changed = set(), set()
        for definition in engine.registry.known() if found else ():
            flow, names = definition.name, {event.name for event in _keyed_events(definition)}
            asking = [item for item in items if item.name in unwanted and unwanted[item.name].name in names]
            asking = [item for item in asking if flow not in cleared[item]]
            if not asking:
                continue
            if flow not in engine.registry.flows:
                if next(self._unfinished_runs(flow), None):
                    undecided.update(asking)
                continue
            for run in self._unfinished_runs(flow):
                wanted = _addresses(definition, run)
                unwanted = {key: event for key, event in unwanted.items() if not any(map(event.address.meets, wanted))}
            for item in asking:
                cleared[item].add(flow)
            changed.update(asking)
        left = {item for item in undecided if item.name in unwanted}
        spent = sorted({unwanted[item.name].id for item in items if item.name in unwanted and item not in left})
        if spent:
            with engine.database.transaction() as connection:
                spent_events.remove_unless_held(connection, spent)
        done = [item for item in items if item not in left or item in changed]
        if done:
            self._replace(done, [Item(item.name, json.dumps(sorted(cleared[item]))) for item in left & changed])
        return bool(done)

    def _unfinished_runs(self, flow: str) -> Iterator[RunRow]:
        """The restart of a run that failed or was cancelled is owed what that run was."""
        which, after = queries.RunFilter(flow, statuses=(*LIVE, Status.FAILED, Status.CANCELLED)), None
        while True:
            with self._engine.database.connect() as connection:
                page = queries.page(connection, which, _PAGE, after)
            yield from page
            if len(page) < _PAGE:
                return
            after = page[-1].id


def _keyed_events(definition: Definition) -> list[Event]:
    return [event for event in definition.events if event.key]


def _addresses(definition: Definition, run: RunRow) -> set[Address]:
    """Of the keyed events that the run would wait for with its present state."""
    found = set()
    # A state that does not load, or lacks what a key needs, waits for nothing.
    with contextlib.suppress(Exception):
        state = definition.codec.load(run.state or "", run.version)
        for event in _keyed_events(definition):
            with contextlib.suppress(Exception):
                key = validation.key(event.key and event.key(state), "An event's key")
                found.add(Address(events.topic(event.name, key), events.tenant_of(run.schema_map)))
    return found
