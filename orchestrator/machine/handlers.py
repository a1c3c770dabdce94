"""When a handler interrupts a run, and what follows its attempt."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from orchestrator.machine import interruptions, position
from orchestrator.machine.builder import TransitionBuilder
from orchestrator.machine.inputs import AttemptOutput, Returned
from orchestrator.machine.results import apply_ending, record, use
from orchestrator_stores.engine_state import Goto
from orchestrator_stores.enums import HookName, LossKind, Outcome, Phase, Status
from orchestrator_stores.records import InboxMessage


def learn_names(builder: TransitionBuilder, names: Iterable[str]) -> None:
    """Note that these names are for handlers. Only one that a step now waits for is dropped: this code may be older."""
    wait, definition = builder.run.wait, builder.definition
    handled = {*wait.handled, *names}.difference(definition.awaited if definition else ())
    if handled != set(wait.handled):
        wait.handled = tuple(sorted(handled))
        wait.closed_signals = tuple(name for name in wait.closed_signals if name not in handled)


def subscribe(builder: TransitionBuilder, topics: Mapping[str, list[str]]) -> None:
    """Have the handlers listen under these topics from now on."""
    run, wait = builder.run, builder.run.wait
    assert builder.definition is not None
    run.handler_digest = builder.definition.handler_digest
    if not position.handlers_listen(run):
        return
    moved_to_steps: dict[str, list[str]] = {name: [] for name in wait.handler_topics if name not in wait.handled}
    changed = {name: new for name, new in topics.items() if new != wait.handler_topics.get(name, [])}
    if changed or moved_to_steps:
        wait.handler_topics = {
            name: new for name, new in (wait.handler_topics | moved_to_steps | changed).items() if new
        }
        builder.out.subscribe = moved_to_steps | builder.out.subscribe | changed
        builder.wants_events = True


def interrupt_if_due(builder: TransitionBuilder, *, yielded: bool) -> None:
    """The last part of every decision. `yielded` is true once a worker has found that nothing else comes first."""
    run = builder.run
    if not position.for_handlers(run):
        run.control.skips_message = False
    if run.status not in (Status.READY, Status.WAITING) or not position.handler_is_due(run, builder.definition):
        return
    # What follows a lost attempt may be a pause, and a handler must not carry the run past that.
    unjudged = run.attempts.lost in (LossKind.CRASHED, LossKind.TIMEOUT)
    if unjudged and not yielded and run.due_at is not None and run.due_at <= builder.now:
        return
    names, keeps_ticket = position.for_handlers(run), builder.keeps_ticket
    run.control.interrupted = interruptions.position_of(run)
    # Without the code, the message is sent as the step's would be. A worker then finds its handler and sends it anew.
    if len(names) == 1 and builder.definition and names[0] in builder.definition.handlers:
        interruptions.update(run, name=names[0])
    builder.begin_now(Phase.HANDLE)
    builder.keeps_ticket = keeps_ticket


def go_back(builder: TransitionBuilder) -> None:
    """Return to what the run was doing, with its times. What it waited for may have come in the meantime."""
    run, saved = builder.run, interruptions.restore(builder.run)
    assert saved is not None
    builder.keeps_ticket = True
    builder.ready(saved.due_at, saved.reason)
    if saved.status is Status.WAITING:
        builder.schedule_next()
        if run.status is Status.WAITING and run.phase is Phase.TICK:
            run.reason = saved.reason


def pause_at_step(builder: TransitionBuilder, reason: str, error_type: str | None = None) -> None:
    """Pause an interrupted run where it was before that, with its times."""
    run, saved = builder.run, interruptions.restore(builder.run)
    assert saved is not None
    run.status, run.due_at = saved.status, saved.due_at
    builder.pause(reason, error_type)


def listen_again(builder: TransitionBuilder) -> None:
    """For a run that goes on after all, though a handler had finished it."""
    run = builder.run
    if run.wait.handlers_closed:
        run.wait.handlers_closed = False
        run.handler_digest = run.handler_digest and position.OUTDATED


def found(builder: TransitionBuilder, message: InboxMessage) -> None:
    """Drop a message that was skipped. Any other is handled next, with its own handler's timeout."""
    if builder.run.control.skips_message:
        builder.run.control.skips_message = False
        builder.record_attempt(Outcome.SKIPPED, HookName.HANDLER, detail=message.name)
        use(builder, message, f"The handler of {message.name!r} was skipped.", rejected=True)
        go_back(builder)
    else:
        interruptions.update(builder.run, name=message.name)
        builder.begin_now(Phase.HANDLE)
        builder.keeps_ticket = True


def skip(builder: TransitionBuilder) -> None:
    """Give up the message in hand. A worker drops it, since the row does not say which one it is."""
    builder.run.control.skips_message = True
    builder.begin_now(Phase.HANDLE)


def returned(builder: TransitionBuilder, report: Returned, output: AttemptOutput | None) -> None:
    run, result, message = builder.run, report.result, report.message
    assert message is not None
    record(builder, report, output)
    use(builder, message, output.reply if output else None)
    if result.kind == "pause":
        pause_at_step(builder, result.reason or "Paused by its own handler.")
    elif result.kind == "done" or position.is_ending(run):
        go_back(builder)
    elif result.kind == "goto":
        run.result = None  # of a finish that was waiting for the handlers
        builder.leave(Goto(step=result.step or ""))
    else:
        apply_ending(builder, report)
