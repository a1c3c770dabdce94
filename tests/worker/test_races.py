"""What comes between an attempt's code and its checkpoint."""

import pytest

from orchestrator import Event, Flow, step
from orchestrator_stores.messages import events

PAID = Event("paid", key=lambda flow: "order-1")


def test_a_run_cancelled_as_it_subscribes_takes_no_event_from_the_next(flows, each):
    @flows.register
    class Payment(Flow):
        doomed: bool = False

        @step(wait_for=PAID)
        def pay(self, ctx): ...

        @pay.guard
        def meanwhile(self, ctx):
            if self.doomed:
                flows.cancel(ctx.run_id)

    assert each.speedrun(flows.start(Payment(doomed=True)).id).status == "cancelled"
    flows.publish("paid", key="order-1")
    assert each.speedrun(flows.start(Payment()).id).status == "finished"


@pytest.mark.parametrize("other_takes_it", [False, True])
def test_an_event_that_just_misses_a_visit_is_heard_at_the_next_wait(flows, each, other_takes_it):
    h, late = each, []

    @flows.register
    class Payment(Flow):
        patience: int

        @step(wait_for=PAID, deadline=lambda flow: flow.patience, on_deadline="grace")
        def pay(self, ctx):
            return ctx.finish("in time")

        @step(branch=True, wait_for=PAID)
        def grace(self, ctx):
            return ctx.finish(ctx.signal.payload)

        def cancel_if(self, ctx):
            if late and late.pop():
                # Its publisher has routed it to the subscribers, and delivers it only after this checkpoint.
                with flows.engine.database.connect() as connection:
                    event_id = events.add(connection, "paid", "order-1", '"late"', None, ctx.now)
                events.route(flows.engine.database, event_id)

    run = h.speedrun(flows.start(Payment(patience=60)).id)
    other = other_takes_it and h.speedrun(flows.start(Payment(patience=600)).id)
    late.append(True)
    h.advance(70)
    assert flows.get(run.id).result == "late"
    assert not other or flows.get(other.id).result == "in time"
    assert h.speedrun(flows.start(Payment(patience=600)).id).status == "waiting"


def test_what_a_listener_starts_outlives_the_step_whose_action_it_heard_of(flows, h):
    @flows.register
    class Idle(Flow):
        @step(wait_for="never")
        def rest(self, ctx): ...

    @flows.register
    class Stopper(Flow):
        @step
        def stop(self, ctx):
            flows.cancel(ctx.run_id, force=True)
            raise OSError

    flows.listen(lambda event: event.kind == "run_ended" and flows.start(Idle(), key="successor"))
    flows.start(Stopper())
    h.tick()
    assert len(flows.runs(key="successor")) == 1
