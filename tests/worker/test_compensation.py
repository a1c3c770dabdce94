"""`compensate` hooks, and `restart` after them."""

import pytest

from orchestrator import Flow, Limit, Retry, step
from orchestrator.errors import InvalidTransition


@pytest.fixture
def trip(flows):
    """A saga of three steps and a wait. `faults` maps a step or hook to what it does instead of succeeding."""

    class Trip:
        log, keys, undone, faults = [], {}, {}, {}

        @flows.register
        class Saga(Flow, retry=Retry(max_retries=1, then="fail")):
            booked: list[str] = []

            @step
            def flight(self, ctx):
                return Trip.book(self, ctx)

            @flight.compensate
            def undo_flight(self, ctx):
                return Trip.undo(self, ctx)

            @step(timeout=10)
            def hotel(self, ctx):
                return Trip.book(self, ctx)

            @hotel.compensate
            def undo_hotel(self, ctx):
                return Trip.undo(self, ctx)

            @step(delay=60)
            def car(self, ctx):
                return Trip.book(self, ctx)

            @car.compensate
            def undo_car(self, ctx):
                return Trip.undo(self, ctx)

            @step(wait_for="confirm", deadline=3600)
            def confirm(self, ctx):
                return None if ctx.signal.payload else ctx.fail("declined")

            def finalize(self, ctx):
                Trip.log.append(f"finalize {ctx.ending.status}")

        @staticmethod
        def book(flow, ctx):
            Trip.log.append(ctx.step)
            Trip.keys[ctx.step] = ctx.idempotency_key
            flow.booked.append(ctx.step)
            return Trip.faults.get(ctx.step, lambda ctx: None)(ctx)

        @staticmethod
        def undo(flow, ctx):
            name = ctx.undoing.step
            Trip.log.append(f"undo {name}")
            Trip.undone.setdefault(name, []).append((ctx.undoing, ctx.idempotency_key, list(flow.booked)))
            flow.booked = [each for each in flow.booked if each != name]
            return Trip.faults.get(f"undo {name}", lambda ctx: None)(ctx)

        def start(self):
            return flows.start(self.Saga()).id

        def undos(self):
            return [line.removeprefix("undo ") for line in self.log if line.startswith("undo ")]

    return Trip()


def refuse(ctx):
    raise ConnectionError("refused")


def test_a_failure_undoes_each_step_newest_first_and_then_finalizes(flows, each, trip):
    run = trip.start()
    flows.signal(run, "confirm", False)
    ended = each.speedrun(run)

    assert trip.log == ["flight", "hotel", "car", "undo car", "undo hotel", "undo flight", "finalize failed"]
    assert (ended.status, ended.step, ended.reason, ended.state) == ("failed", "confirm", "declined", {"booked": []})
    undoing, own_key, booked = trip.undone["hotel"][0]
    assert (undoing.completed, undoing.idempotency_key, booked) == (True, trip.keys["hotel"], ["flight", "hotel"])
    assert own_key not in trip.keys.values()
    history = [(entry.step, entry.outcome) for entry in flows.history(run) if entry.hook == "compensate"]
    assert history == [("car", "done"), ("hotel", "done"), ("flight", "done")]


def test_a_finished_run_undoes_nothing(flows, h, trip):
    run = trip.start()
    flows.signal(run, "confirm", True)
    h.speedrun(run)

    assert trip.log == ["flight", "hotel", "car", "finalize finished"]


def test_a_missed_deadline_compensates(flows, h, trip):
    run = trip.start()
    h.advance(4000)

    assert trip.undos() == ["car", "hotel", "flight"]
    assert flows.get(run).error_type == "DeadlineExceeded"


