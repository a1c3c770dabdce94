"""Celery signatures as children."""

import contextlib
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from functools import partial
from http import HTTPStatus
from zoneinfo import ZoneInfo

import pytest
from celery import chain, group, signals
from celery.exceptions import Ignore, Reject, SoftTimeLimitExceeded
from kombu import Exchange, Queue

from orchestrator import Flow, step
from orchestrator.errors import RunFailed


@pytest.fixture
def spawn(flows):
    """Start a run that spawns these signatures, and finishes with their results."""
    given = []

    @flows.register
    class Parent(Flow):
        on_error: str

        @step
        def fan(self, ctx):
            return ctx.spawn(given.pop(), on_error=self.on_error)

        @step
        def join(self, ctx):
            return ctx.finish(ctx.results)

    def start(*signatures, on_error="fail"):
        given.append(signatures)
        return flows.start(Parent(on_error=on_error)).id

    return start


@pytest.fixture
def task(app):
    def register(function, **options):
        function.__name__ = function.__name__.strip("<>") + "_task"  # Celery cannot compile a lambda's name
        return app.task(function, shared=False, **options)

    return lambda **options: partial(register, **options)


@pytest.fixture
def add(task):
    @task(name="add")
    def add(a, b):
        return a + b

    return add


def test_results_come_back_in_order_without_a_result_backend(flows, each, spawn, add):
    run = spawn(*group(add.s(n, b=10) for n in range(3)).tasks)
    each.drain()

    assert flows.result(run) == [10, 11, 12]


def test_the_task_gets_the_arguments_that_a_broker_would_give_it(flows, h, spawn, task):
    seen = []

    @task(bind=True)
    def look(self, *args):
        seen.extend([args, self.request.id, self.request.root_id, self.request.parent_id, self.request.hostname])

    run = spawn(look.s(Decimal("1.10"), h.now, (1, 2)))
    h.drain()

    assert seen == [(Decimal("1.10"), h.now, [1, 2]), flows.runs(parent=run)[0].id, run, run, "harness"]
    assert flows.result(run) == [None]


@pytest.mark.filterwarnings("ignore::celery.exceptions.CDeprecationWarning")
def test_the_message_takes_the_tasks_name_route_priority_and_time_limit(app, h, spawn, task):
    app.conf.task_routes = {"routed": {"queue": "by-route"}}
    routed = task(name="routed", soft_time_limit=5, time_limit=9)(lambda: None)
    own = task(name="own", queue="by-task", priority=4)(lambda: None)
    spawn(routed.s(), own.s(), own.s().set(queue="by-call", time_limit=7))
    h.tick()

    assert [(message.label, message.queue, message.priority, message.timeout) for message in h.messages] == [
        ("routed", "by-route", None, 5),
        ("own", "by-task", 4, None),
        ("own", "by-call", 4, 7),
    ]


def test_countdown_and_eta_delay_the_task(app, h, spawn, task):
    app.conf.timezone = "Europe/Paris"
    began, started = h.now, {}
    note = task()(lambda name: started.update({name: (h.now - began).total_seconds()}))
    in_utc = (began + timedelta(hours=2)).replace(tzinfo=None)
    spawn(
        note.s("countdown").set(countdown=600),
        note.s("aware").set(eta=began + timedelta(hours=1)),
        note.s("naive").set(eta=in_utc),
        note.s("past").set(countdown=-5),
    )
    h.advance(timedelta(hours=4))

    assert started == {"past": 0, "countdown": 600, "aware": 3600, "naive": 7200}


@pytest.mark.parametrize("throw", [True, False])
def test_retry_waits_in_sql_and_may_change_the_arguments(flows, h, spawn, task, throw):
    began, calls = h.now, []

    @task(bind=True)
    def flaky(self, n):
        calls.append((n, self.request.retries, (h.now - began).total_seconds()))
        return n if n == 3 else self.retry(args=[n + 1], countdown=3600, throw=throw)

    run = spawn(flaky.s(1))
    h.drain()
    assert h.messages == []

    assert h.speedrun(run).result == [3]
    assert calls == [(1, 0, 0), (2, 1, 3600), (3, 2, 7200)]


