"""All that an action will bring about, in sentences for its confirmation."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from orchestrator.authoring.definition import Definition
from orchestrator.client import browsing
from orchestrator.display.graph import title_of
from orchestrator.display.text import counted
from orchestrator.machine import position
from orchestrator.runtime.engine import Engine
from orchestrator_stores.enums import Phase, Status
from orchestrator_stores.records import RunRow

_ALWAYS = {
    "pause": "A paused run waits until it is resumed. An attempt that is running ends first, and no deadline moves.",
    "resume": "A resumed run goes on with a fresh retry budget.",
    "skip": "A run goes on at once without what is skipped, so later steps lack whatever it would have done.",
    "cancel": "A cancelled run runs no more steps, only its hooks and compensations. This cannot be undone.",
    "restart": "A new run begins from the last state. The old one stays as it ended.",
}
_HOOK_NAMES = {Phase.EXIT: "on_exit", Phase.RESET: "on_reset", Phase.REMIND: "reminder", Phase.COMPENSATE: "undoing"}
_NAMED_PARENTS = 5


def of_one(engine: Engine, action: str, run: RunRow) -> list[str]:
    definition = engine.registry.find(run)
    sentences = [_ALWAYS[action]]
    if action == "pause":
        sentences += _pausing(run)
    elif action == "resume":
        sentences += _resuming(run, definition)
    elif action == "skip":
        sentences += _skipping(run, definition)
    elif action == "cancel":
        sentences += [*_cancelling(run, definition), *_failing_parents(engine, [run])]
    else:
        sentences += _restarting(run)
    return sentences


def of_many(engine: Engine, action: str, runs: Sequence[RunRow]) -> list[str]:
    sentences = [_ALWAYS[action]]
    children = sum(map(position.live_children, runs))
    if children and action in ("skip", "cancel"):
        sentences.append(f"This cancels their {_live_children(children)}, and any children of those.")
    if children and action == "pause":
        sentences.append(f"Their {_live_children(children)} will go on.")
    held = [run for run in runs if is_paused_on_purpose(run)]
    if held and action in ("resume", "skip"):
        sentences.append(f"This releases {counted(len(held), 'run')} paused on purpose, and not by an error.")
    once = [run for run in runs if action == "resume" and _repeats_an_effect(run, engine.registry.find(run))]
    if once:
        where = counted(len(once), "run")
        sentences.append(f"In {where}, a step that must not run twice runs again. Check those first.")
    if action == "skip":
        for hook, size in Counter(_HOOK_NAMES[run.phase] for run in runs if run.phase in _HOOK_NAMES).items():
            sentences.append(f"In {counted(size, 'run')}, what is skipped is the step's {hook}.")
    if action == "cancel":
        if undone := len([run for run in runs if run.cleanup.compensable]):
            sentences.append(f"In {counted(undone, 'run')}, the steps that have a compensation are undone.")
        sentences += _failing_parents(engine, runs)
    compensated = [run for run in runs if action == "restart" and run.cleanup.compensated]
    if compensated:
        refused = counted(len(compensated), "run")
        sentences.append(f"{refused} will be refused: after compensations, a restart needs a step, chosen on its page.")
    return sentences


def named(run: RunRow) -> str:
    """A run as the lists show it."""
    return f"{run.flow} …{run.id[-8:]}"


def skipped_part(run: RunRow, definition: Definition | None) -> str:
    """What a skip would pass over: the step, or one of its hooks."""
    step = title_of(definition, run.step)
    return f"the {_HOOK_NAMES[run.phase]} of {step}" if run.phase in _HOOK_NAMES else step


def is_paused_on_purpose(run: RunRow) -> bool:
    return run.status is Status.PAUSED and run.error_type is None


def _live_children(number: int) -> str:
    return counted(number, "live child", "live children")


def _repeats_an_effect(run: RunRow, definition: Definition | None) -> bool:
    spec = definition.find(run.step) if definition else None
    in_its_code = run.phase in (Phase.ENTER, Phase.TICK, Phase.REMIND)
    return spec is not None and spec.at_most_once and in_its_code and run.control.paused_from == "attempt"


def _pausing(run: RunRow) -> Iterator[str]:
    if children := position.live_children(run):
        yield f"Its {_live_children(children)} will go on."
    if run.parent_id:
        yield "Its parent waits for it meanwhile."


def _resuming(run: RunRow, definition: Definition | None) -> Iterator[str]:
    if _repeats_an_effect(run, definition):
        title = title_of(definition, run.step)
        yield f"{title} runs again, and must not run twice. If its effect happened, skip it instead."
    elif is_paused_on_purpose(run):
        yield "It was paused on purpose, and not by an error."
    if children := position.live_children(run):
        yield f"Going on at a step that you choose cancels its {_live_children(children)}."


def _skipping(run: RunRow, definition: Definition | None) -> Iterator[str]:
    spec = definition.find(run.step) if definition else None
    children = position.live_children(run)
    if children and run.phase is not Phase.REMIND:
        yield f"This cancels its {_live_children(children)}, and any children of those."
    if run.phase is Phase.COMPENSATE:
        yield f"What {title_of(definition, run.step)} did stays done. The other compensations still run."
    elif run.phase is Phase.REMIND:
        yield "Only the reminder is skipped, and the wait goes on."
    elif run.phase not in _HOOK_NAMES and spec:
        if position.has_unread(run):
            yield "A signal has come for this step, and the step will not read it."
        if definition and not definition.takes_jumps:
            yield "The canvas is cancelled." if children else "The canvas goes on as if this had returned None."
        elif spec.next:
            yield f"The next step is {title_of(definition, spec.next)}."
        else:
            yield "This is the last step, so the run ends."


def _cancelling(run: RunRow, definition: Definition | None) -> Iterator[str]:
    if position.is_ending(run):
        yield "It is ending already. Force ends it now, and what it has not yet undone stays done."
    elif run.cleanup.compensable:
        steps = ", ".join(title_of(definition, step) for step in reversed(run.cleanup.compensable))
        yield f"These steps are undone, if they have run: {steps}."
    if children := position.live_children(run):
        yield f"This cancels its {_live_children(children)}, and any children of those."
    if run.status in (Status.READY, Status.RUNNING):
        yield "It may move on meanwhile. It is cancelled wherever it is by then, with any children that it has."
    if run.related.successors:
        yield "The run that is waiting to replace it then begins."


def _failing_parents(engine: Engine, cancelled: Sequence[RunRow]) -> list[str]:
    """A parent fails with its child, unless it collects errors, and so does the parent's parent."""
    sentences, ending, generation = [], {run.id for run in cancelled}, list(cancelled)
    while generation:
        spawns = Counter((run.parent_id, run.parent_visit) for run in generation if run.parent_id)
        parents = browsing.rows(engine, list({parent_id for parent_id, _ in spawns} - ending))
        generation = []
        for parent in parents:
            lost = spawns[parent.id, parent.visit]
            if not lost or not parent.related.child_group or parent.status.ended or parent.control.next_move:
                continue
            if parent.related.child_group.on_error != "fail":
                sentences.append(f"The parent {named(parent)} goes on, with {counted(lost, 'failed result')}.")
                continue
            sentence = f"The parent {named(parent)} fails"
            others = position.live_children(parent) - lost
            if others > 0:
                sentence += f", and cancels its {counted(others, 'other live child', 'other live children')}"
            sentences.append(sentence + (". Its steps are undone." if parent.cleanup.compensable else "."))
            ending.add(parent.id)
            generation.append(parent)
    if len(sentences) > _NAMED_PARENTS:
        more = len(sentences) - _NAMED_PARENTS
        failing = len(ending) - len(cancelled)
        return [*sentences[:_NAMED_PARENTS], f"It reaches {counted(more, 'more parent')}. In all, {failing:,} fail."]
    return sentences


def _restarting(run: RunRow) -> Iterator[str]:
    if run.cleanup.compensated:
        yield "Its steps were undone, so say where to begin."
    elif position.spawned_here(run):
        yield "Begun where it stopped, it keeps the children that finished, and the others go on."
    if run.parent_id:
        yield "The new run has no parent. The old parent has gone on without it, and never gets its result."
