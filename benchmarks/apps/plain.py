"""A bare Celery application, and the cheapest chain that there is: only a chord's header stores results."""

import os
import time

from celery import Celery

from benchmarks.apps.stamps import Stamps


def build(broker, chords=False):
    app, stamps = (
        Celery("plain", broker=broker, backend=broker if chords else None, set_as_current=False),
        Stamps(broker),
    )
    app.conf.task_ignore_result = not chords

    @app.task(name="work", shared=False)
    def work(io, last):
        if io:
            time.sleep(io)
        if last:
            stamps.stamp()

    return app


if "BENCHMARK_WORKER" in os.environ:
    app = build(os.environ["CELERY_BROKER_URL"], os.environ["BENCHMARK_WORKER"] == "chords")
