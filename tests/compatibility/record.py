"""Writes `v0_1_0/`. It runs on 0.1.0 only, and so may use that version's internals.

mkdir /tmp/old && git archive 94e92d7 orchestrator stores tasks | tar -x -C /tmp/old
PYTHONPATH=/tmp/old:/tmp/old/stores:/tmp/old/tasks .venv/bin/python -P -m tests.compatibility.record
"""

import json
import re
import sqlite3
import tempfile
from datetime import UTC, datetime
from pathlib import Path
from unittest.mock import patch

import sqlalchemy as sa
from opentelemetry.sdk.trace import TracerProvider
from sqlalchemy.orm import Session

from orchestrator import courier, recovery, sweeper
from orchestrator.contrib import tracing
from orchestrator.testing import Harness
from orchestrator_stores import migrate, workers
from orchestrator_tasks.messages import Probe
from orchestrator_tasks.publisher import Publisher
from tests.compatibility import shop
from tests.compatibility.shop import flows

FOLDER = Path(__file__).with_name("v0_1_0")


class Recorder(Harness):
    """Delivers only the messages that it is told to, and names the runs."""

    def __init__(self, url):
        super().__init__(flows, url, now=datetime(2026, 3, 2, 9, tzinfo=UTC))
        self.url = url
        self.names = {}

    def start(self, name, flow, messages=0, **options):
        run_id = flows.start(flow, **options).id
        self.names[run_id] = name
        self.work(run_id, messages)
        return run_id

    def work(self, run_id, messages=1, family=False):
        """Deliver up to so many due messages of the run, or of the run and its descendants."""
        for _ in range(messages):
            ids = {run.id for run in flows.runs(limit=None) if run.root_id == run_id} if family else {run_id}
            recovery.send_timers(flows.engine)
            due = [entry for entry in self._queue if entry[2].run_id in ids and entry[0] <= self.now]
            if due:
                self._queue.remove(due[0])
                self.deliver(due[0][2])

    def crash(self, run_id):
        self.crash_next_step()
        self.work(run_id)

    def children(self, run_id):
        return [run.id for run in reversed(flows.runs(parent=run_id, limit=None))]


def sender_dies():
    """What is committed inside this block is not delivered."""
    return patch.multiple(courier, deliver=lambda *_, **__: None, broadcast=lambda *_, **__: None)


def without_code(flow):
    known = {name: plan for name, plan in flows.engine.registry.flows.items() if plan.source is not flow}
    return patch.dict(flows.engine.registry.flows, known, clear=True)


def earlier(h):
    """What needs time to have passed."""
    flows.pipelines.save("label", shop.LABEL, name="Label", description="Prints a label", cron="0 14 * * *", by="ops")
    flows.publish("paid", "long ago", key="old", dedupe="old-1")
    h.advance(26 * shop.HOUR)
    sweeper.tidy(flows.engine)

    parked = h.start("paused for want of code", shop.Payout())
    with without_code(shop.Payout):
        h.work(parked)
        h.jump(601)
        h.work(parked)

    h.crash(h.start("crashed and recovered", shop.Charge()))
    h.crash(once := h.start("at most once, paused after a crash", shop.Payout()))
    reminded = h.start("reminded once", shop.Review(), 1)
    failing = h.start("reminder to retry", shop.Review(mailer_down=True), 1)
    skipped = h.start("reminder skipped", shop.Review(mailer_down=True), 1)
    broken = h.start("paused after its retries", shop.Charge(errors=2), 1)
    h.jump(61)
    flows.repair()
    for run_id in (once, reminded, failing, skipped, broken):
        h.work(run_id)
    flows.skip(skipped, by="ops")


def orders(h):
    for messages in range(11):
        h.start(f"order after {messages} messages", shop.Order(), messages)
    for messages in range(4, 9):
        h.start(f"declined order after {messages} messages", shop.Order(declined=True), messages)
    left = h.start("cancelled by a process without the code", shop.Order(), 4)
    with without_code(shop.Order):
        flows.cancel(left, reason="changed their mind", by="support")
    flows.cancel(h.start("cancelled by force", shop.Order(), 2), force=True)

    h.start("replaced while it cleans up", shop.Order(), 4, key="cart-1")
    h.start("waits for the run that it replaces", shop.Order(), key="cart-1", on_duplicate="replace")
    h.start("not yet told that it is replaced", shop.Order(), 2, key="cart-2")
    with sender_dies():
        h.start("its request to replace is undelivered", shop.Order(), key="cart-2", on_duplicate="replace")


