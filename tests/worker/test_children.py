"""`ctx.spawn` with child flows."""

from collections import Counter
from typing import Any

import pytest
import sqlalchemy as sa

from orchestrator import ChildResult, Flow, Retry, step
from orchestrator.errors import InvalidTransition, RunFailed, StateError


@pytest.fixture
def family(flows):
    """`Parent` spawns one `Child` per item. A child's item says what it does."""

    class Family:
        log = []

        @flows.register
        class Child(Flow, retry=Retry(max_retries=0)):
            item: Any

            @step
            def begin(self, ctx):
                Family.log.append(self.item)
                if self.item == "fail":
                    return ctx.fail("bad row")
                if self.item == "raise":
                    raise ConnectionError("no route")
                if isinstance(self.item, list):
                    return ctx.spawn([Family.Child(item=item) for item in self.item])
                return ctx.goto("hold") if self.item == "hold" else ctx.finish(self.item)

            @step
            def gather(self, ctx):
                return ctx.finish(ctx.results if isinstance(self.item, list) else "skipped")

            @step(wait_for="go", branch=True)
            def hold(self, ctx):
                return ctx.finish(ctx.signal.payload) if ctx.signal.payload != "fail" else ctx.fail("late")

        @flows.register
        class Parent(Flow):
            items: list[Any]
            limit: int | None = None
            on_error: str = "fail"

            @step
            def fan(self, ctx):
                children = (Family.Child(item=item) for item in self.items)
                return ctx.spawn(children, limit=self.limit, on_error=self.on_error)

            @step
            def join(self, ctx):
                Family.log.append("join")
                Family.results = ctx.results
                return ctx.finish(ctx.results)

        def start(self, items, **options):
            return flows.start(self.Parent(items=items, **options)).id

    return Family()


def children_of(flows, run_id):
    return flows.runs(parent=run_id, limit=None)[::-1]


def statuses(flows, **filters):
    return Counter(run.status.value for run in flows.runs(limit=None, **filters))


def holding(flows, run_id):
    return [child for child in children_of(flows, run_id) if child.waiting_for]


@pytest.mark.parametrize("count", [0, 1, 2])
def test_the_join_runs_once_with_a_list_of_that_length(flows, each, family, count):
    run = family.start(list(range(count)))
    each.drain()

    assert flows.result(run) == list(range(count))
    assert family.log == [*range(count), "join"]


def test_results_keep_the_order_of_the_spawn_whatever_the_order_of_ending(flows, each, family):
    run = family.start(["hold"] * 3)
    each.drain()
    for number, child in reversed(list(enumerate(children_of(flows, run)))):
        flows.signal(child.id, "go", number)
        each.drain()

    assert flows.result(run) == [0, 1, 2]


def test_a_child_without_a_result_gives_its_state_and_none_stays_none(flows, each, family):
    @flows.register
    class Plain(Flow):
        n: int

        @step
        def double(self, ctx):
            self.n *= 2

    @flows.register
    class Mixed(Flow):
        @step
        def fan(self, ctx):
            return ctx.spawn([Plain(n=2), family.Child(item=None)])

        @step
        def join(self, ctx):
            return ctx.finish(ctx.results)

    run = flows.start(Mixed())
    each.drain()

    assert flows.result(run.id) == [{"n": 4}, None]


def test_a_waiting_parent_holds_no_message_and_counts_its_children(flows, h, family):
    run = family.start([1, "fail", "raise", "hold"], on_error="collect")
    h.drain()

    parent = flows.get(run)
    assert (parent.status, parent.due_at, h.messages) == ("waiting", None, [])
    assert parent.children.model_dump() == {"total": 4, "ended": 2, "failed": 1, "paused": 1}
    assert "2 of 4 children" in parent.reason


def test_children_are_not_started_unless_the_checkpoint_commits(flows, each, family):
    run = family.start([1, 2])
    each.crash_next_step()
    each.drain()
    assert children_of(flows, run) == []

    each.advance(30)
    assert flows.result(run) == [1, 2]
    assert len(children_of(flows, run)) == 2


def test_doubled_and_lost_messages_change_nothing(flows, h, family):
    run = family.start([1, 2, 3], limit=2)
    seen = []
    while not flows.get(run).status.ended:
        seen += h.messages
        h.lose_messages()
        flows.repair()
        h.tick()
        for message in seen:
            h.deliver(message)

    assert family.log == [1, 2, 3, "join"]


