"""The simulation fails when a mechanism that a promise rests on is broken on purpose."""

import dataclasses
from datetime import timedelta

import pytest

from orchestrator.machine import branches, handlers, next_action, operators, position, results, undoing
from orchestrator.machine.builder import TransitionBuilder
from orchestrator.runtime import publishing
from orchestrator.worker import compensation, executor
from orchestrator.worker.checkpoint import Checkpoint
from orchestrator.worker.spawn import Spawn
from orchestrator_stores.db.schema import inbox
from orchestrator_stores.engine_state import RestartState
from orchestrator_stores.enums import Outcome
from orchestrator_stores.messages import inbox as messages
from orchestrator_stores.messages import keyed_events
from orchestrator_stores.runs import checkpoints, debounces
from tests.simulation.chance import Mix
from tests.simulation.schedule import play_seeded
from tests.simulation.world import Violation


def let_a_zombie_write(patch, world):
    write = checkpoints.write

    def unfenced(connection, transition, *address):
        now = checkpoints.read(connection, transition.run.id)
        if now.fence != transition.before.fence:
            transition.before.fence, transition.before.revision = now.fence, now.revision
        return write(connection, transition, *address)

    patch(checkpoints, "write", unfenced)


def publish_before_the_commit(patch, world):
    commit = checkpoints.commit

    def hasty(database, transition, turn):
        if transition.run.resend_at:
            publishing.send(world.flows.engine, [transition.run])
        return commit(database, transition, turn)

    patch(checkpoints, "commit", hasty)


def ignore_a_signal_that_came_during_the_attempt(patch, world):
    """The checkpoint misses the revision, and goes to sleep as it had decided to."""
    reread = Checkpoint._reread

    def blind(self, run):
        fresh = reread(self, run)
        fresh.wait.unread = run.wait.unread
        return fresh

    patch(Checkpoint, "_reread", blind)


def give_an_event_only_to_runs_that_wait_for_it_now(patch, world):
    owed_to = keyed_events.owed_to

    def recent(connection, run, keep):
        waiting_since = dataclasses.replace(run, created_at=run.entered_at or run.updated_at, restart=RestartState())
        return owed_to(connection, waiting_since, keep)

    patch(keyed_events, "owed_to", recent)


def drop_an_event_that_a_visit_left_over(patch, world):
    def drop(connection, run_id, to_take):
        unused = (inbox.c.run_id == run_id) & (inbox.c.state == "unused") & (inbox.c.kind == "event")
        connection.execute(inbox.update().where(unused).values(state="used"))

    patch(keyed_events, "give_back", drop)


def run_finished_children_again(patch, world):
    patch(Spawn, "_copy", Spawn._continue)


def commit_the_session_apart_from_the_checkpoint(patch, world):
    def apart(self, transition):
        if self._transaction and self._transaction.connection:
            self._transaction.commit()
        return checkpoints.commit(self._database, transition)

    patch(Checkpoint, "_write", apart)


def forget_a_crash(patch, world):
    patch(next_action, "_after_loss_or_skip", lambda run, step: None)


def take_a_second_click(patch, world):
    discard, takes = TransitionBuilder._discard, position.takes
    patch(TransitionBuilder, "_discard", lambda self, names: discard(self, [name for name in names if name != "go"]))
    patch(position, "takes", lambda run, name, visit: name == "go" or takes(run, name, visit))


def leave_a_handled_message_unspent(patch, world):
    patch(handlers, "use", lambda *arguments, **options: None)


def end_without_the_messages_that_wait_for_handlers(patch, world):
    apply_next_move = TransitionBuilder.apply_next_move

    def hasty(self):
        if not (self.spec and self.spec.next):
            self.close_handlers()
        apply_next_move(self)

    patch(TransitionBuilder, "apply_next_move", hasty)


def handle_the_newest_message_first(patch, world):
    next_held = messages.next_held

    def newest(database, run_id, names):
        held = (inbox.c.run_id == run_id) & (inbox.c.state == "held") & inbox.c.name.in_(names)
        with database.connect() as connection:
            found = connection.execute(inbox.select().where(held).order_by(inbox.c.id.desc())).first()
        oldest = next_held(database, run_id, names)
        return oldest and dataclasses.replace(oldest, id=found.id, name=found.name, payload=found.payload)

    patch(messages, "next_held", newest)


def begin_a_step_without_looking_for_undelivered_messages(patch, world):
    patch(executor.events, "has_news", lambda database, run: False)


