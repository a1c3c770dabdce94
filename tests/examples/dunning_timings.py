"""Plays many dunning runs on real workers, with payments, cancellations, cards, pauses and kills at random times.

PostgreSQL is the witness, and no clock is compared. A publisher writes a row of `stops` in its event's transaction. As
a claim commits, a trigger notes whether that row is visible. The provider notes the Celery task that calls it.

A run's times count from one of its claims, and kills come every so many runs, so a slow machine tries no less.
"""

import os
import random
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from datetime import date, timedelta
from functools import partial

import psycopg
import sqlalchemy as sa
from sqlalchemy.orm import Session

from examples.dunning import NEW_CARD, PAID, UNSUBSCRIBED, Card, Dunning
from orchestrator import InvalidTransition
from tests.rig.waiting import PATIENCE, eventually

AT_ONCE = 20
QUICK_RECOVERY = {
    "ORCHESTRATOR_LEASE": "2",
    "ORCHESTRATOR_HEARTBEAT": "0.4",
    "ORCHESTRATOR_SWEEP_INTERVAL": "0.5",
    "ORCHESTRATOR_RESEND_AFTER": "1",
    "ORCHESTRATOR_MAX_RECOVERIES": "100",
}

WITNESS = """
    CREATE TABLE stops (invoice int PRIMARY KEY, ending text, left_unrouted bool);
    CREATE TABLE claims (task text, invoice int, after_stop bool);
    CREATE TABLE charges (invoice int, task text, key text, token text, after_stop bool);
    CREATE INDEX ON charges (invoice);

    CREATE FUNCTION note_claim() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        INSERT INTO claims VALUES (
            coalesce(NEW.attempt_task_id, NEW.task_id),
            NEW.run_key::int,
            EXISTS (SELECT FROM stops WHERE invoice = NEW.run_key::int)
        );
        PERFORM pg_notify('claims', NEW.run_key);
        RETURN NULL;
    END $$;

    CREATE CONSTRAINT TRIGGER note_claim AFTER UPDATE ON orchestrator_runs INITIALLY DEFERRED FOR EACH ROW
    WHEN (NEW.status = 'running' AND (
        OLD.status <> 'running'
        OR coalesce(NEW.attempt_task_id, NEW.task_id) <> coalesce(OLD.attempt_task_id, OLD.task_id)
    ))
    EXECUTE FUNCTION note_claim()
"""

# Each of these counts a fault.
FAULTS = {
    "charges by an attempt claimed after the stop": "charges JOIN claims USING (task, invoice) WHERE claims.after_stop",
    "charges without exactly one claim": """
        charges WHERE (SELECT count(*) FROM claims WHERE claims.task = charges.task) <> 1""",
    "keys sent with two cards": "(SELECT key FROM charges GROUP BY key HAVING count(DISTINCT token) > 1) AS keys",
    "runs with the wrong ending": "orchestrator_runs JOIN stops ON invoice = run_key::int WHERE status <> ending",
}
# And each of these shows that the play reached what it is meant to try.
REACHED = {
    "payments": "stops WHERE ending = 'finished'",
    "cancellations": "stops WHERE ending = 'cancelled'",
    "stops left unrouted": "stops WHERE left_unrouted",
    "charges": "charges",
    "runs that made a charge": "(SELECT DISTINCT invoice FROM charges) AS invoices",
    "claims after the stop": "claims WHERE after_stop",
    "crashed attempts": "orchestrator_history WHERE outcome = 'crashed'",
    "pauses": "orchestrator_history WHERE kind = 'operator' AND outcome = 'paused'",
}
ALLOWED = {"charges by the attempt that was running at the stop": "charges WHERE after_stop"}


def later(seconds, action):
    time.sleep(seconds)
    action()


def card(token):
    return Card(token=token, last4="0002", expires=date(2099, 1, 31))


