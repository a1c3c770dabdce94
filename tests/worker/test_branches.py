"""Named spawns, races, and compensating each visit and finished children."""

import pytest

from orchestrator import Flow, Retry, step
from orchestrator.errors import InvalidTransition


@pytest.fixture
def booking(flows, calls):
    """A child that books at once and ends `after` seconds later."""

    @flows.register
    class Booking(Flow, retry=Retry(max_retries=0)):
        name: str
        after: float = 0
        fails: bool = False
        slow_undo: bool = False

        @step
        def book(self, ctx):
            calls.append(("book", self.name, ctx.idempotency_key, ctx.run_id))

        @book.compensate
        def unbook(self, ctx):
            if self.slow_undo and ctx.attempt == 1:
                return ctx.reattempt(50)
            if self.name == "stuck" and ctx.attempt == 1:
                raise ValueError
            calls.append(("undo", self.name, ctx.undoing.idempotency_key, ctx.run_id))

        @step(delay=lambda flow: flow.after)
        def confirm(self, ctx):
            return ctx.fail("sold out") if self.fails else ctx.finish(self.name)

        def finalize(self, ctx):
            calls.append(("finalize", self.name))

    return Booking


def named(calls, verb):
    return [call[1] for call in calls if call[0] == verb]


@pytest.fixture
def parent(flows, calls):
    """`parent(children, ending, **options)` starts a flow that spawns them and then ends so."""

    def start(children, ending="finish", **options):
        @flows.register
        class Parent(Flow):
            got: list | dict | None = None

            @step
            def fan(self, ctx):
                return ctx.spawn(children, **options)

            @step
            def join(self, ctx):
                self.got = ctx.results
                return ctx.fail("later") if ending == "fail" else None

        return flows.start(Parent())

    return start


def test_named_children_give_a_dict(each, flows, booking, parent, app):
    @app.task(shared=False)
    def tag():
        return "tagged"

    run = parent({"ocr": booking(name="a", after=5), "tags": tag.s()})
    each.advance(5)
    assert list(flows.get(run.id).result["got"].items()) == [("ocr", "a"), ("tags", "tagged")]


def test_an_empty_dict_gives_an_empty_dict(h, flows, parent):
    assert h.speedrun(parent({}).id).result == {"got": {}}


def test_the_next_step_does_not_wait_for_the_losers_but_the_end_does(each, flows, booking, parent, calls):
    slow, bad = booking(name="slow", after=500, slow_undo=True), booking(name="bad", fails=True)
    run = parent({"slow": slow, "bad": bad, "fast": booking(name="fast", after=3)}, until=1)
    each.advance(3)
    now = flows.get(run.id)
    assert (now.status, now.state["got"]) == ("waiting", {"fast": "fast"}) and "lost a race" in now.reason
    each.advance(50)
    assert flows.get(run.id).status == "finished"
    assert sorted(named(calls, "undo")) == ["bad", "slow"]
    assert sorted(child.status for child in flows.runs(parent=run.id)) == ["cancelled", "failed", "finished"]


def test_winners_are_in_the_order_of_the_children_and_held_losers_never_begin(h, flows, booking, parent, calls):
    children = [booking(name=name, after=after) for name, after in zip("abcde", (9, 99, 1, 99, 0), strict=True)]
    run = parent(children, until=2, limit=3)
    assert h.speedrun(run.id).result == {"got": ["a", "c"]}
    assert "e" not in named(calls, "book")


def test_a_loser_that_finishes_before_the_cancel_reaches_it_is_undone(each, flows, booking, parent, calls, monkeypatch):
    run = parent([booking(name="a", after=1), booking(name="b", after=1)], until=1)
    each.drain()
    with monkeypatch.context() as patch:
        patch.setattr("orchestrator.runtime.delivery.deliver", lambda *args, **options: None)
        each.jump(1)
        while each.messages:
            each.deliver(each._queue.pop(0)[2])
    each.drain()
    assert flows.get(run.id).result == {"got": ["a"]}
    booked = next(call for call in calls if call[:2] == ("book", "b"))
    assert [call for call in calls if call[0] == "undo"] == [("undo", *booked[1:])]
    assert flows.get(booked[3]).status == "finished" and named(calls, "finalize") == ["a", "b"]


def test_a_race_fails_once_too_few_can_finish(h, flows, booking, parent):
    children = [booking(name="a", fails=True), booking(name="b", after=1, fails=True), booking(name="c", after=500)]
    run = parent(children, until=2)
    h.advance(1)
    failed = flows.get(run.id)
    assert (failed.status, failed.error_type) == ("failed", "ChildFailed")
    assert failed.reason.startswith("2 of 3 children had to finish, and 2 cannot. Child 0")


def test_a_paused_loser_is_named_and_force_ends_it(h, flows, booking, parent):
    run = parent([booking(name="stuck", after=500), booking(name="b", after=1)], until=1)
    h.advance(5)
    (loser,) = flows.runs(parent=run.id, status="paused")
    assert f"Child {loser.id} is paused" in flows.get(run.id).reason
    flows.cancel(run.id, force=True)
    h.drain()
    assert flows.get(loser.id).status == "cancelled"


