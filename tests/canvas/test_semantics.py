"""What a canvas does on the engine, under the harness."""

import copy
import uuid
from datetime import timedelta
from decimal import Decimal
from typing import Annotated

import pytest
from celery import Celery, Task, chain, chord, group
from celery.exceptions import ChordError, Ignore, Reject, TaskRevokedError, TimeLimitExceeded
from kombu.exceptions import EncodeError

from orchestrator import Flow, InvalidInput, InvalidTransition, Redacted, step
from orchestrator.canvas import state as canvas_state
from orchestrator_tasks.canvas import backend, handles, nodes
from tests.web.console.reader import Reader, section, steps, words

pytestmark = pytest.mark.filterwarnings("ignore::celery.exceptions.CPendingDeprecationWarning")


@pytest.fixture
def app():
    with Celery("canvases", broker="memory://", backend="cache+memory://", set_as_current=False) as app:
        yield app


@pytest.fixture
def task(app):
    def register(function=None, **options):
        if function is None:
            return lambda function: register(function, **options)
        return app.task(function, name=function.__name__, shared=False, **options)

    return register


@pytest.fixture
def broken():
    return {"b"}


@pytest.fixture
def say(task, calls, broken):
    """`say.s("a")` gives "a", or "a(x)" after a result x. It fails if its word is in `broken`."""

    @task
    def say(*args):
        calls.append(args[-1])
        if args[-1] in broken:
            raise KeyError(args[-1])
        return f"{args[-1]}({args[0]})" if args[1:] else args[-1]

    return say


@pytest.fixture
def hear(task, calls):
    @task
    def hear(request, exc, traceback):
        calls.append((request.id, type(exc), bool(traceback)))

    return hear


@pytest.fixture
def run(flows, h):
    return lambda canvas, **options: h.speedrun(flows.start(canvas, **options).id)


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda s: group(s("a")), ["a"]),
        (lambda s: chord([s("a")], s("c")), "c(['a'])"),
        (lambda s: s("x") | group(s("a")) | s("c"), "c(a(x))"),
        (lambda s: group([]), []),
        (lambda s: chord([], s("c")), "c([])"),
        (lambda s: chain(s("x"), group([]), s("c")), "c(x)"),
        (lambda s: chord([s("a"), group(s("x"), s("y"))], s("c")), "c(['a', 'x', 'y'])"),
        (lambda s: group(s("a"), s("c") | group(s("x"), s("y"))), ["a", ["x(c)", "y(c)"]]),
        (lambda s: group([s("c") | group(s("x"), s("y"))]), ["x(c)", "y(c)"]),
        (lambda s: group(s("a"), s("c")) | group(s("x"), s("y")), ["x(['a', 'c'])", "y(['a', 'c'])"]),
        (lambda s: group([s("a"), chain()]), ["a"]),
        (lambda s: chain(), None),
        (lambda s: s("x").type.chunks(iter([("a",), ("c",), ("d",)]), 2) | s("y"), "y([['a', 'c'], ['d']])"),
        (lambda s: s("x") | s("x").type.map(["a", "c"]), ["a", "c"]),
        (lambda s: group(dict(s(word)) for word in "ac"), ["a", "c"]),
    ],
)
def test_shapes(run, say, make, expected):
    ended = run(make(say.s))
    assert (ended.status, ended.result) == ("finished", expected)


def test_a_chain_is_one_run_and_a_chord_adds_one_for_each_member(flows, each, say, rows):
    canvas = say.s("a") | group(say.s("x"), say.s("y")) | say.s("c") | say.s("d")
    before = copy.deepcopy(repr(canvas))
    result = flows.durable(canvas).delay("in")
    each.drain()

    assert result.get() == flows.result(result.run_id) == "d(c(['x(a(in))', 'y(a(in))']))"
    assert (result.parent.parent.completed_count(), result.parent.parent.parent.result) == (2, "a(in)")
    assert result.parent.parent.parent.children == [result.parent.parent.id]
    assert (rows("runs"), rows("inbox"), repr(canvas)) == (3, 0, before)


def test_a_durable_signature_is_still_a_signature(flows, h, say, hear, calls):
    durable = flows.durable(say.s("a") | say.s("c"))
    longer, failing = (
        (durable.clone(("in",)) | say.s("d")).set(task_id="last")(),
        (durable | say.s("b")).on_error(hear.s()),
    )
    frozen = failing.freeze()
    failing.delay()
    body = flows.durable(chord([say.s("x")]))(say.s("y"))
    h.drain()

    assert (longer.id, longer.get(), body.get()) == ("last", "d(c(a(in)))", "y(['x'])")
    assert (frozen.id, KeyError, True) in calls
    with pytest.raises(TypeError, match="Make the whole canvas durable"):
        chord([durable], say.s("y")).delay()