class Timings:
    def __init__(self, flows, database, workers, seed):
        self.flows, self.database, self.workers, self.seed = flows, database, workers, seed
        self.claims, self.claimed = Counter(), threading.Condition()
        self.kills, self.killing = Counter(), threading.Lock()
        self.actors = ThreadPoolExecutor(3 * AT_ONCE)

    def play(self, runs):
        """Returns once every run has ended."""
        with self.database.begin() as connection:
            connection.exec_driver_sql(WITNESS)
        url = self.database.url.set(drivername="postgresql").render_as_string(hide_password=False)
        with (
            psycopg.connect(url, autocommit=True) as listener,
            self.actors,
            ThreadPoolExecutor(AT_ONCE) as players,
        ):
            listener.execute("LISTEN claims")
            playing = [players.submit(self.play_run, invoice) for invoice in range(runs)]
            try:
                while playing:
                    for notice in listener.notifies(timeout=0.2):
                        with self.claimed:
                            self.claims[int(notice.payload)] += 1
                            self.claimed.notify_all()
                    done, playing = wait(playing, timeout=0)
                    for play in done:
                        play.result()
            finally:
                players.shutdown(cancel_futures=True)
        live = {"live": "orchestrator_runs WHERE ended_at IS NULL"}
        eventually(lambda: self.count(live), until=lambda found: not found["live"], interval=0.2)

    def count(self, queries):
        with self.database.connect() as connection:
            return {name: connection.scalar(sa.text(f"SELECT count(*) FROM {rows}")) for name, rows in queries.items()}

    def wait_for_claims(self, invoice, count):
        with self.claimed:
            assert self.claimed.wait_for(lambda: self.claims[invoice] >= count, PATIENCE), f"run {invoice} is stuck"

    def play_run(self, invoice):
        luck = random.Random(f"{self.seed} {invoice}")
        uniform, chance = luck.uniform, luck.random
        # No card pays and the last wait is long, so only its stop can end a run.
        waits = [timedelta(seconds=uniform(0, 0.3)) for _ in range(30)] + [timedelta(days=1)]
        flow = Dunning(subscription=invoice, invoice=invoice, cents=900, card=card("tok_first"), waits=waits)
        # Most stops commit within moments of a claim, where a mistake would show.
        after = uniform(0, luck.choice([0.005, 0.03, 0.4]))
        stop = partial(self.stop, invoice, pays=chance() < 0.8, after=after, dies=chance() < 0.3)
        if chance() < 0.05:  # the stop races the start
            stopping = self.actors.submit(stop, claims=0)
            self.flows.start(flow, key=invoice)
            stopping.result()
        else:
            run_id, claims = self.flows.start(flow, key=invoice).id, luck.choice([1, 2, 3, 3, 5])
            self.wait_for_claims(invoice, claims - 1)
            plan = [(0, partial(stop, claims=claims))]
            if chance() < 0.3:
                plan.append((uniform(0, 0.4), partial(self.act, self.flows.signal, run_id, NEW_CARD, card("tok_new"))))
            if chance() < 0.4:
                plan.append((uniform(0, 0.4), partial(self.pause, run_id, uniform(0, 0.4))))
            for action in [self.actors.submit(later, *entry) for entry in plan]:
                action.result()
        with self.killing:
            if invoice % 100 == 20:
                self.kill_worker(self.workers[invoice // 100 % len(self.workers)])
            elif invoice % 20 == 10:
                self.kill_process(luck)

    def pause(self, run_id, seconds):
        self.act(self.flows.pause, run_id)
        time.sleep(seconds)
        self.act(self.flows.resume, run_id)

    def act(self, action, run_id, *arguments):
        try:
            action(run_id, *arguments)
        except InvalidTransition:
            if not self.flows.get(run_id).status.ended:
                raise

    def stop(self, invoice, pays, claims, after, dies):
        """Publish, and commit `after` seconds after the run has been claimed that many times."""
        with Session(self.database) as session:
            row = {"invoice": invoice, "ending": "finished" if pays else "cancelled", "dies": dies}
            session.execute(sa.text("INSERT INTO stops VALUES (:invoice, :ending, :dies)"), row)
            self.flows.publish(PAID if pays else UNSUBSCRIBED, key=invoice, session=session)
            self.wait_for_claims(invoice, claims)
            time.sleep(after)
            if dies:
                # All that the database sees of a process that dies after its COMMIT. Nothing routes the event.
                session.connection().connection.dbapi_connection.commit()
                session.invalidate()
            else:
                session.commit()

    def kill_process(self, luck):
        pool = [child for worker in self.workers if worker.container.ready() for child in worker.children()]
        if pool:
            with suppress(ProcessLookupError):  # the provider kills some, too
                os.kill(luck.choice(pool), signal.SIGKILL)
                self.kills["pool processes killed"] += 1

    def kill_worker(self, worker):
        worker.kill()
        worker.start(wait=False)
        self.kills["workers killed"] += 1