def test_retry_takes_an_eta(flows, h, spawn, task):
    @task(bind=True)
    def later(self):
        raise self.retry(eta=(datetime.now(UTC) + timedelta(days=1)).replace(tzinfo=None))

    run = spawn(later.s())
    h.drain()

    assert timedelta(hours=23) < flows.runs(parent=run)[0].due_at - h.now <= timedelta(days=1)


def test_autoretry_gives_up_after_the_tasks_own_max_retries(flows, h, spawn, task):
    began, times = h.now, []

    @task(name="down", autoretry_for=(ConnectionError,), max_retries=2, retry_backoff=10, retry_jitter=False)
    def down():
        times.append((h.now - began).total_seconds())
        raise ConnectionError("no route")

    run = spawn(down.s())
    h.speedrun(run)

    assert times == [0, 10, 30]
    with pytest.raises(RunFailed, match=r"Child 0 \(down.*ConnectionError: no route"):
        flows.result(run)


def test_an_error_or_reject_fails_the_child_at_once_and_ignore_gives_none(flows, h, spawn, task, add):
    @task()
    def ignored():
        raise Ignore

    @task()
    def rejected():
        raise Reject("unfit")

    run = spawn(add.s(1, "a"), ignored.s(), rejected.s(), on_error="collect")
    h.drain()

    failed, skipped, refused = flows.result(run)
    assert "Reject" in refused["error"]
    assert not failed["ok"]
    assert "TypeError" in failed["error"]
    assert skipped == {"ok": True, "value": None, "error": None}


def test_a_crash_runs_the_task_again_with_the_same_id_and_spends_no_retry(flows, h, spawn, task):
    calls = []
    once = task(bind=True, max_retries=0)(lambda self: calls.append((self.request.id, self.request.retries)))
    run = spawn(once.s())
    h.tick()
    h.crash_next_step()

    assert h.speedrun(run).status == "finished"
    assert calls == [(flows.runs(parent=run)[0].id, 0)] * 2


@pytest.mark.parametrize(
    ("takes", "then", "outcome"),
    [(11, "return", "partial"), (11, "retry", "whole"), (11, "raise", None), (14, "return", None)],
)
def test_a_task_may_handle_its_soft_limit_but_not_its_hard_one(flows, h, spawn, task, takes, then, outcome):
    @task(bind=True, soft_time_limit=10, time_limit=13)
    def slow(self):
        if self.request.retries:
            return "whole"
        h.jump(takes)
        if then == "retry":
            raise self.retry(countdown=1)
        if then == "raise":
            raise SoftTimeLimitExceeded
        return "partial"

    run = spawn(slow.s(), on_error="collect")
    (result,) = h.speedrun(run).result

    assert result["value"] == outcome
    assert outcome or "StepTimeout" in result["error"]


@pytest.mark.parametrize(
    ("rate_limit", "expected"),
    [
        ("2/m", [0, 30, 60, 90, 120]),
        ("3601/h", [0, 1, 2, 3, 4]),
        ("90/m", [0, 0, 0, 2, 2]),
        ("0.5/s", [0, 2, 4, 6, 8]),
        (2, [0, 0, 1, 1, 2]),
        (None, [0] * 5),
    ],
)
def test_a_tasks_rate_limit_is_kept_and_slows_no_other_task(flows, h, spawn, task, rate_limit, expected):
    began, times = h.now, {"a": [], "b": []}

    def note(name):
        times[name].append((h.now - began).total_seconds())

    a, b = (task(name=name, rate_limit=rate_limit)(note) for name in "ab")
    assert h.speedrun(spawn(*[a.s("a")] * 5, b.s("b"))).status == "finished"

    assert times == {"a": expected, "b": [0]}


def test_the_tasks_handlers_and_signals_run(h, spawn, task):
    heard = []

    def prerun(sender, **_):
        if sender.name != "orchestrator.step":
            heard.append(f"prerun {sender.name}")

    noisy = task(name="noisy", on_success=lambda self, value, *_: heard.append(f"success {value}"))(lambda: 7)
    signals.task_prerun.connect(prerun)
    try:
        spawn(noisy.s())
        h.drain()
    finally:
        signals.task_prerun.disconnect(prerun)

    assert heard == ["prerun noisy", "success 7"]


