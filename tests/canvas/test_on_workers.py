"""Callers' `AsyncResult` code, Flower's events and another service's tasks, with real workers."""

import subprocess
import sys
import threading
from decimal import Decimal

import pytest
from celery import chord, group
from celery.exceptions import TaskRevokedError

from tests import rig
from tests.canvas.site import FAILED, open_site

# It has Celery alone, and only the ids.
_CALLER = """
import sys
from celery import Celery
app = Celery(backend=sys.argv[1], broker=sys.argv[1])
body, header = app.AsyncResult(sys.argv[2]), app.GroupResult.restore(sys.argv[3], app=app)
print(repr(body.get(30)), body.state, header.completed_count(), header.join(30), body.children)
"""


@pytest.fixture(scope="module")
def site():
    with open_site() as site:
        site.start_worker(args=["--task-events"], queues=["celery"])
        yield site


def test_results_are_read_from_another_process(site):
    add = site.celery.tasks["add"]
    result = site.flows.durable(add.s(Decimal("0.5")) | group(add.s(1), add.s(2)) | add.s()).delay(1)
    result.parent.save()
    command = [sys.executable, "-c", _CALLER, site.server.url, result.id, result.parent.id]

    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert printed == "Decimal('6.0') SUCCESS 2 [Decimal('2.5'), Decimal('3.5')] []\n"
    assert result.parent.parent.children == [result.parent.id]


@pytest.mark.parametrize("ended", [False, True])
def test_the_callers_own_group_result_waits_for_its_members(site, ended):
    add = site.celery.tasks["add"]
    flat, nested, failing = results = [
        site.flows.durable(canvas).delay()
        for canvas in (
            group(add.s(1), add.s(2).set(countdown=0.2)),
            group(add.s(1), add.s(1) | group(add.s(1), add.s(2))),
            add.s(None) | group(add.s(1), add.s(2)),
        )
    ]
    if ended:
        rig.eventually(lambda: all(site.outcome(each.as_tuple()) != FAILED for each in results[:2]))

    assert (flat.get(30), nested.get(30)) == ([1, 2], [1, [2, 3]])
    with pytest.raises(TypeError, match="NoneType"):
        failing.get(30)


def test_get_raises_the_error_of_a_headers_task(site):
    add = site.celery.tasks["add"]
    result = site.flows.durable(chord([add.s(1), add.s(None)], add.s())).delay()
    with pytest.raises(TypeError, match="NoneType"):
        result.get(30)


def test_a_revoked_task_does_not_run_even_if_it_would_be_handed_off(site):
    add, gate = site.celery.tasks["add"], site.celery.tasks["gate"]
    result = site.flows.durable(gate.s(name="revoke") | add.si(1) | add.s(2) | add.s(3)).delay()
    rig.eventually(lambda: result.parent.parent.parent.state == "STARTED")
    result.parent.revoke(wait=True, timeout=0.1)
    site.workers[0].wait_for_log(f"flagged as revoked: {result.parent.id}")
    site.notes.rpush("revoke", 1)

    rig.eventually(result.ready)
    with pytest.raises(TaskRevokedError):
        result.get(30)
    run = site.flows.get(result.run_id)
    assert (run.status, run.reason, result.parent.parent.result) == (
        "cancelled",
        "add was revoked, so nothing follows it.",
        1,
    )


def test_monitors_see_each_task_under_its_own_name_and_id(site):
    state, add, listening = site.celery.events.State(), site.celery.tasks["add"], threading.Event()
    with site.celery.connection() as connection:
        receiver = site.celery.events.Receiver(connection, handlers={"*": state.event})
        receiver.on_iteration = listening.set
        thread = threading.Thread(target=receiver.capture, kwargs={"wakeup": False})
        thread.start()
        try:
            assert listening.wait(30)
            site.celery.conf.task_send_sent_event = True
            result = site.flows.durable(add.s(1) | group(add.s(2), add.s(3)) | add.s(None)).delay()
            expected = {each.id: ("add", "SUCCESS") for each in (result.parent.parent, *result.parent)}
            expected[result.id] = ("add", "FAILURE")
            rig.eventually(
                lambda: {task.id: (task.name, task.state) for task in list(state.tasks.values())},
                20,
                until=lambda seen: seen == expected,
                ignoring=RuntimeError,
            )
        finally:
            receiver.should_stop = True
            thread.join()


def test_another_services_task_is_sent_once_and_its_loss_pauses_the_run(site):
    flows, add = site.flows, site.celery.tasks["add"]
    theirs = site.celery.signature("theirs", queue="other")
    run_id = flows.durable(add.s(4) | theirs | add.si(7)).delay().run_id
    rig.eventually(
        lambda: flows.get(run_id).reason or "", until=lambda reason: "Waiting for the result of theirs" in reason
    )
    site.server.flush()
    rig.eventually(lambda: flows.get(run_id).status == "paused")
    assert "The broker has lost its messages" in flows.get(run_id).reason

    site.start_worker(env={"OTHER_SERVICE": "1"}, queues=["other"], pool="solo")
    flows.resume(run_id)
    good, bad = (flows.durable(theirs | add.s(1)).delay(number) for number in (4, 0))
    assert (flows.result(run_id, 60), good.get(60)) == ("7", 26)
    rig.eventually(bad.failed)
    assert flows.get(bad.run_id).error_type == "ZeroDivisionError"
    assert site.server.client.keys("orchestrator.sent.*") == []
