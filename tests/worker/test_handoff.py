"""Which attempts a worker goes on to without a message, and that each is still a Celery task."""

import pytest
from celery import signals

from orchestrator import Flow, Limit, step
from orchestrator.worker import handoff


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    monkeypatch.setattr(handoff, "BUDGET", 60)


@pytest.mark.parametrize(
    ("first", "second", "messages"),
    [
        ({}, {}, 1),
        ({"timeout": 3600}, {"timeout": 3600}, 1),
        ({"limit": Limit(concurrency=1, name="one")}, {"limit": Limit(concurrency=1, name="one")}, 1),
        ({}, {"timeout": 3600}, 2),
        ({"timeout": 3600}, {}, 2),
        ({"timeout": 3600}, {"timeout": 7200}, 2),
        ({}, {"queue": "other"}, 2),
    ],
)
def test_an_attempt_is_handed_off_if_its_message_has_the_right_queue_and_time_limit(flows, h, first, second, messages):
    @flows.register
    class Two(Flow, express=True):
        @step(**first)
        def one(self, ctx): ...

        @step(**second)
        def two(self, ctx): ...

    run = flows.start(Two())
    assert (h.drain(), flows.get(run.id).status) == (messages, "finished")


def test_each_attempt_is_a_task_that_ends_before_the_next_begins(flows, h, calls):
    @flows.register
    class Two(Flow, express=True):
        @step
        def one(self, ctx): ...

        @step
        def two(self, ctx):
            raise ValueError("no")

    def before(task, task_id, **_):
        calls.append(("prerun", task.request.shadow, task_id))

    def after(task, task_id, state, **_):
        calls.append((state, task.request.shadow, task_id))

    run = flows.start(Two())
    signals.task_prerun.connect(before)
    signals.task_postrun.connect(after)
    try:
        assert h.drain() == 1
    finally:
        signals.task_prerun.disconnect(before)
        signals.task_postrun.disconnect(after)
    one, two = (entry.task_id for entry in flows.history(run.id)[:2])
    assert one != two
    assert calls == [
        ("prerun", "Two.one", one),
        ("SUCCESS", "Two.one", one),
        ("prerun", "Two.two", two),
        ("RETRY", "Two.two", two),
    ]
    assert [str(error) for error in h.errors] == ["no"]


def test_past_its_budget_a_worker_sends_a_message(flows, h, monkeypatch):
    @flows.register
    class Two(Flow, express=True):
        @step
        def one(self, ctx):
            monkeypatch.setattr(handoff, "BUDGET", 0)

        @step
        def two(self, ctx): ...

    flows.start(Two())
    assert h.drain() == 2