def test_a_task_that_this_worker_lacks_waits_for_one_that_has_it(flows, app, h, spawn, task):
    run = spawn(app.signature("elsewhere", args=[2]))
    h.advance(5)
    assert "does not have the task 'elsewhere'" in flows.runs(parent=run)[0].reason

    task(name="elsewhere")(lambda n: n * 2)
    assert h.speedrun(run).result == [4]


def test_a_value_that_is_not_json_pauses_the_child_and_says_so(flows, h, spawn, task):
    run = spawn(task()(lambda: object()).s())
    h.drain()

    assert "cannot be saved as JSON" in flows.runs(parent=run, status="paused")[0].reason


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda add: chain(add.s(1), add.s(3)), "missing 1 required"),
        (lambda add: add.s(object(), 2), "not JSON serializable"),
        (lambda add: add.s(1), "missing 1 required"),
    ],
)
def test_what_cannot_be_one_child_is_refused_before_any_child_starts(flows, h, spawn, add, make, complaint):
    run = spawn(add.s(1, 2), make(add))
    h.drain()

    assert complaint in flows.get(run).reason
    assert flows.runs(parent=run) == []


def test_a_failed_task_with_a_rate_limit_can_be_restarted(flows, h, spawn, task):
    outcomes = [1, 0]
    parent = spawn(task(name="divide", rate_limit="2/m")(lambda: 1 / outcomes.pop()).s())
    h.drain()
    (failed,) = flows.runs(parent=parent, status="failed")
    again = flows.restart(failed.id)
    h.advance(60)
    assert flows.get(again.id).result == 1


@pytest.mark.parametrize("then", ["returns", "ignores", "raises", "swallows"])
def test_a_retry_happens_whatever_the_task_does_after_asking_for_it(flows, h, spawn, task, then):
    @task(bind=True)
    def flaky(self):
        if self.request.retries:
            return "second"
        with contextlib.suppress(Exception):
            self.retry(countdown=60, throw=then == "swallows")
        if then == "ignores":
            raise Ignore
        if then == "raises":
            raise ConnectionError
        return "first"

    assert h.speedrun(spawn(flaky.s())).result == ["second"]


def test_replace_runs_the_replacement_and_still_works_outside_flows(flows, h, spawn, task):
    calls = []
    charge = task(name="charge")(lambda: calls.append("charge"))

    @task(name="delegate", bind=True, autoretry_for=(Exception,))
    def delegate(self):
        calls.append("delegate")
        return self.replace(charge.s())

    run = spawn(delegate.s())
    h.advance(3600)

    assert (flows.result(run), calls) == ([None], ["delegate", "charge"])
    delegate.apply()
    assert calls == ["delegate", "charge"] * 2


CHANGED_BY_JSON = [
    ({1: 500}, "a key of type int would arrive as str"),
    ({"a": [(1, 2)]}, "a value of type tuple would arrive as list"),
    (HTTPStatus.OK, "a value of type HTTPStatus would arrive as int"),
]


@pytest.mark.parametrize(
    ("value", "complaint"),
    [*CHANGED_BY_JSON, (datetime(2031, 1, 1, tzinfo=ZoneInfo("Europe/Berlin")), "would lose its time zone")],
)
def test_with_pickle_an_argument_that_json_would_change_is_refused(flows, app, h, spawn, task, value, complaint):
    app.conf.task_serializer = "pickle"
    run = spawn(task()(lambda value: None).s(value=value))
    h.drain()

    assert complaint in flows.get(run).reason
    assert flows.runs(parent=run) == []