def attempts(h):
    h.start("ready", shop.Charge(), context={"tenant": "acme"}, queue="payments", priority=3, key=42)
    h.start("delayed beyond the horizon", shop.Charge(), delay=7200)
    h.start("waits to retry", shop.Charge(errors=1), 1)
    h.start("polling", shop.Charge(polls=2), 1)
    flows.pause(h.start("paused by an operator", shop.Charge(), 1), reason="audit", by="ops")
    h.crash(h.start("running", shop.Charge()))
    h.crash(pausing := h.start("running, and asked to pause", shop.Charge()))
    flows.pause(pausing)
    h.crash(cancelling := h.start("running, and asked to cancel", shop.Charge()))
    flows.cancel(cancelling)
    with_new_code = h.start("handed back by a worker without its code", shop.Charge())
    with without_code(shop.Charge):
        h.work(with_new_code)
    h.names[flows.restart(h.start("failed, and restarted", shop.Export(), 1), by="ops").id] = "a restart"
    h.start("failed", shop.Export(), 1)

    engine = sa.create_engine(h.url)
    shop.Base.metadata.create_all(engine)
    with Session(engine) as session, session.begin():
        session.add(parcel := shop.Parcel(id=7, status="packed"))
        h.names[flows.start(shop.Ship(), hero=parcel).id] = "has a hero"
    h.start("has a hero by name", shop.Charge(), hero=("customer", 12))


def signals(h):
    h.start("waits for a signal", shop.Review(), 1)
    h.start("waits for its deadline", shop.Offer(), 1)
    flows.pause(h.start("paused while it waits", shop.Review(), 1))
    flows.signal(h.start("has an early signal", shop.Review()), "approve", "early", dedupe="click-1")
    undelivered = h.start("has an undelivered signal", shop.Review(), 1)
    with sender_dies(), Session(sa.create_engine(h.url)) as session, session.begin():
        flows.signal(undelivered, "approve", "undelivered", session=session)

    talking = h.start("gets a signal while it is running", shop.Review(), 1)
    flows.signal(talking, "approve", "used")
    flows.signal(talking, "approve", "unused")
    h.work(talking, 2)
    flows.signal(talking, "comment", "first")
    h.crash(talking)
    flows.signal(talking, "comment", "second")


def events(h):
    h.start("waits for an event", shop.Invoice(number="1"), 2)
    h.start("has received its event", shop.Invoice(number="2"), 2)
    flows.publish("paid", "received", key="2", dedupe="bank-2")
    h.start("its event came early and is kept", shop.Invoice(number="3"))
    flows.publish("paid", "kept", key="3")
    h.start("its event is not routed", shop.Invoice(number="4"), 2)
    h.start("its event is routed and undelivered", shop.Invoice(number="5"), 2)
    subscribing = h.start("has subscribed, and not looked for early events", shop.Invoice(number="6"), 1)
    flows.publish("paid", "before the subscription", key="6")
    with patch.object(courier, "deliver"):
        flows.publish("paid", "undelivered", key="5")
    with sender_dies():
        flows.publish("paid", "not routed", key="4")
        h.work(subscribing)
    h.start("has used its event", shop.Invoice(number="7"), 2)
    flows.publish("paid", "used", key="7")
    h.work(next(reversed(h.names)))


def limits(h):
    h.crash(h.start("holds a slot", shop.Sync(tenant="a")))
    h.start("waits for a slot", shop.Sync(tenant="a"), 1)
    for tenant, fate in (("b", "has not given its slot back"), ("c", "has given its slot back")):
        holder = h.start(fate, shop.Sync(tenant=tenant))
        with sender_dies():
            h.work(holder)
        h.start(f"waits for one that {fate}", shop.Sync(tenant=tenant), 1)
    with patch.object(courier, "_AT_ONCE", 1):
        courier.deliver(flows.engine, [holder])
    for number in range(3):
        h.start(f"text {number} under a rate", shop.Text(), 1)


