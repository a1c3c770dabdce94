"""Each input of `decide`, in each phase where it can occur, and the `next_action` that follows."""

from datetime import timedelta

import pytest

from orchestrator import Flow, Retry, StepResult, step
from orchestrator.errors import InvalidTransition
from orchestrator.machine import inputs
from orchestrator.machine.next_action import Bookkeeping, Code
from orchestrator.machine.payloads import CancelRequest, ChildUpdate
from orchestrator_stores.engine_state import Compensation, ControlState
from orchestrator_stores.enums import HookName, InboxKind
from orchestrator_stores.records import InboxMessage, RunRow
from tests.machine.driver import START, Machine


class Order(Flow):
    @step(retry=Retry(max_retries=1, delay=10, jitter=False, then="fail"))
    def book(self, ctx): ...

    @book.compensate
    def unbook(self, ctx): ...

    @step(wait_for="ok", deadline=100, on_deadline="ship", retry=Retry(max_retries=1, delay=10, jitter=False))
    def approve(self, ctx): ...

    @approve.on_enter
    def ask(self, ctx): ...

    @approve.after(50)
    def remind(self, ctx): ...

    @approve.on_reset
    def reset(self, ctx): ...

    @approve.on_exit
    def thank(self, ctx): ...

    @step(delay=lambda flow, now: 5, branch=False)
    def ship(self, ctx): ...

    @step(recovery="pause")
    def pay(self, ctx): ...


def returned(kind, hook=None, **details):
    return inputs.Returned(StepResult(kind, **details), hook)


def raised(hook=None, retryable=True):
    return inputs.Raised(ERROR, hook, retryable)


def delivered(kind, payload=None, name=None):
    return inputs.Delivered([InboxMessage("run", kind, name, payload and payload.text(), id=1)])


def child_ended(failure=None):
    return delivered(InboxKind.CHILD, ChildUpdate(id="child", no=0, stuck=0, ended=1, failure=failure))


ERROR = inputs.ErrorInfo("ValueError", "no")
DONE, SIGNAL = returned("done"), delivered(InboxKind.SIGNAL, name="ok")
CRASH, TIMEOUT = inputs.Lost("crashed", "killed"), inputs.Lost("timeout", "too slow")
PAUSE, RESUME, SKIP, CANCEL = inputs.Pause(), inputs.Resume(), inputs.Skip(), inputs.Cancel()
SPAWN = inputs.Returned(StepResult("spawn"), children=[RunRow("child", "Order", 1, "book", "", "run", START, START)])
UNDO = inputs.CompensationPlanned([Compensation(step="book", completed=True, key="key")])

# How a run gets to each position.
TICK = []
OPEN_WAIT = [DONE]
ENTER = [*OPEN_WAIT, inputs.Opened(START + timedelta(seconds=100), {})]
WAITING = [*ENTER, inputs.HookDone(HookName.ON_ENTER)]
REMINDED = [*WAITING, inputs.HookDone(HookName.AFTER)]
REMIND = [*WAITING, raised(HookName.AFTER)]
SIGNALLED = [*WAITING, SIGNAL]
EXIT = [*SIGNALLED, DONE]
RESET = [*SIGNALLED, returned("repeat")]
COMPUTE_DELAY = [*EXIT, inputs.HookDone(HookName.ON_EXIT)]
AT_MOST_ONCE = [returned("goto", step="pay")]
JOIN = [SPAWN]
PLAN = [returned("fail")]
COMPENSATE = [*PLAN, UNDO]

