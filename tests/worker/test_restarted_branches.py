"""Restarts of runs whose children may be undone: each child is undone once, and counts only until then."""

import pytest

from orchestrator import Flow, step
from orchestrator.runtime import delivery
from orchestrator.runtime.current import outside_steps
from orchestrator.worker.spawn import Spawn
from tests.worker.test_branches import booking, named, parent  # noqa: F401

# ruff: noqa: F811


def booked_and_undone(calls, name):
    return named(calls, "book").count(name), named(calls, "undo").count(name)


@pytest.mark.parametrize("at", [None, "fan"])
@pytest.mark.parametrize("options", [{"undo": True}, {"until": 2}])
def test_only_the_first_restart_gets_the_finished_children(h, flows, booking, parent, calls, options, at):
    run = parent([booking(name="a"), booking(name="b", after=60)], **options)
    h.drain()
    flows.cancel(run.id, force=True)
    first = flows.restart(run.id)
    h.drain()
    flows.cancel(first.id, force=True)
    second = h.speedrun(flows.restart(run.id, at).id)
    assert second.status == "paused" and f"first restarted as run {first.id}" in second.reason
    assert h.speedrun(flows.cancel(second.id).id).status == "cancelled"
    assert h.speedrun(flows.restart(first.id).id).result == {"got": ["a", "b"]}
    assert booked_and_undone(calls, "a") == (1, 0)


def test_that_holds_when_only_the_new_spawn_undoes(h, flows, booking, calls):
    @flows.register
    class Trip(Flow):
        undo: bool = False

        @step
        def fan(self, ctx):
            return ctx.spawn([booking(name="a"), booking(name="b", after=60, fails=True)], undo=self.undo)

    run = h.speedrun(flows.start(Trip()).id)
    flows.patch(run.id, {"undo": True})
    assert [h.speedrun(flows.restart(run.id, "fan").id).status for _ in range(2)] == ["failed", "paused"]
    assert booked_and_undone(calls, "a") == (1, 1)


@pytest.mark.parametrize("rival", ["outer", "middle"])
def test_that_holds_when_two_restarts_take_over_a_parent_at_once(h, flows, booking, calls, monkeypatch, rival):
    @flows.register
    class Middle(Flow):
        @step
        def fan(self, ctx):
            return ctx.spawn([booking(name="a"), booking(name="b", after=60, fails=True)], undo=True)

    @flows.register
    class Outer(Flow):
        @step
        def fan(self, ctx):
            return ctx.spawn([Middle()])

    run = flows.start(Outer())
    h.drain()
    flows.cancel(run.id, force=True)
    h.drain()
    (middle,) = flows.runs(parent=run.id)
    for _ in range(2 if rival == "outer" else 1):
        flows.restart(run.id)
    read = Spawn._read

    def read_and_be_overtaken(self, group):
        monkeypatch.setattr(Spawn, "_read", read)
        found = read(self, group)
        with outside_steps():
            if rival == "middle":
                flows.restart(middle.id)
            else:
                h.tick()
        return found

    monkeypatch.setattr(Spawn, "_read", read_and_be_overtaken)
    h.advance(200)
    (blocked,) = flows.runs(status="paused")
    assert h.speedrun(flows.resume(blocked.id).id).status == "paused"
    assert booked_and_undone(calls, "a") == (1, 1)


def test_a_child_whose_undoing_is_on_its_way_does_not_count_as_finished(h, flows, booking, parent, calls, monkeypatch):
    run = parent([booking(name="a"), booking(name="b", after=60)], undo=True)
    h.drain()
    (finished,) = flows.runs(parent=run.id, status="finished")
    deliver_to = delivery._deliver_to

    def deliver_to_others(engine, run_id, *arguments, **options):
        return [] if run_id == finished.id else deliver_to(engine, run_id, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(delivery, "_deliver_to", deliver_to_others)
        patch.setattr(delivery, "catch_up", lambda *arguments: 0)
        flows.cancel(run.id)
        h.drain()
        assert named(calls, "undo") == ["b"]
        flows.cancel(run.id, force=True)
        again = flows.restart(run.id, "fan")
        h.drain()
    h.advance(120)
    assert flows.get(again.id).result == {"got": ["a", "b"]}
    assert booked_and_undone(calls, "a") == (2, 1)


@pytest.mark.parametrize("respawned", [True, False])
def test_a_second_click_for_a_restarted_spawn_approves_no_later_step(h, flows, calls, respawned):
    @flows.register
    class Child(Flow):
        @step
        def work(self, ctx):
            calls.append("work")
            return ctx.fail("Declined.") if len(calls) == 1 else None

        @step(delay=10)
        def rest(self, ctx): ...

    @flows.register
    class Parent(Flow):
        @step(wait_for="go")
        def fan(self, ctx):
            return ctx.spawn([Child()])

        @step(wait_for="go")
        def later(self, ctx): ...

    failed = flows.start(Parent())
    flows.signal(failed.id, "go")
    h.drain()
    run = flows.restart(failed.id)
    if respawned:
        h.drain()
    assert flows.get(run.id).step == "fan"
    flows.signal(run.id, "go")
    h.advance(60)

    assert (flows.get(run.id).status, flows.get(run.id).step) == ("waiting", "later")
    assert "unused" in [entry.outcome for entry in flows.history(run.id)]