@pytest.mark.parametrize(("value", "complaint"), [*CHANGED_BY_JSON, (Decimal(1), "Decimal is not JSON")])
@pytest.mark.parametrize("setting", ["task_serializer", "result_serializer"])
def test_with_pickle_a_result_that_json_would_change_is_refused(flows, app, h, spawn, task, setting, value, complaint):
    app.conf[setting] = "pickle"
    run = spawn(task()(lambda: value).s())
    h.drain()

    assert complaint in flows.runs(parent=run, status="paused")[0].reason


def test_with_pickle_what_json_keeps_passes_and_a_retrys_arguments_are_checked(flows, h, spawn, task):
    given, seen = {"a": [Decimal("1.10"), h.now, b"\xff", None, 1.5]}, []

    @task(bind=True, serializer="pickle")
    def again(self, value):
        seen.append(value)
        raise self.retry(args=[{1: 500}])

    run = spawn(again.s(given))
    h.drain()

    assert seen == [given]
    assert "cannot be retried" in flows.runs(parent=run, status="paused")[0].reason


def test_a_result_whose_keys_would_merge_is_refused(flows, h, spawn, task):
    run = spawn(task()(lambda: {1: 500, "1": 7}).s())
    h.drain()

    assert "two keys of a dict would become the same text" in flows.runs(parent=run, status="paused")[0].reason


@pytest.fixture
def exchanges(app):
    media, feeds = Exchange("media"), Exchange("feeds", "topic")
    app.conf.task_queues = [
        Queue("celery"),
        Queue("videos", media, "video"),
        Queue("imports", feeds, "feed.#"),
        Queue("audit", feeds, "*.deleted"),
    ]


@pytest.mark.usefixtures("exchanges")
@pytest.mark.filterwarnings("ignore::celery.exceptions.CDeprecationWarning")
def test_an_exchange_and_a_routing_key_lead_to_their_queue(app, h, spawn, task):
    app.conf.task_routes = {"routed": {"exchange": "media", "routing_key": "video"}}
    routed = task(name="routed")(lambda: None)
    own = task(name="own", exchange="feeds", routing_key="feed.rss.new")(lambda: None)
    plain = task(name="plain")(lambda: None)
    spawn(routed.s(), own.s(), plain.s().set(exchange="feeds", routing_key="user.deleted"), plain.s())
    h.tick()

    assert [message.queue for message in h.messages] == ["videos", "imports", "audit", "celery"]


@pytest.mark.usefixtures("exchanges")
@pytest.mark.parametrize(
    ("key", "complaint"), [("other", "no queue in task_queues"), ("feed.deleted", "imports, audit")]
)
def test_a_route_to_no_queue_or_to_several_is_refused(flows, h, spawn, add, key, complaint):
    run = spawn(add.s(1, 2).set(exchange="feeds", routing_key=key))
    h.drain()

    assert complaint in flows.get(run).reason


def test_a_failure_sends_task_failure_once_from_the_task(h, spawn, task):
    heard = []

    def note(sender, exception, **_):
        heard.append((sender.name, type(exception)))

    signals.task_failure.connect(note)
    try:
        h.speedrun(spawn(task(name="divide")(lambda: 1 / 0).s()))
    finally:
        signals.task_failure.disconnect(note)

    assert heard == [("divide", ZeroDivisionError)]


def test_a_header_may_have_any_name(flows, h, spawn, task):
    look = task(bind=True)(lambda self: self.request.headers)
    given = {"name": "a", "queue": "b", "app": "c"}

    assert h.speedrun(spawn(look.s().set(headers=given))).result == [given]


@pytest.mark.parametrize("crashes", [False, True])
def test_a_restart_keeps_a_tasks_id_and_gives_it_its_retries_again(flows, h, spawn, task, crashes):
    calls = []

    @task(bind=True, autoretry_for=(ConnectionError,), max_retries=2)
    def down(self):
        calls.append((self.request.id, self.request.retries))
        raise ConnectionError

    parent = h.speedrun(spawn(down.s()))
    again = flows.restart(parent.id)
    h.tick()
    if crashes:
        h.crash_next_step()
    h.speedrun(again.id)

    (first,) = flows.runs(parent=parent.id)
    assert calls == [(first.id, retries) for retries in [0, 1, 2, *[0] * crashes, 0, 1, 2]]
