"""Threads that really compete for a bucket, a schedule, a parent or a restart, on each database."""

import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

from orchestrator import Flow, Limit, step
from orchestrator.maintenance.scheduling import Scheduler

THREADS = 4


def together(work, items):
    """Call `work` on each item, in rounds of threads that all begin at the same moment."""
    barrier = threading.Barrier(THREADS)

    def at_once(item):
        barrier.wait(60)
        return work(item)

    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(at_once, items))


def deliver_together(harness):
    messages = harness.messages
    harness.lose_messages()
    together(harness.deliver, messages)


def test_the_first_users_of_a_key_share_one_bucket(flows, each, caplog):
    @flows.register
    class Call(Flow):
        tenant: int

        @step(limit=Limit(rate="1/h", key=lambda flow: flow.tenant))
        def call(self, ctx): ...

    flows.start_many(Call(tenant=tenant) for tenant in range(8) for _ in range(THREADS))
    deliver_together(each)

    assert sorted(run.state["tenant"] for run in flows.runs(status="finished")) == list(range(8))
    assert caplog.messages == []


def test_children_that_end_together_join_once(flows, each, caplog):
    joined = []

    @flows.register
    class Child(Flow):
        @step
        def work(self, ctx): ...

    @flows.register
    class Parent(Flow):
        @step
        def fan(self, ctx):
            return ctx.spawn([Child()] * THREADS)

        @step
        def join(self, ctx):
            joined.append(ctx.run_id)

    runs = flows.start_many([Parent()] * 2 * THREADS)
    for _ in ("parents", "children", "joins"):
        deliver_together(each)

    assert sorted(joined) == sorted(run.id for run in runs)
    assert (each.messages, caplog.messages) == ([], [])


def test_workers_that_meet_new_schedules_together_fire_each_time_once(flows, each, caplog):
    @flows.register
    class Job(Flow):
        @step
        def work(self, ctx): ...

    for n in range(5):
        flows.schedule(Job, name=f"job {n}", every=60, overlap="allow", catch_up=True)
    schedulers = [Scheduler(flows.engine) for _ in range(THREADS)]
    together(Scheduler.fire_due, schedulers)
    each.jump(timedelta(minutes=3))
    together(Scheduler.fire_due, schedulers)

    fired = [(run.schedule, run.scheduled_for) for run in flows.runs()]
    assert len(fired) == len(set(fired)) == 15
    assert caplog.messages == []


def test_bulk_restarts_at_the_same_moment_restart_each_run_once(flows, each):
    @flows.register
    class Order(Flow):
        @step
        def charge(self, ctx):
            return ctx.fail()

    runs = flows.start_many([Order()] * 6)
    each.drain()
    reports = together(lambda _: flows.bulk("restart", flow=Order), range(THREADS))

    assert sorted(run for report in reports for run in report.done) == sorted(run.id for run in runs)
    assert flows.count(status="ready") == [{"count": 6}]
