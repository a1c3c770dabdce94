"""What the engine needs of a database. Each test runs on every one."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import UTC, datetime, timedelta, timezone

import pytest
import sqlalchemy as sa

from orchestrator.validation import new_run_id
from orchestrator_stores import workers
from orchestrator_stores.db.database import Database
from orchestrator_stores.db.schema import runs
from orchestrator_stores.engine_state import ChildGroup, RelatedRuns
from orchestrator_stores.enums import InboxKind, Status
from orchestrator_stores.messages import inbox
from orchestrator_stores.records import Entry, InboxMessage, RunRow, Transition
from orchestrator_stores.runs import checkpoints, claims, due, queries
from orchestrator_stores.runs.claims import Claimant


@pytest.fixture
def database(database_url):
    database = Database(database_url)
    database.migrate()
    yield database
    database.close()


def row(database, **fields):
    now, run_id = database.now(), new_run_id()
    times = {"due_at": now - timedelta(seconds=1), "resend_at": now}
    return RunRow(run_id, "Order", 1, "charge", "celery", run_id, now, now, **{"state": "{}", **times, **fields})


def stored(database, **fields):
    run = row(database, **fields)
    with database.transaction() as connection:
        checkpoints.insert(connection, [run])
    return run


def read(database, run):
    with database.connect() as connection:
        return checkpoints.read(connection, run.id, state=True), queries.entries(connection, run.id)


def step_from(run, **changes):
    entry = Entry(run.id, "attempt", run.step, run.visit, "done", run.updated_at)
    return Transition(run, replace(run, fence=run.fence + 1, revision=run.revision + 1, **changes), [entry])


def at_once(count, action):
    together = threading.Barrier(count)

    def act(number):
        together.wait()
        return action(number)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(act, range(count)))


def test_a_row_comes_back_exactly(database):
    late = datetime(2999, 1, 2, 3, 4, 5, 678901, timezone(timedelta(hours=9)))
    text = '{"z": 1.10,  "a": "\\u0000 \U0001f4b8"}'
    related = RelatedRuns(ChildGroup(parent="p", visit=1, total=1, on_error="fail"))
    run = stored(database, state=text, due_at=late, timeout=0.1, step_no=2**63 - 1, related=related, run_key="Ü ")
    found, _ = read(database, run)
    assert found == run
    assert found.due_at.tzinfo is UTC


def test_one_of_many_claims_wins(database):
    run = stored(database)
    won = [
        claimed
        for claimed in at_once(6, lambda n: claims.claim(database, run.id, 0, Claimant("w", f"t{n}"))[0])
        if claimed
    ]
    assert [(claimed.status, claimed.state) for claimed in won] == [(Status.RUNNING, "{}")]
    assert read(database, run)[0] == won[0]


def test_a_stale_early_or_paused_claim_changes_nothing(database):
    stale = stored(database, fence=1)
    early = stored(database, due_at=database.now() + timedelta(hours=1))
    paused = stored(database, status=Status.PAUSED, resend_at=None)
    for run in (stale, early, paused):
        assert claims.claim(database, run.id, 0, Claimant("w", "t"))[0] is None
        assert read(database, run)[0] == run


@pytest.mark.parametrize("with_message", [False, True])
def test_one_of_many_commits_wins_with_its_history(database, with_message):
    run = stored(database)

    def commit(number):
        transition = step_from(run, state=str(number))
        if with_message:
            transition.messages.append(InboxMessage(run.id, InboxKind.RESOURCE_FREE))
        return checkpoints.commit(database, transition)

    won = at_once(6, commit)
    found, history = read(database, run)
    assert (won.count(True), found.state, len(history)) == (1, str(won.index(True)), 1)


@pytest.mark.parametrize("moved", ["fence", "revision"])
def test_a_commit_needs_both_the_fence_and_the_revision(database, moved):
    run = stored(database, **{moved: 1})
    assert not checkpoints.commit(database, step_from(replace(run, **{moved: 0}), step="ship"))
    assert read(database, run) == (run, [])


def test_a_transition_commits_whole_or_not_at_all(database):
    run = stored(database)
    transition = step_from(run, step="ship")
    transition.children = [run]
    with pytest.raises(sa.exc.IntegrityError):
        checkpoints.commit(database, transition)
    assert read(database, run) == (run, [])


def test_a_duplicate_key_leaves_the_transaction_usable(database):
    stored(database, unique_key="k")
    others = [row(database, unique_key=key) for key in ("k", "other", None, None)]
    with database.transaction() as connection:
        assert [checkpoints.insert_unique(connection, run) for run in others] == [False, True, True, True]
    assert [bool(read(database, run)[0]) for run in others] == [False, True, True, True]


def test_one_of_many_messages_with_a_dedupe_is_kept(database):
    run = stored(database)

    def post(_):
        with database.transaction() as connection:
            return inbox.post_once(
                connection, InboxMessage(run.id, InboxKind.SIGNAL, "go", "null", None, "d"), run.created_at
            )

    assert sum(map(bool, at_once(4, post))) == 1


def test_each_timer_is_sent_by_one_of_many_sweepers(database):
    now = database.now()
    timers = [stored(database, send_at=now, resend_at=None) for _ in range(20)]
    with database.connect() as connection:
        found = due.timers(connection, now, 100)
    won = at_once(4, lambda _: due.mark_sent(database, found, lambda run: now))
    assert sorted(run.id for share in won for run in share) == [run.id for run in timers]


def test_a_lease_is_renewed_in_place(database):
    now = database.now()
    with database.connect() as connection:
        for seen in (now, now, now + timedelta(seconds=3)):
            workers.renew(connection, workers.WorkerRow("id", "celery@a", seen, seen, workers.Report()))
        assert [worker.seen_at for worker in workers.seen_since(connection, now)] == [seen]


@pytest.mark.parametrize("key", ["ORDER-1", "order-1 ", "ördér-1"])
def test_filters_compare_text_exactly(database, key):
    stored(database, run_key="order-1")
    with database.connect() as connection:
        assert queries.page(connection, queries.RunFilter(run_key=key), 10) == []
        assert len(queries.page(connection, queries.RunFilter(run_key="order-1"), 10)) == 1


def test_plain_sql_reads_the_state(database):
    stored(database, state=json.dumps({"customer": {"tier": "gold"}}))
    tier = {
        "postgresql": "state -> 'customer' ->> 'tier'",
        "sqlite": "json_extract(state, '$.customer.tier')",
    }.get(database.url.get_backend_name(), "JSON_VALUE(state, '$.customer.tier')")
    with database.connect() as connection:
        assert connection.exec_driver_sql(f"SELECT status, {tier} FROM orchestrator_runs").all() == [("ready", "gold")]


def test_errors_omit_their_parameters(database):
    run = stored(database, state='"private"')
    with pytest.raises(sa.exc.IntegrityError) as raised, database.transaction() as connection:
        checkpoints.insert(connection, [run])
    assert "private" not in str(raised.value)


def test_the_database_refuses_a_row_that_breaks_an_invariant(database):
    run = stored(database)
    for broken in ({"status": "done"}, {"status": "finished"}, {"ended_at": run.created_at}):
        with pytest.raises(Exception, match="orchestrator_runs_"), database.connect() as connection:
            connection.execute(runs.update().values(broken))