def test_children_inherit_context_root_and_priority(flows, h, family):
    run = flows.start(family.Parent(items=[[1]]), context={"tenant": "a"}, priority=3)
    h.drain()

    (child,) = children_of(flows, run.id)
    (grandchild,) = children_of(flows, child.id)
    assert (grandchild.context, grandchild.root_id, grandchild.priority) == ({"tenant": "a"}, run.id, 3)
    assert flows.result(run.id) == [[1]]


def test_a_failure_cancels_the_rest_and_names_the_child(flows, each, family):
    run = family.start(["hold", "fail", "hold"])
    each.drain()

    children = children_of(flows, run)
    assert [child.status for child in children] == ["cancelled", "failed", "cancelled"]
    with pytest.raises(RunFailed, match=f"Child 1 .*{children[1].id}.*bad row"):
        flows.result(run)
    assert flows.get(run).error_type == "ChildFailed"
    assert "join" not in family.log


def test_a_nested_failure_names_its_branch_and_leaves_nothing_going(flows, h, family, rows):
    run = family.start([["hold", ["hold", "fail"]], ["hold"]])
    h.drain()

    (culprit,) = [each for each in flows.runs(status="failed") if each.state.get("item") == "fail"]
    assert culprit.id in flows.get(run).reason
    assert statuses(flows) == {"failed": 4, "cancelled": 4}
    assert (h.messages, rows("inbox")) == ([], 0)


def test_collect_gives_each_outcome(flows, each, family):
    run = family.start([1, "fail", "hold"], on_error="collect")
    each.drain()
    flows.cancel(holding(flows, run)[0].id, "not needed")
    each.drain()

    assert family.results == [
        ChildResult(ok=True, value=1, error=None),
        ChildResult(ok=False, value=None, error="bad row"),
        ChildResult(ok=False, value=None, error="not needed"),
    ]


def test_a_paused_descendant_shows_in_each_ancestors_reason_until_it_goes_on(flows, h, family):
    run = family.start([["raise"], "hold"])
    h.drain()
    (paused,) = flows.runs(status="paused")
    assert paused.id in flows.get(paused.parent_id).reason
    assert f"Child {paused.parent_id} is paused" in flows.get(run).reason

    flows.skip(paused.id)
    h.drain()
    assert flows.get(run).reason == "Waiting for 1 of 2 children."
    assert flows.get(run).children.paused == 0


def test_the_limit_starts_children_in_order_as_others_end(flows, each, family):
    run = family.start(["hold"] * 5, limit=2)
    each.drain()
    ids = [child.id for child in children_of(flows, run)]
    going = []
    while waiting := holding(flows, run):
        going.append([ids.index(child.id) for child in waiting])
        flows.signal(waiting[-1].id, "go")
        each.drain()

    assert going == [[0, 1], [0, 2], [0, 3], [0, 4], [0]]
    assert flows.get(run).status == "finished"


def test_cancelling_a_child_that_has_not_begun_frees_no_slot(flows, h, family):
    run = family.start(["hold"] * 6, limit=2, on_error="collect")
    h.drain()
    for child in children_of(flows, run)[2:4]:
        flows.cancel(child.id)
    h.drain()
    going = []
    while waiting := holding(flows, run):
        going.append(len(waiting))
        flows.signal(waiting[0].id, "go")
        h.drain()

    assert going == [2, 2, 2, 1]
    assert [result.ok for result in family.results] == [True, True, False, False, True, True]


def test_children_over_the_limit_never_begin_after_a_failure(flows, h, family):
    run = family.start([1, "fail", 3, 4], limit=1)
    h.drain()

    assert family.log == [1, "fail"]
    assert statuses(flows, parent=run) == {"finished": 1, "failed": 1, "cancelled": 2}


def test_a_paused_parent_starts_no_more_children_and_misses_no_ending(flows, h, family):
    run = family.start(["hold", 2], limit=1)
    h.drain()
    flows.pause(run)
    flows.signal(holding(flows, run)[0].id, "go", 1)
    h.drain()
    assert family.log == ["hold"]

    flows.resume(run)
    h.drain()
    assert flows.result(run) == [1, 2]


