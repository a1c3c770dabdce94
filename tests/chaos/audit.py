"""Reads the tables after a storm, a page at a time, and yields every broken promise."""

import itertools
import json
from collections import Counter, defaultdict

import sqlalchemy as sa

from orchestrator_stores.db.schema import history, runs
from tests.chaos import bank

_PAGE = 500
_RUNS = sa.select(*runs.c["id", "flow", "status", "reason", "parent_id", "parent_visit", "state", "result"])
_CHECKPOINTS = (
    sa.select(*history.c["run_id", "step", "visit", "hook"])
    .where(history.c.kind == "attempt", history.c.outcome.in_(["done", "spawned", "goto", "finished"]))
    .order_by(history.c.id)
)
_STEPS = {flow.__name__: steps for flow, steps in bank.STEPS.items()}
_CHILDREN = {"Payroll": 2, "Auction": 3, "canvas": 2, "pipeline": 2}
_RESULTS = {"canvas": 1116, "pipeline": {"booked": ["tax", "fee"]}}
_BOOKED = {"canvas": [], "pipeline": ["fee", "invoice", "tax"]}


def violations(connection, flows, started):
    """`started` gives the id of each run whose start returned."""
    started, count = iter(started), 0
    while ids := list(itertools.islice(started, _PAGE)):
        count += len(ids)
        yield from _Page(connection, flows, ids).violations()
    found = connection.scalar(sa.select(sa.func.count()).where(runs.c.parent_id.is_(None)))
    if found != count:
        yield f"starts: {count} have made {found} runs"
    debits = connection.scalar(sa.select(sa.func.count()).where(bank.ledger.c.step == "debit"))
    total = connection.scalar(sa.select(sa.func.sum(bank.accounts.c.total)))
    if total != debits:
        yield f"accounts: {total} debited, and {debits} debits booked"
    if (most := _most_payouts(connection)) > bank.PAYOUTS_AT_ONCE:
        yield f"limit: {most} payouts ran at once"


def _most_payouts(connection):
    going = sa.select(sa.func.sum(bank.payouts.c.delta).over(order_by=bank.payouts.c.at).label("number")).subquery()
    return int(connection.scalar(sa.select(sa.func.max(going.c.number))) or 0)


def _grouped(rows, column):
    groups = defaultdict(list)
    for row in rows:
        groups[getattr(row, column)].append(row)
    return groups


class _Page:
    """Some started runs, with their children, ledger rows and checkpoints."""

    def __init__(self, connection, flows, ids):
        self._flows, self._ids = flows, ids
        self._runs = {run.id: run for run in connection.execute(_RUNS.where(runs.c.id.in_(ids)))}
        children = connection.execute(_RUNS.where(runs.c.parent_id.in_(ids))).all()
        self._children = _grouped(children, "parent_id")
        ids = [*ids, *(child.id for child in children)]
        self._ledger = _grouped(connection.execute(bank.ledger.select().where(bank.ledger.c.run_id.in_(ids))), "run_id")
        self._checkpoints = _grouped(connection.execute(_CHECKPOINTS.where(history.c.run_id.in_(ids))), "run_id")

    def violations(self):
        for run_id in self._ids:
            if run_id in self._runs:
                yield from self._check(self._runs[run_id])
            else:
                yield f"lost: {run_id}"

    def _booked(self, *some_runs):
        return sorted(row.step for run in some_runs for row in self._ledger[run.id])

    def _check(self, run):
        if run.status != "finished":
            yield f"stuck: {run.id} of {run.flow} is {run.status} ({run.reason})"
            return
        kind, children = run.flow.partition(":")[0], self._children[run.id]
        visits = Counter(entry.visit for entry in self._checkpoints[run.id] if entry.hook is None)
        if max(visits.values(), default=0) > 1:
            yield f"checkpoints: {run.id} completed a visit twice"
        if kind in _STEPS:
            yield from self._check_steps(run, _STEPS[kind])
        if run.parent_id:
            return
        # A run that undoes a loser belongs to no visit.
        if sum(bool(child.parent_visit) for child in children) != _CHILDREN.get(kind, 0):
            yield f"children: {run.id} has {len(children)}"
        if kind == "Auction":
            yield from self._check_race(run, children)
            return
        for child in children:
            yield from self._check(child)
        if kind == "Statement":
            yield from self._check_stream(run)
        if kind in _RESULTS and (json.loads(run.result), self._booked(run, *children)) != (
            _RESULTS[kind],
            _BOOKED[kind],
        ):
            yield f"{kind}: {run.id} gave {run.result} and booked {self._booked(run, *children)}"

    def _check_steps(self, run, steps):
        if self._booked(run) != sorted(steps):
            yield f"ledger: {run.id} has {self._booked(run)}"
        saved = [entry.hook or entry.step for entry in self._checkpoints[run.id]]
        if saved != [step.split()[0] for step in steps] or json.loads(run.state)["done"] != steps:
            yield f"checkpoints: {run.id} has {saved} and the state {run.state}"

    def _check_race(self, run, bids):
        winners = json.loads(run.state)["winners"]
        if [bid.status for bid in bids if bid.id in winners] != ["finished"]:
            yield f"race: {run.id} has the winners {winners}"
        for bid in bids:
            allowed = [["reserve"]] if bid.id in winners else [[], ["release", "reserve"]]
            if bid.status not in ("finished", "cancelled") or self._booked(bid) not in allowed:
                yield f"race: {bid.id} is {bid.status} with {self._booked(bid)}, and {winners} won"

    def _check_stream(self, run):
        lines = []
        for update in self._flows.watch(run.id, timeout=60):
            if update.kind == "emit":
                lines.append(update.value)
            elif update.kind == "retry":
                del lines[len(lines) - update.value["void"] :]
        if lines != bank.STATEMENT:
            yield f"stream: {run.id} has {lines}"


def totals(connection):
    flows = connection.execute(sa.text("SELECT flow, count(*) FROM orchestrator_runs GROUP BY flow ORDER BY flow"))
    queries = {
        "runs, with children": "SELECT count(*) FROM orchestrator_runs",
        "ledger rows": "SELECT count(*) FROM ledger",
        "attempts lost and recovered": "SELECT count(*) FROM orchestrator_history WHERE outcome = 'crashed'",
        "finished losers undone": "SELECT count(*) FROM orchestrator_history WHERE outcome = 'undone'",
    }
    return (
        {f"runs of {flow}": count for flow, count in flows}
        | {name: connection.scalar(sa.text(query)) for name, query in queries.items()}
        | {"most payouts at once": _most_payouts(connection)}
    )