@pytest.mark.parametrize("how", ["raises", "times out", "fails", "crashes"])
def test_a_step_whose_outcome_is_unknown_is_undone_as_not_completed(flows, h, trip, how):
    faults = {"raises": refuse, "times out": lambda ctx: h.jump(11), "fails": lambda ctx: ctx.fail("full")}
    trip.faults["hotel"] = faults.get(how, lambda ctx: h.crash_next_step())
    run = trip.start()
    if h.speedrun(run).status == "paused":
        flows.cancel(run)
        h.drain()

    assert trip.undos() == ["hotel", "flight"]
    undoing = trip.undone["hotel"][0][0]
    assert (undoing.completed, undoing.idempotency_key) == (False, trip.keys["hotel"])


def test_a_step_that_was_only_waiting_for_its_delay_is_not_undone(flows, h, trip):
    run = trip.start()
    h.drain()
    flows.cancel(run, "changed plans")
    h.drain()

    assert trip.undos() == ["hotel", "flight"]
    assert (flows.get(run).status, flows.get(run).reason) == ("cancelled", "changed plans")


def test_a_step_that_was_running_when_the_cancel_came_is_undone_as_completed(flows, h, trip):
    trip.faults["hotel"] = lambda ctx: flows.cancel(ctx.run_id) and None
    trip.start()
    h.drain()

    assert trip.undos() == ["hotel", "flight"]
    assert trip.undone["hotel"][0][0].completed


def test_a_step_that_skipped_itself_is_not_undone(flows, h, trip):
    trip.faults.update(hotel=lambda ctx: ctx.skip(), car=lambda ctx: ctx.fail())
    h.speedrun(trip.start())

    assert trip.undos() == ["car", "flight"]


def test_a_step_visited_twice_is_undone_once_in_the_place_and_with_the_key_of_its_last_visit(flows, each, trip):
    trip.faults["hotel"] = lambda ctx: ctx.goto("flight")
    trip.faults["flight"] = lambda ctx: ctx.fail() if ctx.visit > 1 else None
    each.speedrun(trip.start())

    assert trip.undos() == ["flight", "hotel"]
    assert trip.undone["flight"][0][0].idempotency_key == trip.keys["flight"]


def test_a_crash_while_compensating_repeats_only_that_hook_with_the_same_key(flows, each, trip):
    trip.faults["car"] = lambda ctx: ctx.fail()
    trip.faults["undo hotel"] = lambda ctx: each.crash_next_step() if ctx.attempt == 1 else None
    ended = each.speedrun(trip.start())

    assert trip.undos() == ["car", "hotel", "hotel", "flight"]
    assert trip.undone["hotel"][0] == trip.undone["hotel"][1]
    assert ended.status == "failed"


@pytest.fixture
def stuck(flows, h, trip):
    """A run that is paused because its second compensation keeps failing."""
    trip.faults.update({"car": lambda ctx: ctx.fail("none left"), "undo hotel": refuse})
    run = h.speedrun(trip.start())
    assert (run.status, trip.undos()) == ("paused", ["car", "hotel", "hotel"])
    assert "hotel's compensate raised ConnectionError" in run.reason
    trip.log.clear()
    del trip.faults["undo hotel"]
    return run.id


@pytest.mark.parametrize(("action", "undos"), [("resume", ["hotel", "flight"]), ("skip", ["flight"])])
def test_a_compensation_that_keeps_failing_can_be_resumed_or_skipped(flows, h, trip, stuck, action, undos):
    getattr(flows, action)(stuck)
    h.drain()

    assert trip.undos() == undos
    assert (flows.get(stuck).status, flows.get(stuck).reason) == ("failed", "none left")


def test_only_force_stops_compensating(flows, h, trip, stuck):
    with pytest.raises(InvalidTransition, match="already ending"):
        flows.cancel(stuck)
    with pytest.raises(InvalidTransition, match="is ending"):
        flows.resume(stuck, step="flight")
    flows.cancel(stuck, force=True)
    h.drain()

    assert (flows.get(stuck).status, trip.log) == ("cancelled", [])
    with pytest.raises(InvalidTransition, match="compensated"):
        flows.restart(stuck)