def test_a_child_paused_before_its_turn_keeps_waiting_for_it(flows, h, family):
    run = family.start(["hold", 2], limit=1)
    h.drain()
    first, second = children_of(flows, run)
    flows.pause(second.id)
    flows.resume(second.id)
    h.drain()
    assert family.log == ["hold"]

    flows.pause(second.id)
    flows.signal(first.id, "go", 1)
    h.drain()
    assert flows.get(second.id).status == "paused"
    flows.resume(second.id)
    h.drain()
    assert flows.result(run) == [1, 2]


@pytest.mark.parametrize("force", [False, True])
def test_cancelling_reaches_every_descendant(flows, each, family, force):
    run = family.start([1, ["hold", "raise"], "hold", "hold"], limit=2)
    each.drain()
    flows.cancel(run, force=force)
    each.drain()

    assert statuses(flows) == {"finished": 1, "cancelled": 6}


def test_a_cancel_reaches_more_children_than_the_caller_delivers_to(flows, h, family):
    run = family.start([1] * 260, limit=1)
    h.tick()
    flows.cancel(run)
    h.drain()

    assert statuses(flows) == {"cancelled": 261}


def test_a_cancelled_parent_ends_only_after_its_children_have_cleaned_up(flows, h):
    log = []

    @flows.register
    class Child(Flow):
        @step(wait_for="never")
        def hold(self, ctx): ...

        def finalize(self, ctx):
            log.append("child")

    @flows.register
    class Parent(Flow):
        @step
        def fan(self, ctx):
            return ctx.spawn([Child(), Child()])

        @fan.compensate
        def undo(self, ctx):
            log.append("parent")

    run = flows.start(Parent())
    h.drain()
    assert not flows.cancel(run.id).status.ended
    h.drain()

    assert log == ["child", "child", "parent"]
    assert flows.get(run.id).status == "cancelled"


def test_a_run_cancelled_during_its_spawning_step_starts_no_children(flows, h, family):
    @flows.register
    class Late(Flow):
        @step
        def fan(self, ctx):
            flows.cancel(ctx.run_id)
            return ctx.spawn([family.Child(item=1)])

    flows.start(Late())
    h.drain()

    assert statuses(flows) == {"cancelled": 1}


def test_a_deadline_covers_the_children_and_cancels_the_late_ones(flows, h, family):
    @flows.register
    class Quotes(Flow):
        @step(deadline=60, on_deadline="pick")
        def ask(self, ctx):
            return ctx.spawn([family.Child(item=5), family.Child(item="hold")], on_error="collect")

        @step(branch=False)
        def pick(self, ctx):
            return ctx.finish([result.value for result in ctx.results if result.ok])

    run = flows.start(Quotes())
    h.advance(59)
    assert flows.get(run.id).status == "waiting"
    h.advance(1)

    assert flows.result(run.id) == [5]
    assert statuses(flows, parent=run.id) == {"finished": 1, "cancelled": 1}


def test_skipping_the_wait_never_passes_off_a_missing_result_as_a_value(flows, h, family):
    run = family.start([1, "hold"])
    h.drain()
    flows.skip(run)
    h.drain()

    parent = flows.get(run)
    assert (parent.status, parent.step) == ("paused", "join")
    assert 'on_error="collect"' in parent.reason


def test_each_stage_of_a_loop_sees_its_own_children_and_the_checkpoint_stays_the_same_size(flows, h, family):
    sizes = []

    @flows.register
    class Stages(Flow):
        stage: int = 0

        @step
        def fan(self, ctx):
            if self.stage:
                assert ctx.results == [self.stage] * 3
            with flows.engine.database.connect() as connection:
                query = sa.text("SELECT length(memo) FROM orchestrator_runs WHERE id = :id")
                sizes.append(connection.scalar(query, {"id": ctx.run_id}))
            self.stage += 1
            return ctx.spawn([family.Child(item=self.stage)] * 3)

        @step
        def again(self, ctx):
            return ctx.goto("fan") if self.stage < 20 else ctx.finish()

    run = flows.start(Stages())
    h.drain()

    assert flows.get(run.id).status == "finished"
    assert max(sizes) <= sizes[2] + 2


