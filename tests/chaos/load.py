"""Starts the runs and sends them their signals, as an application that tries again while the database is away."""

import tempfile
import threading
from random import Random

from celery import group

from orchestrator_stores.errors import DatabaseUnavailable
from tests import rig
from tests.chaos import bank

# How many of every 100 starts are of each kind. Most are short, so that a long storm is mostly faults.
SHARES = {
    bank.Withdrawal: 66,
    bank.Transfer: 5,
    bank.BrokeredTransfer: 5,
    bank.Approval: 3,
    bank.Payroll: 1,
    bank.Tab: 3,
    bank.Auction: 2,
    bank.Statement: 5,
    bank.Payout: 6,
    "canvas": 2,
    "pipeline": 2,
}
_KINDS = Random(0).sample(list(SHARES), counts=SHARES.values(), k=sum(SHARES.values()))


def persist(call, *arguments, **options):
    return rig.eventually(lambda: [call(*arguments, **options)], 300, ignoring=DatabaseUnavailable, interval=0.3)[0]


class Load:
    """Remembers the id of each run whose start has returned. They are in a file, so that memory stays flat."""

    def __init__(self, flows):
        self._flows, self._lock = flows, threading.Lock()
        self._ids = tempfile.TemporaryFile("a+")  # noqa: SIM115
        self.count = 0

    def close(self):
        self._ids.close()

    def started(self):
        self._ids.seek(0)
        return (line.strip() for line in self._ids)

    def start(self, call, *arguments, dedupe, **options):
        """The `dedupe` keeps a try whose answer was lost from making a second run."""
        run = persist(call, *arguments, dedupe=dedupe, **options)
        with self._lock:
            print(run.id, file=self._ids)
            self.count += 1
        return run.id

    def start_numbered(self, number):
        flows, kind = self._flows, _KINDS[number % len(_KINDS)]
        if kind == "pipeline":
            self.start(flows.pipelines.start, "billing", dedupe=number)
            return
        if kind == "canvas":
            add = flows.app.tasks["add"]
            self.start(flows.start, add.s(1, 2) | group(add.s(10), add.s(100)) | add.s(1000), dedupe=number)
            return
        run_id = self.start(flows.start, kind(number=number), dedupe=number)
        if kind is bank.Approval:
            persist(flows.signal, run_id, "approved", dedupe="once")
        elif kind is bank.Tab:
            persist(flows.signal, run_id, "add", 1, dedupe=1)
            persist(flows.signal, run_id, "add", 2, dedupe=2)
            persist(flows.publish, "tip", 3, key=number, dedupe=3)
            persist(flows.signal, run_id, "close", dedupe="once")
