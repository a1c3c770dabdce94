"""The promises hold through random schedules. `python -m tests.simulation` plays many more."""

import pytest
from click.testing import CliRunner
from hypothesis import HealthCheck, given, note, settings
from hypothesis import strategies as st

from orchestrator.machine import inbox
from tests.simulation import batches, promises
from tests.simulation.__main__ import main
from tests.simulation.schedule import play, play_seeded, trace
from tests.simulation.world import Violation, World

FEATURES = {
    *(f"code: {code}" for code in ("body", "guard", "cancel_if", "after", "compensate", "finalize")),
    *(f"code: {hook}" for hook in ("on_enter", "on_exit", "on_resume", "handler")),
    *(f"results: {kind}" for kind in ("listed", "named", "of a race")),
    *("attempt: rejected", "handler: went back", "link: undone", "start: joined a debounced run"),
    *("operator: woken", "operator: patched"),
    *(f"mail used: {name}" for name in ("go", "box", "paid", "news", "poke", "ping", "alarm")),
    *(f"operator: {action}" for action in ("paused", "resumed", "skipped", "cancelled", "forced", "restarted")),
    *(f"fault: message {fate}" for fate in ("dropped", "doubled", "delayed", "reordered", "early", "flushed")),
    *("attempt: deadline", "attempt: spawned", "children: released", "limit: admitted", "run: express step"),
    *("task: handed off", "task: took a turn"),
    *("ledger: rows", "operator: during an attempt", "signal: during an attempt", "task: taken over"),
    *("event: heard at a later wait", "children: kept by a restart"),
    *("fault: crash", "fault: outage", "fault: worker frozen"),
}


def test_the_promises_hold_through_the_schedules_that_hypothesis_draws(world):
    @settings(max_examples=40, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
    @given(shapes=st.integers(0, 2**16), randomness=st.randoms(use_true_random=False, note_method_calls=False))
    def holds(shapes, randomness):
        try:
            play(world, shapes, randomness)
        except Violation:
            note(trace(world))
            raise

    holds()


def test_seeded_schedules_keep_the_promises_and_reach_every_feature_and_fault(world):
    for number in range(1500):
        play_seeded(world, 5, number)
        if number >= 150 and FEATURES.issubset(+world.reached):
            break
    assert FEATURES - set(+world.reached) == set()
    crashed = {site for site, faults in world.sites.items() if faults["crash"]}
    sides = {f"{side} {write}" for side in ("before", "after") for write in ("claims.claim", "checkpoints.commit")}
    assert sides | {f"{side} the publish of delivery._announce" for side in ("before", "after")} <= crashed


@pytest.mark.parametrize("server", ["postgres_url", "mysql_url"])
def test_the_promises_hold_on_a_database_server(request, server):
    with World(request.getfixturevalue(server)) as world:
        for number in range(10):
            play_seeded(world, 2, number * 10)
    assert world.reached["run: finished"]


def test_a_schedule_replays_the_same_whatever_was_played_before(world):
    def told(number):
        play_seeded(world, 3, number)
        return trace(world)

    first, other = told(0), told(11)
    assert told(0) == first != other


def test_the_command_prints_how_to_replay_a_violation(monkeypatch):
    deliver = inbox._signal
    monkeypatch.setattr(inbox, "_signal", lambda builder, sent: sent.kind == "signal" or deliver(builder, sent))
    result = CliRunner().invoke(main, ["--schedules", "10", "--seed", "4"])
    assert result.exit_code == 1
    assert "10 schedules of seed 4 on sqlite" in result.output
    command = next(line for line in result.output.splitlines() if "--replay" in line)

    replayed = CliRunner().invoke(main, command.split()[3:])
    assert replayed.exit_code == 1
    assert "VIOLATION" in replayed.output


def test_several_processes_play_the_same_schedules_as_one(monkeypatch):
    def printed(processes):
        result = CliRunner().invoke(main, ["--schedules", "12", "--first", "5", "--processes", processes])
        assert result.exit_code == 0, result.output
        return result.output.rpartition(",")[0]

    monkeypatch.setattr(batches, "_BATCH", 5)
    alone = printed("1")
    assert "12 schedules of seed 1" in alone
    assert printed("2") == alone


def test_the_command_goes_on_past_an_error_in_the_audit_and_lists_each(monkeypatch):
    monkeypatch.setattr(promises, "check_end", lambda world: 1 / 0)
    result = CliRunner().invoke(main, ["--schedules", "3", "--first", "7"])
    assert result.exit_code == 1
    assert result.output.count("ZeroDivisionError") == 3
    assert "Broken in schedules 7 8 9" in result.output