def test_the_losers_of_earlier_races_are_not_counted_for_a_later_one(h, flows, booking):
    @flows.register
    class Rounds(Flow):
        won: list[str] = []

        @step
        def race(self, ctx):
            slow = booking(name="slow", after=500, slow_undo=True)
            return ctx.spawn([slow, booking(name=f"round {len(self.won)}", after=30)], until=1)

        @step
        def tally(self, ctx):
            self.won += ctx.results
            return ctx.goto("race") if len(self.won) < 3 else None

    began, run = h.now, h.speedrun(flows.start(Rounds()).id)
    assert run.result == {"won": ["round 0", "round 1", "round 2"]}
    assert (run.ended_at - began).total_seconds() == 3 * 30 + 50


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"until": 2}, "spawns only 1"),
        ({"until": 0}, "until in Parent.fan"),
        ({"until": 1, "on_error": "collect"}, "only its winners"),
        ({"undo": "yes"}, "True or False"),
    ],
)
def test_wrong_options_pause_the_parent(h, flows, booking, parent, options, error):
    assert error in h.speedrun(parent([booking(name="a")], **options).id).reason


@pytest.mark.parametrize("undo", [True, False])
def test_undo_compensates_finished_children_with_their_own_keys(each, flows, booking, parent, calls, undo):
    run = parent([booking(name="a"), booking(name="b")], "fail", undo=undo)
    assert each.speedrun(run.id).status == "failed"
    booked = sorted(call[1:] for call in calls if call[0] == "book")
    assert sorted(call[1:] for call in calls if call[0] == "undo") == (booked if undo else [])
    assert [flows.get(call[2]).status for call in booked] == ["finished", "finished"]
    assert sorted(named(calls, "finalize")) == ["a", "b"]


def test_a_failed_sibling_undoes_the_others_within_the_limit_and_a_restart_books_anew(h, flows, booking, parent, calls):
    children = [*(booking(name=name, slow_undo=True) for name in "abc"), booking(name="d", after=1, fails=True)]
    began, run = h.now, parent(children, undo=True, limit=2)
    h.advance(200)
    assert named(calls, "undo") == ["d", "c", "b", "a"]
    assert (flows.get(run.id).ended_at - began).total_seconds() == 1 + 2 * 50
    with pytest.raises(InvalidTransition, match="only undoes"):
        flows.restart(flows.runs(parent=run.id)[0].id)
    h.speedrun(flows.restart(run.id, "fan").id)
    assert len({call[2] for call in calls if call[0] == "book"}) == 8


def test_undo_goes_through_every_level_newest_first(each, flows, booking, calls):
    @flows.register
    class Leg(Flow):
        name: str

        @step
        def fan(self, ctx):
            return ctx.spawn([booking(name=self.name)], undo=True)

    @flows.register
    class Tour(Flow):
        legs: int = 0

        @step
        def leg(self, ctx):
            self.legs += 1
            return ctx.spawn([Leg(name=f"leg {self.legs}")], undo=True)

        @leg.compensate(each_visit=True)
        def unplan(self, ctx):
            calls.append(("undo", f"plan of visit {ctx.undoing.visit}"))

        @step
        def more(self, ctx):
            return ctx.goto("leg") if self.legs < 2 else ctx.fail()

    run = flows.start(Tour())
    each.drain()
    assert named(calls, "undo") == ["leg 2", "plan of visit 3", "leg 1", "plan of visit 1"]
    assert flows.get(run.id).status == "failed" and not flows.runs(status=["ready", "waiting", "running"])


@pytest.mark.parametrize("visits", [3, 49, 50, 120])
def test_each_visit_is_undone_newest_first_with_its_own_key(h, flows, calls, visits):
    @flows.register
    class Loop(Flow):
        keys: list[str] = []

        @step
        def open(self, ctx): ...

        @open.compensate
        def close(self, ctx):
            calls.append("close")

        @step
        def book(self, ctx):
            self.keys.append(ctx.idempotency_key)
            return ctx.repeat() if len(self.keys) < visits else ctx.fail()

        @book.compensate(each_visit=True)
        def unbook(self, ctx):
            calls.append((ctx.undoing.idempotency_key, ctx.undoing.completed))

    keys = h.speedrun(flows.start(Loop()).id).state["keys"]
    assert calls == [*((key, key != keys[-1]) for key in reversed(keys)), "close"]


def test_a_restart_of_a_failed_race_keeps_names_and_finished_children(h, flows, calls):
    @flows.register
    class Flaky(Flow):
        name: str

        @step
        def work(self, ctx):
            calls.append(self.name)
            return ctx.fail() if self.name != "a" and calls.count(self.name) == 1 else ctx.finish(self.name)

    @flows.register
    class Racer(Flow):
        @step
        def race(self, ctx):
            return ctx.spawn({name.upper(): Flaky(name=name) for name in "ab"}, until=2)

        @step
        def tally(self, ctx):
            return ctx.finish(ctx.results)

    run = h.speedrun(flows.start(Racer()).id)
    assert h.speedrun(flows.restart(run.id).id).result == {"A": "a", "B": "b"}
    assert calls == ["a", "b", "b"]


def test_a_restart_undoes_a_loser_that_finished_as_its_parent_was_forced_to_end(
    h, flows, booking, parent, calls, monkeypatch
):
    run = parent([booking(name="a", after=1), booking(name="b", after=1)], until=1)
    h.drain()
    with monkeypatch.context() as patch:
        patch.setattr("orchestrator.runtime.delivery.deliver", lambda *args, **options: None)
        h.jump(1)
        while h.messages:
            h.deliver(h._queue.pop(0)[2])
        flows.cancel(run.id, force=True)
    h.drain()
    assert h.speedrun(flows.restart(run.id).id).result == {"got": ["a"]}
    assert named(calls, "undo") == ["b"]


def test_a_race_that_is_left_says_that_it_waits_for_all_of_its_children(h, flows, booking, parent):
    run = parent([booking(name=name, after=60) for name in "abc"], until=2)
    h.drain()
    assert flows.get(run.id).reason == "Waiting for the first 2 of 3 children."
    assert flows.skip(run.id).reason == "Waiting for 3 of 3 children."