def test_values_keep_their_types_between_tasks_and_are_plain_in_the_run(flows, h, task, calls):
    value = [Decimal("1.10"), h.now, uuid.UUID(int=7), b"\xff", float("inf")]

    @task
    def echo(given):
        calls.append(given)
        return given

    result = flows.durable(echo.s(value) | group(echo.s(), echo.s()) | echo.s()).delay()
    h.drain()

    assert calls == [value] * 3 + [[value, value]] and result.get() == [value, value]
    assert flows.result(result.run_id)[0] == ["1.10", h.now.isoformat(), str(value[2]), "/w==", "Infinity"]


def test_a_result_that_cannot_be_encoded_fails_its_task_only_if_it_is_used(run, task, say):
    @task(ignore_result=True)
    def odd():
        return {1}

    assert run(odd.s() | say.s("a")).error_type == "EncodeError"
    assert run(odd.s() | say.si("a")).result == "a"


def test_the_request_is_that_of_a_worker(flows, h, task):
    seen = []

    @task(bind=True)
    def look(self, *_):
        seen.append(copy.copy(self.request))

    first = look.s().set(task_id="one", headers={"tenant": "acme"})
    canvas = first | group(look.s(), look.s()) | look.s().stamp(batch="june")
    canvas.stamp(batch="june")
    result = flows.durable(canvas).delay()
    h.drain()

    one, left, right, body = seen
    assert (one.id, one.tenant, one.is_eager, len(one.chain), left.get("tenant")) == ("one", "acme", False, 2, None)
    assert [(each.group, each.group_index, each.parent_id) for each in (left, right)] == [
        (result.parent.id, n, "one") for n in (0, 1)
    ]
    assert (body.id, body.chain, bool(left.chord), body.chord) == (result.id, None, True, None)
    assert {(each.root_id, each.stamps["batch"]) for each in seen} == {("one", "june")}
    assert flows.history(result.run_id)[0].task_id == "one"


def test_each_task_has_its_own_route_priority_limit_and_delay(flows, app, h, say):
    app.conf.task_routes = [lambda name, args, *_, **__: {"queue": "routed"} if args and args[-1] == "c" else None]
    first = say.s("a").set(queue="slow", priority=7, time_limit=9)
    flows.start(first | say.s("c").set(countdown=20) | say.s("d").set(eta=h.now + timedelta(seconds=25)))
    sent = []
    while h.messages:
        message = h.messages[0]
        sent.append((message.queue, message.priority, message.timeout, message.countdown))
        h.jump(message.countdown)
        h.tick()

    assert sent == [("slow", 7, 9, 0), ("routed", None, None, 20), ("celery", None, None, 5)]


def test_a_rate_limit_holds_within_a_canvas(h, run, task):
    began = h.now

    @task(rate_limit="2/m")
    def paced(*_):
        return (h.now - began).total_seconds()

    assert run(paced.s() | group(paced.s(), paced.s())).result == [30, 60]


def test_a_failure_ends_the_chain_and_a_restart_goes_on_from_it(flows, h, say, hear, calls, broken):
    result = flows.durable((say.s("a") | say.s("b") | say.s("c")).on_error(hear.s())).delay()
    h.drain()
    with pytest.raises(KeyError):
        result.get()
    failed = flows.get(result.run_id)
    assert (failed.status, failed.step, failed.error_type, result.state) == ("failed", "say", "KeyError", "FAILURE")
    assert "raise KeyError" in flows.history(failed.id)[-1].traceback and "raise KeyError" in result.parent.traceback
    with pytest.raises(InvalidTransition, match="only from where it stopped"):
        flows.restart(failed.id, "say")

    broken.clear()
    flows.restart(failed.id)
    assert flows.app.AsyncResult(result.id).state == "PENDING"
    h.drain()
    assert flows.app.AsyncResult(result.id).get() == "c(b(a))"
    assert calls == ["a", "b", (result.parent.id, KeyError, True), "b", "c"]