CASES = [
    (TICK, "ready at book, TICK", Code.ENTER_STEP),
    ([returned("skip")], "ready at approve, OPEN_WAIT", Code.ENTER_STEP),
    ([returned("stay", after=3)], "ready at book, TICK in 3", Code.RUN_BODY),
    ([returned("stay", HookName.GUARD, after=3)], "ready at book, TICK in 3", Code.ENTER_STEP),
    ([returned("reattempt", after=2)], "ready at book, TICK in 2", Code.RUN_BODY),
    ([returned("repeat", after=4)], "ready at book, TICK in 4", Code.ENTER_STEP),
    ([returned("pause")], "paused at book, TICK", None),
    ([returned("pause"), RESUME], "ready at book, TICK", Code.RUN_BODY),
    ([returned("finish")], "finished", None),
    ([raised()], "ready at book, TICK in 10", Code.RUN_BODY),
    ([raised(), raised()], "ready at book, PLAN_COMPENSATION", Bookkeeping.PLAN_COMPENSATION),
    ([raised(retryable=False)], "ready at book, PLAN_COMPENSATION", Bookkeeping.PLAN_COMPENSATION),
    ([raised(), PAUSE], "paused at book, TICK in 10", None),
    ([raised(), PAUSE, RESUME], "ready at book, TICK in 10", Code.RUN_BODY),
    ([CRASH], "ready at book, TICK", Code.RUN_BODY),
    ([CRASH] * 4, "paused at book, TICK", None),
    ([TIMEOUT], "ready at book, TICK", Bookkeeping.REPORT_TIMEOUT),
    ([inputs.RolledBack(ERROR, None, conflict=True)], "ready at book, TICK", Code.RUN_BODY),
    ([inputs.RolledBack(ERROR, None, False, disk_full=True)] * 5, "ready at book, TICK in 15", Code.RUN_BODY),
    ([inputs.RolledBack(ERROR, None, conflict=False)] * 4, "paused at book, TICK", None),
    ([inputs.NeedsOperator("Broken.", ERROR, None)], "paused at book, TICK", None),
    ([inputs.CodeMissing("No such step.", hopeless=True)], "paused at book, TICK", None),
    ([inputs.Throttled(None)], "waiting at book, TICK", None),
    ([inputs.Throttled(START + timedelta(seconds=7))], "ready at book, TICK in 7", Code.ENTER_STEP),
    ([SKIP], "ready at approve, OPEN_WAIT", Code.ENTER_STEP),
    ([CANCEL], "ready at book, PLAN_COMPENSATION", Bookkeeping.PLAN_COMPENSATION),
    ([inputs.Cancel(force=True)], "cancelled", None),
    ([delivered(InboxKind.CANCEL, CancelRequest(reason="Stop.", force=True))], "cancelled", None),
    ([PAUSE, inputs.Resume(step="pay")], "ready at pay, TICK", Code.ENTER_STEP),
    (OPEN_WAIT, "ready at approve, OPEN_WAIT", Code.ENTER_STEP),
    ([*OPEN_WAIT, CRASH], "ready at approve, OPEN_WAIT", Code.ENTER_STEP),
    ([*OPEN_WAIT, returned("skip", HookName.SKIP_IF)], "ready at ship, COMPUTE_DELAY", Code.COMPUTE_DELAY),
    (ENTER, "ready at approve, ENTER", Code.RUN_HOOK),
    ([*ENTER, raised(HookName.ON_ENTER)], "ready at approve, ENTER in 10", Code.RUN_HOOK),
    ([*ENTER, CRASH], "ready at approve, ENTER", Code.RUN_HOOK),
    ([*ENTER, SIGNAL, inputs.HookDone(HookName.ON_ENTER)], "ready at approve, TICK", Code.RUN_BODY),
    ([*ENTER, CANCEL], "ready at approve, EXIT", Code.RUN_HOOK),
    (WAITING, "waiting at approve, TICK in 50", Code.RUN_REMINDER),
    ([*WAITING, inputs.Recheck()], "ready at approve, TICK", Code.KEEP_WAITING),
    ([*WAITING, inputs.Recheck(), inputs.NoCodeDue()], "waiting at approve, TICK in 50", Code.RUN_REMINDER),
    ([*WAITING, inputs.Recheck(), inputs.EventsChanged({})], "ready at approve, TICK", Code.KEEP_WAITING),
    ([*WAITING, delivered(InboxKind.SIGNAL, name="other")], "waiting at approve, TICK in 50", Code.RUN_REMINDER),
    ([*WAITING, PAUSE, SIGNAL, RESUME], "ready at approve, TICK", Code.RUN_BODY),
    ([*WAITING, PAUSE, RESUME], "waiting at approve, TICK in 50", Code.RUN_REMINDER),
    ([*WAITING, SKIP], "ready at approve, EXIT", Code.RUN_HOOK),
    ([*WAITING, CRASH], "ready at approve, REMIND", Code.RUN_REMINDER),
    (REMINDED, "waiting at approve, TICK in 50", Code.EXPIRE_DEADLINE),
    ([*REMINDED, inputs.Expired()], "ready at approve, EXIT", Code.RUN_HOOK),
    ([*REMINDED, SIGNAL, inputs.Expired()], "ready at approve, TICK", Code.RUN_BODY),
    (REMIND, "ready at approve, REMIND in 10", Code.RUN_REMINDER),
    ([*REMIND, SKIP], "ready at approve, REMIND", Bookkeeping.CONTINUE),
    ([*REMIND, SKIP, inputs.NoCodeDue()], "waiting at approve, TICK in 50", Code.EXPIRE_DEADLINE),
    (SIGNALLED, "ready at approve, TICK", Code.RUN_BODY),
    (EXIT, "ready at approve, EXIT", Code.RUN_HOOK),
    ([*EXIT, raised(HookName.ON_EXIT)], "ready at approve, EXIT in 10", Code.RUN_HOOK),
    ([*EXIT, TIMEOUT], "ready at approve, EXIT", Bookkeeping.REPORT_TIMEOUT),
    ([*EXIT, SKIP], "ready at ship, COMPUTE_DELAY", Code.COMPUTE_DELAY),
    (RESET, "ready at approve, RESET", Code.RUN_HOOK),
    ([*RESET, inputs.HookDone(HookName.ON_RESET)], "ready at approve, OPEN_WAIT", Code.ENTER_STEP),
    (COMPUTE_DELAY, "ready at ship, COMPUTE_DELAY", Code.COMPUTE_DELAY),
    ([*COMPUTE_DELAY, inputs.DelayComputed(START + timedelta(seconds=5))], "ready at ship, TICK in 5", Code.ENTER_STEP),
    ([*AT_MOST_ONCE, CRASH], "ready at pay, TICK", Bookkeeping.PAUSE_AFTER_CRASH),
    ([*AT_MOST_ONCE, raised()], "paused at pay, TICK", None),
    ([*AT_MOST_ONCE, inputs.RolledBack(ERROR, None, conflict=True)], "paused at pay, TICK", None),
    ([*AT_MOST_ONCE, DONE], "finished", None),
    (JOIN, "waiting at book, JOIN", None),
    ([*JOIN, child_ended()], "ready at approve, OPEN_WAIT", Code.ENTER_STEP),
    ([*JOIN, child_ended("It failed.")], "ready at book, PLAN_COMPENSATION", Bookkeeping.PLAN_COMPENSATION),
    ([*JOIN, CANCEL], "waiting at book, JOIN", None),
    ([*JOIN, CANCEL, child_ended()], "ready at book, PLAN_COMPENSATION", Bookkeeping.PLAN_COMPENSATION),
    ([*JOIN, PAUSE, child_ended(), RESUME], "ready at approve, OPEN_WAIT", Code.ENTER_STEP),
    ([*PLAN, inputs.CompensationPlanned([])], "failed", None),
    (COMPENSATE, "ready at book, COMPENSATE", Code.RUN_HOOK),
    ([*COMPENSATE, inputs.HookDone(HookName.COMPENSATE)], "failed", None),
    ([*COMPENSATE, raised(HookName.COMPENSATE, retryable=False)], "paused at book, COMPENSATE", None),
    ([*COMPENSATE, SKIP], "failed", None),
    ([*COMPENSATE, inputs.Cancel(force=True)], "cancelled", None),
]