def test_a_compensation_cannot_send_the_run_elsewhere(flows, h, trip):
    trip.faults.update({"hotel": lambda ctx: ctx.fail(), "undo hotel": lambda ctx: ctx.goto("car")})
    run = h.speedrun(trip.start())

    assert run.status == "paused"
    assert "cannot return ctx.goto()" in run.reason


def test_a_compensated_run_restarts_only_at_a_named_step_and_with_new_keys(flows, h, trip):
    trip.faults["car"] = lambda ctx: ctx.fail()
    old = h.speedrun(trip.start())
    old_keys = set(trip.keys.values())
    with pytest.raises(InvalidTransition, match="Name the step"):
        flows.restart(old.id)

    trip.faults.clear()
    new = h.speedrun(flows.restart(old.id, "flight").id)

    assert new.state == {"booked": ["flight", "hotel", "car"]}
    assert old_keys.isdisjoint(trip.keys.values())
    assert flows.get(old.id).status == "failed"


def test_a_run_with_nothing_undone_restarts_at_its_last_step_with_the_same_key(flows, h, trip):
    trip.faults["hotel"] = lambda ctx: ctx.pause()
    old = h.speedrun(trip.start())
    flows.cancel(old.id, force=True)
    key = trip.keys["hotel"]
    trip.faults["hotel"] = lambda ctx: ctx.fail()
    h.speedrun(flows.restart(old.id).id)

    assert trip.log[:3] == ["flight", "hotel", "hotel"]
    assert trip.keys["hotel"] == trip.undone["hotel"][0][0].idempotency_key == key


def test_a_failed_fan_out_undoes_live_children_and_lets_the_parent_undo_finished_ones(flows, h, trip):
    finished = []

    @flows.register
    class Seat(Flow):
        row: int

        @step(delay=lambda flow: flow.row)
        def book(self, ctx):
            return ctx.fail("taken") if self.row == 2 else None

    @flows.register
    class Party(Flow):
        @step
        def book(self, ctx):
            return ctx.spawn([Seat(row=1), Seat(row=2), trip.Saga()])

        @book.compensate
        def unbook(self, ctx):
            finished.extend(child.result for child in flows.runs(parent=ctx.run_id, status="finished", limit=None))

    assert h.speedrun(flows.start(Party()).id).status == "failed"
    assert trip.undos() == ["hotel", "flight"]
    assert finished == [{"row": 1}]


@pytest.mark.parametrize(("skipped", "undone"), [(False, [False]), (True, [])])
def test_a_waiting_step_is_undone_only_if_its_on_enter_ran(flows, h, skipped, undone):
    seen = []

    @flows.register
    class Review(Flow):
        @step(wait_for="verdict", skip_if=lambda flow: skipped)
        def ask(self, ctx): ...

        @ask.on_enter
        def open_ticket(self, ctx): ...

        @step(wait_for="never")
        def rest(self, ctx): ...

        @ask.compensate
        @rest.compensate
        def undo(self, ctx):
            seen.append(ctx.undoing.completed)

    run = flows.start(Review())
    h.drain()
    flows.cancel(run.id)

    assert (h.speedrun(run.id).status, seen) == ("cancelled", undone)


def test_a_hook_has_its_steps_queue_and_timeout_but_not_its_limit(flows, h):
    @flows.register
    class Pay(Flow):
        @step(queue="payments", timeout=7, limit=Limit(rate="1/h"))
        def charge(self, ctx): ...

        @charge.compensate
        def refund(self, ctx): ...

        @step
        def ship(self, ctx):
            return ctx.fail()

    run, seen = flows.start(Pay()), []
    while h.tick():
        seen += [(message.label, message.queue, message.timeout) for message in h.messages]

    assert seen[-1] == ("Pay.refund", "payments", 7)
    assert flows.get(run.id).status == "failed"