def test_a_chord_hears_once_of_a_failure_at_any_depth_and_a_restart_repeats_no_success(
    flows, h, say, hear, calls, broken
):
    inner = chord([say.s("b"), say.s("x")], say.s("y"))
    result = flows.durable(chord([say.s("a") | say.s("d"), inner], say.s("c").on_error(hear.s()))).delay()
    h.drain()

    assert sorted(calls[:-1]) == ["a", "b", "d", "x"] and calls[-1] == (result.id, ChordError, False)
    assert isinstance(result.result, ChordError) and flows.get(result.run_id).error_type == "KeyError"
    assert flows.get(result.run_id).reason.count("Run ") == 1
    calls.clear()
    broken.clear()
    assert h.speedrun(flows.restart(result.run_id).id).result == "c(['d(a)', \"y(['b', 'x'])\"])"
    assert calls == ["b", "y", "c"]


def test_links_and_errbacks_that_take_an_id_are_runs_of_their_own(flows, app, h, task, say, calls):
    @task(bind=True)
    def look_up(self, task_id):
        calls.append(repr(app.AsyncResult(task_id).result))

    result = flows.durable(say.s("a").set(link=say.s("b").on_error(look_up.s())) | say.s("c")).delay()
    h.drain()

    assert (result.get(), calls[-1]) == ("c(a)", "KeyError('b')")
    (link,) = (entry.detail for entry in flows.history(result.run_id) if entry.kind == "link")
    assert (flows.get(link).status, flows.get(link).root_id) == ("failed", result.run_id)


def test_a_retry_keeps_its_id_and_place_and_may_change_its_queue(flows, h, task, say, calls):
    @task(bind=True)
    def flaky(self, given):
        calls.append((self.request.id, given, self.request.delivery_info["routing_key"]))
        return given if self.request.retries else self.retry(args=["new"], countdown=600, queue="slow")

    result = flows.durable(say.s("a") | flaky.s() | say.s("c")).delay()
    h.drain()
    assert (result.parent.state, flows.get(result.run_id).queue) == ("RETRY", "slow")
    h.advance(600)
    assert calls[1:] == [(result.parent.id, "a", "celery"), (result.parent.id, "new", "slow"), "c"]


@pytest.mark.parametrize("how", ["ignore", "clear", "expire"])
def test_a_stopped_chain_cancels_its_run_and_ends_every_wait(flows, h, task, say, calls, how):
    @task(bind=True)
    def stop(self):
        if how == "ignore":
            raise Ignore
        self.request.chain = None

    first = stop.s().set(expires=5) if how == "expire" else stop.s()
    result = flows.durable(first | say.s("a")).delay()
    header = flows.durable(chord([first | say.s("a"), say.s("x")], say.s("c"))).delay()
    h.deliver(h.messages[1])  # which starts the members
    h.jump(6)
    h.drain()

    assert (flows.get(result.run_id).status, result.state, calls) == ("cancelled", "REVOKED", ["x"])
    assert {"ignore": "Ignore", "clear": "cleared", "expire": "expired"}[how] in flows.get(result.run_id).reason
    assert flows.get(header.run_id).status == ("failed" if how == "expire" else "cancelled") and header.ready()


def test_reject_fails_a_task_unless_it_is_requeued(run, task):
    @task(bind=True, acks_late=True)
    def picky(self, requeue):
        if not self.request.delivery_info["redelivered"]:
            raise Reject("later", requeue=requeue)
        return self.request.retries

    assert (run(picky.s(True)).result, run(picky.s(False)).error_type) == (0, "Reject")


def test_a_hard_time_limit_fails_the_task_and_calls_its_errback_once(flows, h, task, hear, calls):
    @task(time_limit=5)
    def slow():
        calls.append("slow")
        h.jump(6)

    result = flows.durable(slow.s().on_error(hear.s())).delay()
    h.drain()
    assert calls == ["slow", (result.id, TimeLimitExceeded, False)] and result.failed()


def test_replace_goes_on_without_bound_and_calls_on_replace(flows, h, task, say, calls):
    class Noting(Task):
        def on_replace(self, sig):
            calls.append(self.request.replaced_task_nesting)
            return super().on_replace(sig)

    @task(bind=True, base=Noting)
    def countdown(self, number):
        raise self.replace(countdown.s(number - 1) if number else group(say.s("a"), say.s("x")))

    result = flows.durable(countdown.s(20) | say.s("c")).delay()
    h.drain()
    assert (result.get(), result.parent.result, calls[:21]) == ("c(['a', 'x'])", ["a", "x"], list(range(21)))


