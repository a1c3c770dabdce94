"""`flows.prune` and the `retention` setting."""

from datetime import timedelta

import pytest

from orchestrator import Flow, step
from orchestrator.errors import RunNotFound
from orchestrator_stores.runs import pruning

DAY = timedelta(days=1)


@pytest.fixture
def Tree(flows):
    @flows.register
    class Tree(Flow):
        """Spawns a line of `depth` descendants, then waits for a verdict if it `holds`."""

        depth: int = 0
        holds: bool = False

        @step
        def fan(self, ctx):
            return ctx.spawn([Tree(depth=self.depth - 1)] if self.depth else [])

        @step(wait_for="go", skip_if=lambda flow: not flow.holds)
        def hold(self, ctx):
            return ctx.finish(len(ctx.results)) if ctx.signal.payload else ctx.fail()

    return Tree


def test_prune_deletes_old_ended_runs_with_all_their_rows(flows, each, Tree, rows):
    old = flows.start(Tree(depth=1, holds=True))
    flows.signal(old.id, "go", True)
    each.advance(2 * DAY)
    recent = flows.start(Tree())
    each.advance(60)

    assert (flows.prune(DAY, dry_run=True), rows("runs")) == (2, 3)
    assert flows.prune(DAY) == 2
    assert [run.id for run in flows.runs()] == [recent.id]
    assert (rows("history"), rows("inbox")) == (len(flows.history(recent.id)), 0)
    with pytest.raises(RunNotFound, match="pruned"):
        flows.get(old.id)


def test_a_live_run_keeps_its_descendants_until_it_is_old_enough_itself(flows, each, Tree):
    run = flows.start(Tree(depth=2, holds=True))
    each.advance(30 * DAY)
    assert flows.prune(0) == 0

    flows.signal(run.id, "go", True)
    each.advance(DAY)
    assert flows.result(run.id) == 1
    assert flows.prune(2 * DAY) == 0
    assert flows.prune(DAY) == 3


def test_a_restarted_run_keeps_the_children_whose_results_it_may_read(flows, each, Tree):
    run = flows.start(Tree(depth=1, holds=True))
    for _ in range(2):
        flows.signal(run.id, "go", False)
        each.drain()
        run = flows.restart(run.id)
    each.advance(30 * DAY)
    assert flows.prune(DAY) == 0

    flows.signal(run.id, "go", True)
    each.drain()
    assert flows.result(run.id) == 1
    assert flows.prune(0) == 4


def test_the_children_stay_for_as_long_as_a_run_that_could_be_restarted_to_read_them(flows, each, Tree):
    first = flows.start(Tree(depth=1, holds=True))
    flows.signal(first.id, "go", False)
    each.advance(30 * DAY)
    second = flows.restart(first.id)
    flows.signal(second.id, "go", False)
    each.advance(60)
    flows.prune(DAY)
    third = flows.restart(second.id)
    flows.signal(third.id, "go", True)
    each.drain()

    assert flows.result(third.id) == 1


def test_pruning_goes_on_past_whole_batches_of_runs_that_must_stay(flows, each, Tree, monkeypatch):
    monkeypatch.setattr(pruning, "_BATCH", 2)
    kept = flows.start(Tree(depth=3, holds=True))
    flows.signal(kept.id, "go", False)
    each.drain()
    flows.restart(kept.id)
    flows.start_many([Tree()] * 5)
    each.drain()

    assert flows.prune(0, dry_run=True) == flows.prune(0) == 5


def test_an_event_is_kept_for_its_day_however_short_the_age(flows, each, rows):
    flows.publish("paid", key=1, dedupe="evt")
    flows.prune(0)
    assert not flows.publish("paid", key=1, dedupe="evt")

    each.jump(2 * DAY)
    flows.prune(0)
    assert rows("events") == 0


@pytest.mark.parametrize(("flow_settings", "left"), [({}, 4), ({"retention": 7 * DAY}, 2)])
def test_workers_delete_runs_only_under_the_retention_setting(flows, h, Tree, rows, left):
    flows.start_many([Tree(depth=1), Tree(depth=1, holds=True)])
    h.advance(6 * DAY)
    assert rows("runs") == 4

    h.advance(400 * DAY)
    assert rows("runs") == left
