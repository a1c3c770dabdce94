"""One application whose tasks run both as plain canvases and as durable ones."""

import os

from celery import Celery

from benchmarks.apps.stamps import Stamps
from orchestrator import Orchestrator


def build(broker, database, backend):
    app = Celery("canvases", broker=broker, backend=broker if backend else None, set_as_current=False)
    app.conf.task_ignore_result = not backend
    stamps = Stamps(broker)

    @app.task(name="work", shared=False)
    def work(last=False):
        if last:
            stamps.stamp()

    return Orchestrator(app, database)


if "BENCHMARK_WORKER" in os.environ:
    _urls = os.environ["CELERY_BROKER_URL"], os.environ["ORCHESTRATOR_DATABASE"]
    app = build(*_urls, os.environ["BENCHMARK_WORKER"] == "backend").app