def test_add_to_chord_puts_results_beside_the_adders(run, task, say):
    @task(bind=True)
    def adder(self):
        self.add_to_chord(say.s("x"))
        self.add_to_chord(say.s("y"), lazy=True).delay()
        return "own"

    assert run(chord([adder.s(), say.s("a")], say.s("c"))).result == "c(['own', 'x', 'y', 'a'])"
    assert "not member of any chord" in run(adder.s()).reason


def test_a_large_group_is_started_in_batches(flows, h, say, task, monkeypatch, broken):
    monkeypatch.setattr(nodes, "BATCH", 2)
    result = flows.durable(group(say.s(word) for word in "abcde")).delay()
    h.drain()
    assert (flows.get(result.run_id).children.total, result.completed_count()) == (3, 4)
    broken.clear()
    assert h.speedrun(flows.restart(result.run_id).id).result == list("abcde")


def test_a_step_reads_and_writes_no_more_in_a_long_chain(flows, each, task, rows):
    @task
    def count(number):
        return number + 1

    result = flows.durable(chain(count.s() for _ in range(150))).delay(0)
    sizes = []
    while each.tick():
        sizes.append(len(str(flows.get(result.run_id).state)))

    assert result.get() == 150 and max(sizes) < 1.3 * canvas_state.PAGE_BYTES and rows("canvas_pages") > 1
    flows.prune(0)
    assert rows("canvas_pages") == 0


def test_a_crash_runs_a_task_again_with_the_same_id(flows, h, task, calls):
    @task(bind=True)
    def note(self, *_):
        calls.append(self.request.id)

    run = flows.start(note.s() | note.s())
    h.crash_next_step()
    assert h.speedrun(run.id).status == "finished"
    assert calls[0] == calls[1] != calls[2]


def test_the_ending_reaches_a_result_backend_that_was_away(flows, h, say, monkeypatch):
    result = flows.durable(say.s("a") | group(say.s("x"), say.s("y"))).delay()
    with monkeypatch.context() as patch:
        patch.setattr(backend.Mirror, "_backend", lambda *_: 1 / 0)
        h.drain()
    assert (flows.get(result.run_id).status, result.ready()) == ("finished", False)
    h.jump(10)
    h.drain()
    assert result.get() == ["x(a)", "y(a)"]


@pytest.mark.parametrize("force", [False, True])
def test_cancel_ends_the_whole_canvas_and_restart_takes_it_up(flows, h, say, calls, force):
    result = flows.durable(chord([say.s("a"), say.s("x").set(countdown=60)], say.s("c"))).delay()
    h.drain()
    flows.cancel(result.run_id, force=force)
    h.advance(100)

    with pytest.raises(TaskRevokedError):
        result.get()
    assert (calls, result.state) == (["a"], "REVOKED")
    assert h.speedrun(flows.restart(result.run_id).id).result == "c(['a', 'x'])"


def test_a_task_that_no_worker_has_waits_and_may_be_skipped(flows, app, h, say):
    run = flows.start(say.s("a") | app.signature("elsewhere") | say.s("c"))
    h.advance(5)
    assert "does not have the task 'elsewhere'" in flows.get(run.id).reason
    flows.skip(run.id)
    assert h.speedrun(run.id).result == "c(None)"


def test_a_canvas_is_a_child_or_is_scheduled_like_a_flow(flows, h, task, say, calls):
    @task(bind=True)
    def delegate(self):
        return self.replace(say.s("x") | say.s("y"))

    @flows.register
    class Parent(Flow):
        @step
        def fan(self, ctx):
            return ctx.spawn([say.s("a") | say.s("c"), group(say.s("d")), delegate.s()])

        @step
        def join(self, ctx):
            return ctx.finish(ctx.results)

    assert h.speedrun(flows.start(Parent()).id).result == ["c(a)", ["d"], "y(x)"]
    flows.schedule(say.s("a") | say.s("nightly"), name="nightly", every=3600)
    h.advance(2 * 3600)
    assert calls.count("nightly") == 2