@pytest.mark.parametrize(("happened", "position", "action"), CASES)
def test_where_a_run_is_after_these_inputs_and_what_a_worker_does_next(happened, position, action):
    machine = Machine(Order).apply(*happened)
    assert machine.position == position
    has_message = machine.run.resend_at or machine.run.send_at
    assert (machine.next_action() if has_message else None) is action


@pytest.mark.parametrize(
    ("fields", "happened", "position"),
    [
        ({"wanted_key": "key"}, [], "waiting at book, ACQUIRE_KEY"),
        ({"wanted_key": "key"}, [delivered(InboxKind.RESOURCE_FREE)], "ready at book, ACQUIRE_KEY"),
        ({"wanted_key": "key"}, [inputs.KeyChecked(["older"])], "waiting at book, ACQUIRE_KEY"),
        ({"wanted_key": "key"}, [inputs.KeyChecked(["younger"])], "ready at book, PLAN_COMPENSATION"),
        ({"wanted_key": "key"}, [inputs.KeyChecked([])], "ready at book, TICK"),
        ({"control": ControlState(held=True)}, [], "waiting at book, COMPUTE_DELAY"),
        ({"control": ControlState(held=True)}, [delivered(InboxKind.START_CHILD)], "ready at book, TICK"),
    ],
)
def test_a_run_that_must_wait_its_turn(fields, happened, position):
    assert Machine(Order, **fields).apply(*happened).position == position


