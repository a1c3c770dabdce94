"""The simulation fails when a mechanism that a promise rests on is broken on purpose."""

import dataclasses

import pytest

from orchestrator.machine import next_action, position
from orchestrator.machine.builder import TransitionBuilder
from orchestrator.runtime import publishing
from orchestrator.worker.checkpoint import Checkpoint
from orchestrator.worker.spawn import Spawn
from orchestrator_stores.db.schema import inbox
from orchestrator_stores.engine_state import RestartState
from orchestrator_stores.messages import keyed_events
from orchestrator_stores.runs import checkpoints
from tests.simulation.schedule import play_seeded
from tests.simulation.world import Violation


def let_a_zombie_write(patch, world):
    write = checkpoints.write

    def unfenced(connection, transition):
        now = checkpoints.read(connection, transition.run.id)
        if now.fence != transition.before.fence:
            transition.before.fence, transition.before.revision = now.fence, now.revision
        return write(connection, transition)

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
        waiting_since = dataclasses.replace(run, created_at=run.entered_at, restart=RestartState())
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
    patch(TransitionBuilder, "_discard", lambda self, names: None)
    patch(position, "takes", lambda run, name, visit: True)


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
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_broken_mechanism_is_caught(world, monkeypatch, sabotage, promises):
    sabotage(monkeypatch.setattr, world)
    # Few schedules leave an event over, so the search for one begins just before the first that does.
    first = 1050 if sabotage is drop_an_event_that_a_visit_left_over else 0
    for number in range(first, first + 2000):
        try:
            play_seeded(world, 5, number)
        except Violation as violation:
            if violation.promise in promises:
                return
    pytest.fail(f"None of {promises} was found broken")