def test_start_takes_a_key_and_gives_its_queue_to_tasks_that_name_none(flows, h, say):
    canvas = say.s("a") | say.s("c").set(queue="own") | say.s("d")
    run = flows.start(canvas, key=7, queue="given")
    assert flows.start(canvas, key=7, on_duplicate="ignore").id == run.id
    queues = []
    while h.messages:
        queues.append(h.messages[0].queue)
        h.tick()
    assert (run.flow, queues) == ("canvas:say", ["given", "own", "given"])


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda s: s("a") | s("c").set(colour="red"), "option `colour` of say"),
        (lambda s: s("a") | s(object()), "say cannot be called"),
        (lambda s: s("a") | s({1: 2}).set(serializer="pickle"), "would arrive as str"),
        (lambda s: s("a").set(link=s("c").set(exchange="none", routing_key="x")), "no queue in task_queues"),
        (lambda s: chord([s("a")]), "chord has no body"),
        (lambda s: s("a").type, "has not been sent"),
    ],
)
def test_what_cannot_run_is_refused_before_any_effect(flows, h, say, rows, make, complaint):
    with pytest.raises(InvalidInput, match=complaint):
        flows.durable(make(say.s)).delay()
    assert rows("runs") == 0


def test_redacted_values_stay_masked_across_pages(flows, h, task):
    @task
    def use(*args):
        if "hunter2-secret" in args:
            raise ValueError(args)

    @flows.register
    class Parent(Flow):
        token: Annotated[str, Redacted]

        @step
        def fan(self, ctx):
            return ctx.spawn([chain(*[use.si("x" * 1000)] * 9, use.si(self.token))])

    parent = h.speedrun(flows.start(Parent(token="hunter2-secret")).id)
    (child,) = flows.runs(parent=parent.id)
    with Reader(flows) as console:
        assert child.error_type == "ValueError" and "hunter2" not in console.read(f"/runs/{child.id}")
    assert "hunter2" not in f"{parent.reason}{child.reason}{flows.history(child.id)}"


def test_the_console_draws_each_task_with_its_state(flows, h, say):
    run = flows.start(say.s("a").set(link=say.s("x")) | group(say.s("b"), say.s("y")) | say.s("c"))
    with Reader(flows) as console:
        assert list(steps(console.read(f"/runs/{run.id}")).values()) == ["ready", "not run · link", *["not run"] * 4]
        h.drain()
        page = console.read(f"/runs/{run.id}")
        assert list(steps(page).values()) == ["done", "done · callback", "1 of 2 finished", "failed", "done", "not run"]
        assert 'say [["b"], {}]' in words(section(page, "children"))
        for path in ("/", "/runs", f"/flows/{run.flow}"):
            assert run.flow in console.read(path)


def test_nested_groups_go_on_after_a_cancel_at_any_point_of_a_restart(flows, h, say, calls, broken):
    inner = say.s("d") | chord([say.s("b"), say.s("x")], say.s("y"))
    result = flows.durable(chord([say.s("a"), inner], say.s("c"))).delay()
    run_id = result.run_id
    for ticks in range(5):
        h.drain()
        run_id = flows.restart(run_id).id
        for _ in range(ticks):
            h.tick()
        flows.cancel(run_id, force=ticks % 2 == 1)
    h.drain()
    broken.clear()

    assert h.speedrun(flows.restart(run_id).id).result == flows.app.AsyncResult(result.id).get()
    assert [word for word in calls if word != "b"] == list("adxyc")


@pytest.mark.parametrize("where", ["chain", "member"])
def test_a_restart_does_not_cut_a_countdown_short(flows, h, say, calls, where):
    later = say.s("c").set(countdown=600)
    run = flows.start(say.s("a") | later if where == "chain" else group(say.s("a"), later))
    h.advance(100)
    flows.cancel(run.id)
    h.drain()
    flows.restart(run.id)
    h.advance(490)
    assert calls == ["a"]
    h.advance(20)
    assert calls == ["a", "c"]


def test_a_success_replaces_a_failure_that_a_restart_could_not_remove(flows, h, say, broken, monkeypatch):
    result = flows.durable(say.s("b") | say.s("c")).delay()
    h.drain()
    broken.clear()
    with monkeypatch.context() as patch:
        patch.setattr(backend.Mirror, "_backend", lambda *_: 1 / 0)
        flows.restart(result.run_id)
        h.drain()
    h.jump(10)
    h.drain()
    assert flows.app.AsyncResult(result.id).get() == "c(b)"


def test_a_chain_that_is_cleared_before_a_replacement_stops_after_it(flows, h, task, say, calls):
    @task(bind=True)
    def divert(self):
        self.request.chain = None
        return self.replace(say.s("x") | say.s("y"))

    result = flows.durable(divert.s() | say.s("c")).delay()
    h.drain()
    assert (flows.get(result.run_id).status, result.state, result.parent.result) == ("cancelled", "REVOKED", "y(x)")
    assert calls == ["x", "y"]