def children(h):
    mixed = h.start(
        "has failed, paused, held and cancelled children", shop.Import(numbers=[13, 99, 1, 2, 3], limit=2), 1
    )
    unlucky, stuck, *_, last = h.children(mixed)
    flows.cancel(last)
    h.work(unlucky)
    h.work(stuck)

    untold = h.start("is not told that its child has ended", shop.Import(numbers=[1, 2], limit=1), 1)
    with sender_dies():
        h.work(h.children(untold)[0])
    releasing = h.start("its held child is not told to begin", shop.Import(numbers=[1, 2], limit=1), 1)
    with patch.object(courier, "_AT_ONCE", 1):
        h.work(h.children(releasing)[0])
    flows.cancel(h.start("waits for its cancelled children", shop.Import(numbers=[1]), 1))
    h.work(h.start("has spawned tasks", shop.Import(numbers=[1])), 3, family=True)
    h.work(h.start("some of its tasks have run", shop.Import(numbers=[1])), 20, family=True)


def pipelines(h):
    flows.pipelines.save("pack", shop.PACK)
    for messages in (0, 2, 6, 20):
        job = flows.pipelines.start("pack", {"skus": ["mug", "lamp"]}).id
        h.names[job] = f"job after {messages} messages"
        h.work(job, messages, family=True)
    flows.pipelines.save("pack", shop.LABEL, active=False)


def traced(h):
    tracing.instrument(flows, TracerProvider())
    h.start("traced", shop.Charge(), 1)
    flows.engine.observers.pop()


def broker_messages(h):
    """The harness's queue and a probe, as the real publisher hands them to Kombu."""
    sent = [*h.messages, Probe("celery", None, h.now.isoformat())]
    shop.app.now = lambda: h.now
    assert Publisher(shop.app, print).send(sent) == len(sent)
    with shop.app.connection_for_read() as connection:
        channel = connection.default_channel
        for queue in sorted({message.queue for message in sent}):
            while message := channel.basic_get(queue, no_ack=True):
                properties = {name: message.properties.get(name) for name in ("correlation_id", "priority")}
                headers = {**message.headers, "origin": "gen1@shop"}
                yield {"queue": queue, "properties": properties, "headers": headers, "body": message.body.decode()}


def table_rows(path):
    database = sqlite3.connect(path)
    database.row_factory = sqlite3.Row
    query = "SELECT name FROM sqlite_master WHERE name LIKE 'orchestrator%' AND type = 'table' ORDER BY name"
    for (table,) in database.execute(query).fetchall():
        if table != "orchestrator_version":
            for row in database.execute(f"SELECT * FROM {table}"):
                yield [table, {name: value for name, value in dict(row).items() if value is not None}]


def save(name, values):
    text = "".join(json.dumps(value, separators=(",", ":"), ensure_ascii=False) + "\n" for value in values)
    text = re.sub(r'(?<=File \\")[^"]*/', "", text)  # the folders in tracebacks
    (FOLDER / name).write_text(text, encoding="utf-8")


def main():
    assert migrate.HEAD == "0001", "This is not 0.1.0. See the docstring."
    for dialect in ("sqlite", "postgresql+psycopg", "mysql+pymysql"):
        (FOLDER / f"{dialect.split('+')[0]}.sql").write_text(migrate.ddl(sa.make_url(f"{dialect}://")).strip() + "\n")
    with tempfile.TemporaryDirectory() as folder:
        url = f"sqlite:///{folder}/flows.db"
        with Recorder(url) as h:
            for scene in (earlier, orders, attempts, signals, events, limits, children, pipelines, traced):
                scene(h)
            report = workers.Report([], [], ["celery", "payments"], True, h.now.timestamp() - 60, 5.0)
            with flows.engine.database.connect() as connection:
                workers.renew(connection, workers.WorkerRow("0" * 32, "celery@shop", h.now, h.now, report))
            save("rows.jsonl", table_rows(f"{folder}/flows.db"))
            save("messages.jsonl", broker_messages(h))
            recorded = {run.id for run in flows.runs(limit=None)}
        shop.effects.clear()
        with Harness(flows, url, now=h.now) as later:
            outcomes = shop.finish(later)
    print("Recorded at", h.now)
    save(
        "outcomes.jsonl",
        (
            {"name": h.names.get(run_id), "id": run_id if run_id in recorded else None, **outcome}
            for run_id, outcome in sorted(outcomes.items())
        ),
    )


if __name__ == "__main__":
    main()
