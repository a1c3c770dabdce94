"""A client and workers of `app.py`, with a Redis apart from the broker for the tasks' notes."""

from collections import Counter
from contextlib import ExitStack, contextmanager

from celery import signals

from tests import rig
from tests.canvas import app as tasks

FAILED = "failed"


class Site(rig.Setup):
    def __init__(self, broker, notes, database_url, env):
        self.server = broker
        self.flows, self.notes = tasks.build(broker.url, database_url, notes.url)
        super().__init__("tests.canvas.app", broker, database_url, env={"NOTES_URL": notes.url, **env})
        self.celery = self.flows.app
        self.flows.migrate()

    def send_plainly(self, canvases):
        def count(**_):
            self.notes.incr("sent")

        signals.before_task_publish.connect(count)
        try:
            return [canvas.apply_async(("in",)).as_tuple() for canvas in canvases]
        finally:
            signals.before_task_publish.disconnect(count)

    def wait_for_plain_tasks(self):
        rig.eventually(lambda: len(set(self.notes.mget("sent", "ended"))) == 1, 900, interval=0.1)

    def wait_for_runs(self):
        live = ["ready", "running", "waiting"]
        rig.eventually(lambda: not self.flows.runs(status=live, limit=1), 900, interval=0.2)

    def calls(self, case):
        return Counter(self.notes.lrange(f"calls/{case}", 0, -1))

    def outcome(self, saved):
        """The value in the result backend of a result that `as_tuple` has saved, or `FAILED` if it has none."""
        (task_id, _), members = saved
        if members is not None:
            values = [self.outcome(member) for member in members]
            return FAILED if FAILED in values else values
        found = self.celery.backend.get_task_meta(task_id)
        return found["result"] if found["status"] == "SUCCESS" else FAILED


@contextmanager
def open_site(**env):
    with ExitStack() as stack:
        broker, notes = (stack.enter_context(rig.RedisServer()) for _ in range(2))
        site = Site(broker, notes, stack.enter_context(rig.postgres_database()), env)
        # Each result that is collected later would wait for a Redis that has stopped, to unsubscribe.
        stack.callback(setattr, site.celery.backend.result_consumer, "cancel_for", lambda task_id: None)
        stack.callback(site.flows.engine.database.close)
        stack.callback(site.flows.engine.environment.sender.close)
        yield stack.enter_context(site)