def test_a_result_that_the_backend_cannot_hold_fails_its_task(flows, app, h, task):
    app.conf.result_serializer = "yaml"

    @task
    def price():
        return Decimal(1)

    assert h.speedrun(flows.durable(price.s()).delay().run_id).error_type == "EncodeError"


def test_a_retry_may_bring_links_and_errbacks(run, h, task, say, calls):
    @task(bind=True)
    def flaky(self):
        return "r" if self.request.retries else self.retry(countdown=0, link=say.s("new"))

    run(flaky.s().set(link=say.s("old")))
    h.drain()
    assert calls == ["new"]


def test_a_skipped_task_starts_its_links_and_a_skipped_group_runs_no_body(flows, h, say, calls):
    linked = flows.start(say.s("a").set(countdown=60, link=say.s("x")))
    waiting = flows.start(chord([say.s("a").set(countdown=60)], say.s("c")))
    h.drain()
    flows.skip(linked.id)
    flows.skip(waiting.id)
    h.advance(100)
    assert (calls, flows.get(waiting.id).status) == (["x"], "cancelled")


def test_a_durable_signature_keeps_its_arguments_and_is_no_part_of_a_plain_chain(flows, run, say):
    durable = flows.durable(say.s("a") | say.s("c")).clone(("x",))
    assert run(durable).result == "c(a(x))"
    with pytest.raises(TypeError, match="whole canvas"):
        say.s("d") | durable


@pytest.mark.parametrize("serializer", ["json", "pickle"])
@pytest.mark.parametrize(
    "send",
    [
        lambda s, durable: s("a").apply_async(link=durable),
        lambda s, durable: s("a").on_error(durable).clone().delay(),
        lambda s, durable: (s("a") | s("c")).apply_async(link=durable),
        lambda s, durable: (s("a") | s("c") | durable).delay(),
        lambda s, durable: chord([s("a"), s("c")], durable).delay(),
        lambda s, durable: (s("a") | group(s("c"), s("d")) | durable).delay(),
        lambda s, durable: (s("a") | group(s("c"), durable)).delay(),
        lambda s, durable: s(durable).delay(),
    ],
)
def test_a_plain_message_that_holds_a_durable_canvas_is_refused(app, flows, say, send, serializer):
    queue = app.conf.task_default_queue = str(uuid.uuid4())
    say.serializer = serializer
    x, y = say.s("x"), say.s("y")
    for canvas in (x, x | y, group(x, y), chord([x, y], say.s("z"))):
        with pytest.raises(EncodeError, match="Make the whole canvas durable"):
            send(say.s, flows.durable(canvas))
    with app.connection() as connection, connection.SimpleQueue(queue) as messages:
        assert messages.qsize() == 0
        x.delay()  # what was wrapped is still plain
        assert messages.qsize() == 1


def test_apply_runs_a_durable_canvas_in_this_process(flows, h, say, rows):
    x, y = say.s("x"), say.s("y")
    canvases = (x, x | y, group(x, y), chord([x, y], say.s("z")))
    results = [flows.durable(canvas).clone(("in",)).apply().get() for canvas in canvases]
    assert results == ["x(in)", "y(x(in))", ["x(in)", "y(in)"], "z(['x(in)', 'y(in)'])"]
    assert rows("runs") == 0


def test_a_durable_canvas_may_hold_durable_ones(flows, h, say, calls):
    body, link = flows.durable(say.s("c") | say.s("d")), flows.durable(say.s("e"))
    flows.durable(chord([say.s("a")], body)).apply_async(link=link)
    h.drain()
    assert calls == ["a", "c", "d", "e"]


@pytest.mark.parametrize("persistent", [False, True])
def test_the_rpc_backend_replies_to_the_caller(persistent):
    with Celery(broker="memory://", backend="rpc://", set_as_current=False) as app:
        app.conf.result_persistent = persistent
        node = nodes.Node(id=str(uuid.uuid4()), task="any")
        backend.Mirror(app).complete([node], "SUCCESS", 7, {"reply_to": handles.reply_queue(app, node["id"])})
        assert app.AsyncResult(node["id"]).result == 7


def test_the_headers_of_a_signature_are_not_shown(flows, h, say):
    run = flows.start(say.s("first") | say.s("second").set(headers={"token": "hunter2"}))
    shown = flows.get(run.id).masked().model_dump_json()
    assert "second" in shown and "hunter2" not in shown