def test_the_work_for_each_child_does_not_grow_with_their_number(flows, h, family):
    statements = []
    sa.event.listen(flows.engine.database.engine, "before_cursor_execute", lambda *_: statements.append(1))

    def cost(count):
        statements.clear()
        family.start(list(range(count)), limit=5)
        h.drain()
        return len(statements)

    small, medium, large = cost(10), cost(20), cost(100)
    assert large - medium == 8 * (medium - small) > 0


def test_a_restart_after_the_join_still_reads_the_results(flows, h, family):
    broken = [True]

    @flows.register
    class Report(Flow):
        @step
        def fan(self, ctx):
            return ctx.spawn([family.Child(item=1), family.Child(item=2)])

        @step
        def total(self, ctx):
            return ctx.fail("bug") if broken else ctx.finish(sum(ctx.results))

    run = flows.start(Report())
    h.drain()
    broken.clear()
    again = flows.restart(run.id)
    h.drain()

    assert flows.result(again.id) == 3
    assert family.log == [1, 2]


def test_a_restart_of_a_second_stage_reads_the_first_stages_results(flows, h, family):
    broken = ["fail"]

    @flows.register
    class Stages(Flow):
        @step
        def first(self, ctx):
            return ctx.spawn([family.Child(item=1), family.Child(item=2)])

        @step
        def second(self, ctx):
            return ctx.spawn([family.Child(item=item) for item in (sum(ctx.results), *broken)])

        @step
        def last(self, ctx):
            return ctx.finish(ctx.results)

    run = flows.start(Stages())
    h.drain()
    broken.clear()
    again = flows.restart(run.id, "second")
    h.drain()

    assert flows.result(again.id) == [3]


def test_a_child_cannot_be_skipped_before_its_turn(flows, h, family):
    run = family.start(["hold", 2], limit=1)
    h.drain()

    with pytest.raises(InvalidTransition, match="nothing to skip"):
        flows.skip(children_of(flows, run)[1].id)


class Unregistered(Flow):
    @step
    def only(self, ctx): ...


@pytest.mark.parametrize("flow_settings", [{"max_children": 3}])
@pytest.mark.parametrize(
    ("spawn", "complaint"),
    [
        (lambda ctx, child: ctx.spawn(child), "a list or a dict of children"),
        (lambda ctx, child: ctx.spawn([type(child)]), "a flow instance or a Celery signature"),
        (lambda ctx, child: ctx.spawn([Unregistered()]), "@flows.register"),
        (lambda ctx, child: ctx.spawn([child], limit=0), "at least 1"),
        (lambda ctx, child: ctx.spawn([child], on_error="colect"), "'collect'"),
        (lambda ctx, child: ctx.spawn(iter(lambda: child, None)), "max_children"),
        (lambda ctx, child: ctx.results, "no earlier step has spawned"),
    ],
)
def test_a_wrong_spawn_pauses_the_run_with_the_remedy(flows, h, family, spawn, complaint):
    @flows.register
    class Wrong(Flow):
        @step
        def fan(self, ctx):
            return spawn(ctx, family.Child(item=1))

    run = flows.start(Wrong())
    h.drain()

    assert complaint in flows.get(run.id).reason
    assert statuses(flows) == {"paused": 1}


def test_start_many_starts_all_in_order(flows, each, family):
    runs = flows.start_many((family.Child(item=n) for n in range(3)), context={"tenant": "a"}, delay=60)
    each.advance(59)
    assert family.log == []
    each.advance(1)

    assert [flows.result(run.id) for run in runs] == [0, 1, 2]
    assert all(run.context == {"tenant": "a"} and run.parent_id is None for run in runs)
    assert flows.start_many([]) == []


def test_start_many_starts_none_if_one_is_wrong(flows, h, family):
    with pytest.raises(StateError):
        flows.start_many([family.Child(item=1), family.Child(item=float("inf"))])

    assert flows.runs() == []


def test_start_many_in_a_step_commits_with_its_checkpoint(flows, each, family):
    @flows.register
    class Launcher(Flow):
        @step
        def launch(self, ctx):
            flows.start_many([family.Child(item=ctx.attempt)] * 2)
            if ctx.attempt == 1:
                raise ConnectionError

    flows.start(Launcher())
    each.advance(5)

    assert family.log == [2, 2]
