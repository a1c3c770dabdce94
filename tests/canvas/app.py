"""Plain Celery tasks that note their calls. One worker runs them both as Celery does and durably."""

import json
import os
import time
import zlib
from decimal import Decimal

import redis
from celery import Celery, signals

from orchestrator import Orchestrator
from tests.canvas import generated

QUICK = {"lease": 3, "heartbeat": 0.5, "sweep_interval": 0.25, "resend_after": 1, "max_recoveries": 100}


def build(broker, database, notes_url, settings=None):
    app = Celery("canvases", broker=broker, backend=broker, set_as_current=False)
    app.conf.broker_transport_options = {"polling_interval": 0.05}
    notes = redis.Redis.from_url(notes_url, decode_responses=True)

    def note(case, *call):
        notes.rpush(f"calls/{case}", json.dumps(call))

    @app.task(name="work", bind=True, shared=False)
    def work(self, *args, case, label, does=None, replacement=None):
        note(case, label, args, self.request.retries)
        time.sleep(float(os.environ.get("TASK_SECONDS", 0)))
        if does == "fail":
            raise ValueError(label)
        if does == "retry" and not self.request.retries:
            raise self.retry(countdown=0)
        if replacement:
            return self.replace(generated.build(app, replacement, case))
        return f"{label}:{zlib.crc32(json.dumps(args).encode())}"

    @app.task(name="each", shared=False)
    def each(items):
        note(*items[0])
        return items[0][2]

    @app.task(name="hear", shared=False)
    def hear(request, exc, traceback, *, case, label):
        note(case, label, type(exc).__name__)

    @app.task(name="hear_id", shared=False)
    def hear_id(task_id, *, case, label):
        note(case, label, "id")

    @app.task(name="add", shared=False)
    def add(*numbers):
        return sum(sum(number) if isinstance(number, list) else Decimal(number) for number in numbers)

    @app.task(name="gate", bind=True, shared=False, track_started=True)
    def gate(self, *args, name):
        notes.blpop(name, 60)
        return name

    return (Orchestrator(app, database, **settings or {}) if database else app), notes


if "NOTES_URL" in os.environ:
    made, notes = build(
        os.environ["CELERY_BROKER_URL"],
        None if "OTHER_SERVICE" in os.environ else os.environ["ORCHESTRATOR_DATABASE"],
        os.environ["NOTES_URL"],
        QUICK if "QUICK" in os.environ else None,
    )
    app = getattr(made, "app", made)
    app.set_default()
    # A task is sent before the one that sends it has ended, so these are equal only when plain Celery is idle.
    signals.before_task_publish.connect(lambda **_: notes.incr("sent"), weak=False)
    signals.task_postrun.connect(lambda **_: notes.incr("ended"), weak=False)

    if "OTHER_SERVICE" in os.environ:

        @app.task(name="theirs")
        def theirs(number):
            return 100 / number
