"""A restart repeats nothing that was complete, and keeps the idempotency keys of the rest."""

import pytest

from orchestrator import Flow, Orchestrator, Retry, step
from orchestrator.testing import Harness

GIVE_UP = Retry(max_retries=0, then="fail")


class Billing:
    def __init__(self, limit=None, undo_child=False, undo_parent=False):
        self.flows = flows = Orchestrator()
        self.broken, self.log, self.keys = {2}, [], {}
        site = self

        @flows.register
        class Bill(Flow, retry=GIVE_UP):
            customer: int
            steps: int = 0

            @step
            def reserve(self, ctx):
                self.steps += 1
                site.log.append(("reserve", self.customer))

            if undo_child:

                @reserve.compensate
                def release(self, ctx):
                    site.log.append(("release", self.customer))

            @step(delay=lambda flow: flow.customer)
            def charge(self, ctx):
                site.keys.setdefault(self.customer, []).append(ctx.idempotency_key)
                if self.customer in site.broken:
                    raise ConnectionError
                site.log.append(("charge", self.customer))
                return ctx.finish([self.customer, self.steps])

        @flows.register
        class Month(Flow, retry=GIVE_UP):
            customers: list[int]

            @step
            def open(self, ctx): ...

            if undo_parent:

                @open.compensate
                def close(self, ctx): ...

            @step
            def bill(self, ctx):
                site.log.append(("spawn", None))
                return ctx.spawn([Bill(customer=customer) for customer in self.customers], limit=limit)

            @step
            def total(self, ctx):
                return ctx.finish(list(ctx.results))

        @flows.register
        class Year(Flow):
            @step
            def months(self, ctx):
                return ctx.spawn([Month(customers=[0]), Month(customers=[1, 2, 3])])

            @step
            def total(self, ctx):
                return ctx.finish(list(ctx.results))

        self.Month, self.Year = Month, Year

    def did(self, what):
        return sorted(customer for action, customer in self.log if action == what)

    def fail_then_mend(self, h, flow):
        failed = h.speedrun(self.flows.start(flow).id)
        assert failed.error_type == "ChildFailed"
        self.broken.clear()
        return failed


@pytest.mark.parametrize("limit", [None, 1, 2])
def test_finished_children_keep_their_results_and_the_rest_their_keys(database_url, limit):
    site = Billing(limit)
    with Harness(site.flows, database_url) as h:
        failed = site.fail_then_mend(h, site.Month(customers=[1, 2, 0, 3, 4]))
        again = h.speedrun(site.flows.restart(failed.id).id)
    assert again.result == [[1, 1], [2, 1], [0, 1], [3, 1], [4, 1]]
    assert site.did("charge") == site.did("reserve") == [0, 1, 2, 3, 4]
    assert site.log.count(("spawn", None)) == 1
    assert len(site.keys[2]) == 2
    assert len(set(site.keys[2])) == 1


def test_it_holds_through_several_restarts_and_levels():
    site = Billing()
    with Harness(site.flows) as h:
        first = site.fail_then_mend(h, site.Year())
        site.broken.add(3)
        second = h.speedrun(site.flows.restart(first.id).id)
        site.broken.clear()
        site.flows.cancel((third := site.flows.restart(second.id)).id)
        assert h.speedrun(site.flows.restart(third.id).id).result == [[[0, 1]], [[1, 1], [2, 1], [3, 1]]]
        assert h.speedrun(site.flows.restart(first.id).id).status == "finished"
    assert site.did("charge") == [0, 1, 2, 3]
    assert {len(set(keys)) for keys in site.keys.values()} == {1}


def test_a_compensated_child_begins_anew_with_new_keys():
    site = Billing(undo_child=True)
    with Harness(site.flows) as h:
        failed = site.fail_then_mend(h, site.Month(customers=[1, 2]))
        assert h.speedrun(site.flows.restart(failed.id).id).result == [[1, 1], [2, 1]]
    assert (site.did("reserve"), site.did("release"), site.did("charge")) == ([1, 2, 2], [2], [1, 2])
    assert len(set(site.keys[2])) == 2