@pytest.mark.parametrize(
    ("happened", "action", "refusal"),
    [
        ([returned("finish")], CANCEL, "it has finished"),
        ([PAUSE], PAUSE, "already paused"),
        (WAITING, RESUME, "it is waiting, not paused"),
        (PLAN, SKIP, "between steps"),
        (COMPENSATE, CANCEL, "already ending"),
        ([*COMPENSATE, PAUSE], inputs.Resume(step="pay"), "is ending"),
    ],
)
def test_an_action_that_makes_no_sense_is_refused(happened, action, refusal):
    machine = Machine(Order).apply(*happened)
    with pytest.raises(InvalidTransition, match=refusal):
        machine.apply(action)


@pytest.mark.parametrize(
    ("action", "position"), [(PAUSE, "paused at approve, OPEN_WAIT"), (CANCEL, "ready at book, PLAN_COMPENSATION")]
)
def test_an_action_during_an_attempt_keeps_the_fence_and_waits_for_its_end(action, position):
    machine = Machine(Order)
    machine.claim()
    fence = machine.run.fence
    assert (machine.apply(action).position, machine.run.fence) == ("running at book, TICK", fence)
    assert (machine.apply(DONE).position, machine.run.fence) == (position, fence + 1)


def test_a_process_without_the_code_leaves_the_next_step_to_a_worker():
    machine = Machine(Order)
    definition, machine.definition = machine.definition, None
    assert machine.apply(SKIP).position == "ready at book, LEAVE"
    machine.definition = definition
    assert machine.next_action() is Bookkeeping.CONTINUE
    assert machine.apply(inputs.NoCodeDue()).position == "ready at approve, OPEN_WAIT"


@pytest.mark.parametrize("then", ["skip", "fail"])
def test_a_timeout_at_a_deadline_does_not_put_the_steps_retry_in_place_of_on_deadline(then):
    class Approval(Flow):
        @step(wait_for="ok", deadline=100, on_deadline="refuse", retry=Retry(max_retries=0, then=then))
        def approve(self, ctx): ...

        @step
        def pay(self, ctx): ...

        @step(branch=True)
        def refuse(self, ctx): ...

    machine = Machine(Approval).apply(inputs.Opened(START + timedelta(seconds=100), {}), TIMEOUT)
    assert machine.next_action() is Code.EXPIRE_DEADLINE
    assert machine.apply(inputs.Expired()).position == "ready at refuse, TICK"