def restart_the_wait_after_a_handler(patch, world):
    go_back = handlers.go_back

    def late(builder):
        go_back(builder)
        builder.run.due_at = builder.run.due_at and builder.run.due_at + timedelta(seconds=1)

    patch(handlers, "go_back", late)


def drop_a_reply(patch, world):
    patch(handlers, "use", lambda builder, message, reply, **options: results.use(builder, message, None, **options))


def wait_for_one_winner_too_many(patch, world):
    patch(position, "is_won", lambda group: group.until is not None and len(group.winners) > group.until)


def keep_a_loser_that_has_finished(patch, world):
    count = branches.count
    patch(Mix, "draw", lambda dice: Mix(starts=2, spawns=100))  # other faults would only make such a race rarer
    patch(branches, "count", lambda builder, update: count(builder, update.model_copy(update={"undoable": False})))


def forget_the_children_of_an_undo_spawn(patch, world):
    patch(compensation.effects, "spawns_to_undo", lambda *arguments: [])


def undo_a_child_twice(patch, world):
    undo = undoing.undo

    def twice(builder, request):
        undo(builder, request)
        builder.run.cleanup.compensated = False
        undo(builder, request)

    patch(undoing, "undo", twice)


def undo_only_the_last_visit(patch, world):
    patch(compensation, "_undoes_each_visit", lambda definition, step: False)


def end_before_the_losers(patch, world):
    patch(branches, "_add_to_background", lambda *arguments: None)


def drop_a_start_that_joins_a_debounced_run(patch, world):
    patch(debounces, "save", lambda connection, start: None)


def only_record_a_wake(patch, world):
    patch(operators, "_wake", lambda builder, action: builder.record("operator", Outcome.WOKEN))


def only_record_a_patch(patch, world):
    apply = operators._patch
    patch(
        operators,
        "_patch",
        lambda builder, action: apply(builder, dataclasses.replace(action, state=builder.run.state)),
    )


# Few schedules reach some of these, so their search begins at one that does.
FIRST = {
    ignore_a_signal_that_came_during_the_attempt: 129,
    give_an_event_only_to_runs_that_wait_for_it_now: 30,
    drop_an_event_that_a_visit_left_over: 242,
    run_finished_children_again: 67,
    forget_a_crash: 278,
    take_a_second_click: 537,
    end_without_the_messages_that_wait_for_handlers: 188,
    begin_a_step_without_looking_for_undelivered_messages: 149,
    wait_for_one_winner_too_many: 21,
    keep_a_loser_that_has_finished: 27,
    forget_the_children_of_an_undo_spawn: 28,
    undo_a_child_twice: 28,
    undo_only_the_last_visit: 102,
    end_before_the_losers: 4,
}


@pytest.mark.parametrize(
    ("sabotage", "promises"),
    [
        (let_a_zombie_write, {"fence", "ended is final"}),
        (publish_before_the_commit, {"publish after commit"}),
        (ignore_a_signal_that_came_during_the_attempt, {"signals"}),
        (give_an_event_only_to_runs_that_wait_for_it_now, {"signals"}),
        (drop_an_event_that_a_visit_left_over, {"signals"}),
        (run_finished_children_again, {"finished children"}),
        (commit_the_session_apart_from_the_checkpoint, {"exactly once"}),
        (forget_a_crash, {"at most once"}),
        (take_a_second_click, {"signals"}),
        (leave_a_handled_message_unspent, {"handled once", "no replay"}),
        (end_without_the_messages_that_wait_for_handlers, {"handled once"}),
        (handle_the_newest_message_first, {"handlers in order"}),
        (begin_a_step_without_looking_for_undelivered_messages, {"handlers first"}),
        (restart_the_wait_after_a_handler, {"handlers keep times"}),
        (drop_a_reply, {"replies"}),
        (wait_for_one_winner_too_many, {"one set of winners"}),
        (keep_a_loser_that_has_finished, {"undone once"}),
        (forget_the_children_of_an_undo_spawn, {"undone once"}),
        (undo_a_child_twice, {"undone once"}),
        (undo_only_the_last_visit, {"compensation"}),
        (end_before_the_losers, {"outlived"}),
        (drop_a_start_that_joins_a_debounced_run, {"debounce"}),
        (only_record_a_wake, {"wake"}),
        (only_record_a_patch, {"patch"}),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_broken_mechanism_is_caught(world, monkeypatch, sabotage, promises):
    sabotage(monkeypatch.setattr, world)
    first = FIRST.get(sabotage, 0)
    for number in range(first, first + 2000):
        try:
            play_seeded(world, 5, number)
        except Violation as violation:
            if violation.promise in promises:
                return
    pytest.fail(f"None of {promises} was found broken")