def test_a_compensated_parent_keeps_the_children_that_it_spawns_again():
    site = Billing(undo_parent=True)
    with Harness(site.flows) as h:
        failed = site.fail_then_mend(h, site.Month(customers=[1, 1, 2]))
        assert h.speedrun(site.flows.restart(failed.id, "open").id).result == [[1, 1], [1, 1], [2, 1]]
    assert site.did("charge") == [1, 1, 2]
    assert len(set(site.keys[2])) == 1


def test_a_child_that_was_restarted_by_itself_is_not_run_a_third_time():
    site = Billing()
    with Harness(site.flows) as h:
        failed = site.fail_then_mend(h, site.Month(customers=[1, 2]))
        alone = site.flows.restart(site.flows.runs(parent=failed.id, status="failed")[0].id)
        site.flows.pause(alone.id)
        again = h.speedrun(site.flows.restart(failed.id).id)
        assert (again.status, alone.id in again.reason) == ("paused", True)
        assert again.reason.endswith("is still paused. Let it end, then resume this run.")
        h.speedrun(site.flows.resume(alone.id).id)
        assert h.speedrun(site.flows.resume(again.id).id).result == [[1, 1], [2, 1]]
    assert site.did("charge") == [1, 2]


@pytest.mark.parametrize("cancelled_in", ["reserve", "charge"])
def test_a_step_that_a_cancel_let_complete_is_not_repeated(cancelled_in):
    flows, calls = Orchestrator(), []

    def work(ctx):
        calls.append(ctx.step)
        if ctx.step == cancelled_in:
            flows.cancel(ctx.run_id)

    @flows.register
    class Order(Flow):
        @step
        def reserve(self, ctx):
            work(ctx)

        @step
        def charge(self, ctx):
            work(ctx)
            return ctx.finish("receipt")

    with Harness(flows) as h:
        run = h.speedrun(flows.start(Order()).id)
        assert (run.status, run.result) == ("cancelled", None)
        assert h.speedrun(flows.restart(run.id).id).result == "receipt"
    assert calls == ["reserve", "charge"]


@pytest.mark.parametrize("as_child", [False, True])
@pytest.mark.parametrize("mishap", ["crash", "error", "force"])
def test_a_step_that_runs_at_most_once_is_not_repeated_by_a_restart(mishap, as_child):
    flows, paid = Orchestrator(), []

    @flows.register
    class Pay(Flow):
        @step(recovery="pause", delay=10, deadline=60 if as_child else None)
        def wire(self, ctx):
            paid.append(ctx.run_id)
            if mishap == "error":
                raise ConnectionError
            if mishap == "force":
                flows.cancel(ctx.run_id, force=True)

    @flows.register
    class Payroll(Flow):
        @step
        def pay(self, ctx):
            return ctx.spawn([Pay()])

    with Harness(flows) as h:
        run = flows.start(Payroll() if as_child else Pay())
        h.drain()
        h.jump(10)
        if mishap == "crash":
            if as_child:
                h.tick()  # opens the visit
            h.crash_next_step()
        h.drain()
        if not h.speedrun(run.id).status.ended:
            flows.cancel(run.id)
        again = h.speedrun(flows.restart(h.speedrun(run.id).id).id)
        assert len(paid) == 1
        (paused,) = flows.runs(status="paused")
        assert "Check whether its effect happened" in paused.reason
        flows.skip(paused.id)
        assert (h.speedrun(again.id).status, len(paid)) == ("finished", 1)


def test_a_restart_asks_on_resume_about_an_attempt_that_was_lost():
    flows, paid = Orchestrator(), []

    @flows.register
    class Pay(Flow):
        @step
        def wire(self, ctx):
            paid.append(ctx.idempotency_key)
            if len(paid) == 1:
                flows.cancel(ctx.run_id, force=True)

        @wire.on_resume
        def look_up(self, ctx):
            return ctx.finish("found") if ctx.step_key in paid else None

    with Harness(flows) as h:
        run = h.speedrun(flows.start(Pay()).id)
        flows.cancel((second := flows.restart(run.id)).id)
        assert (h.speedrun(flows.restart(second.id).id).result, len(paid)) == ("found", 1)
