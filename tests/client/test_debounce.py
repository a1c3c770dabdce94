"""`start(..., debounce=, max_wait=)`."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa
from sqlalchemy.orm import Session

from orchestrator import Flow, step
from orchestrator.errors import DuplicateRun, InvalidInput, InvalidTransition, RunNotFound
from orchestrator.maintenance.retention import delete_expired
from orchestrator.runtime import delivery, erasure
from orchestrator.worker import bookkeeping
from orchestrator_stores.runs import debounces
from tests.rig.waiting import eventually


@pytest.fixture
def index(flows, calls):
    @flows.register
    class Index(Flow):
        edit: int

        @step
        def read(self, ctx):
            calls.append((self.edit, dict(ctx.context)))

        @step(delay=100)
        def write(self, ctx): ...

    return Index


def edits(calls):
    return [edit for edit, _ in calls]


def test_the_run_begins_with_the_latest_start_once_they_stop(each, flows, index, calls, rows):
    ids = set()
    for edit in range(5):
        run = flows.start(index(edit=edit), key="doc", debounce=10, context={"by": edit})
        assert (run.state, (run.due_at - each.now).total_seconds()) == ({"edit": edit}, 10)
        ids.add(run.id)
        each.advance(9)
    assert (len(ids), calls) == (1, [])
    each.advance(1)
    assert calls == [(4, {"by": 4})]
    each.advance(4000)
    delete_expired(flows.engine)
    assert rows("debounces") == 0


def test_max_wait_counts_from_the_first_start(h, flows, index, calls):
    for edit in range(3):
        flows.start(index(edit=edit), key="doc", debounce=10, max_wait=20)
        h.advance(6)
    assert calls == []
    h.advance(2)
    assert edits(calls) == [2]


@pytest.mark.parametrize(
    ("policy", "begun", "first"),
    [("reject", [0], "ready"), ("allow", [0, 2], "ready"), ("replace", [0, 2], "cancelled")],
)
def test_a_start_after_the_run_has_begun_makes_one_more_run(each, flows, index, calls, policy, begun, first):
    def start(edit):
        return flows.start(index(edit=edit), key="doc", debounce=10, on_duplicate=policy)

    old = start(0)
    each.advance(10)
    assert start(1).id == start(2).id != old.id
    each.advance(20)
    assert (edits(calls), flows.get(old.id).status) == (begun, first)
    start(3)
    each.advance(300)
    assert edits(calls) == [*begun, 3]


def test_keys_are_apart_and_a_cancelled_run_takes_no_start(h, flows, index, calls):
    flows.cancel(flows.start(index(edit=1), key="a", debounce=10).id)
    flows.start(index(edit=2), key="a", debounce=10)
    flows.start(index(edit=3), key="b", debounce=10)
    with pytest.raises(DuplicateRun):
        flows.start(index(edit=4), key="b")
    h.advance(10)
    assert edits(calls) == [2, 3]


def test_a_start_that_is_rolled_back_or_repeated_changes_nothing(each, flows, index, calls, callers_session):
    flows.start(index(edit=1), key="doc", debounce=10, dedupe="first")
    flows.start(index(edit=2), key="doc", debounce=10, dedupe="second")
    flows.start(index(edit=1), key="doc", debounce=10, dedupe="first")
    flows.start(index(edit=3), key="doc", debounce=10, session=callers_session)
    callers_session.rollback()
    each.advance(10)
    assert edits(calls) == [2]


def test_starts_from_many_threads_make_one_run(each, flows, index):
    ids, together = [], threading.Barrier(6)

    def start(edit):
        together.wait()
        ids.extend(flows.start(index(edit=edit), key="doc", debounce=10).id for _ in range(5))

    threads = [threading.Thread(target=start, args=(edit,)) for edit in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(ids) == 30 and len(set(ids)) == len(flows.runs()) == 1


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"debounce": 1}, "needs a key or a hero"),
        ({"key": 1, "max_wait": 1}, "goes with debounce"),
        ({"key": 1, "debounce": 1, "delay": 1}, "either debounce or delay"),
        ({"key": 1, "debounce": -1}, "debounce"),
    ],
)
def test_wrong_options_are_refused(h, flows, index, options, error):
    with pytest.raises(InvalidInput, match=error):
        flows.start(index(edit=1), **options)


@pytest.mark.parametrize("how", ["replace", "cancel"])
def test_a_start_does_not_join_a_run_whose_cancel_is_on_its_way(
    each, flows, index, calls, callers_session, monkeypatch, how
):
    doomed = flows.start(index(edit=1), key="doc", debounce=10)
    with monkeypatch.context() as patch:
        patch.setattr(delivery, "deliver", lambda *args, **options: None)
        if how == "replace":
            flows.start(index(edit=2), key="doc", on_duplicate="replace")
        else:
            flows.cancel(doomed.id, session=callers_session)
            callers_session.commit()
    flows.start(index(edit=3), key="doc", debounce=10)
    each.advance(300)
    assert edits(calls) == ([2, 3] if how == "replace" else [3])


def test_a_run_whose_cancel_is_on_its_way_does_not_begin_with_an_outdated_start(
    each, flows, index, calls, callers_session, monkeypatch
):
    for edit in (1, 2):
        doomed = flows.start(index(edit=edit), key="doc", debounce=1)
    with monkeypatch.context() as patch:
        patch.setattr(delivery, "deliver", lambda *args, **options: None)
        patch.setattr(delivery, "catch_up", lambda *args: 0)
        flows.cancel(doomed.id, session=callers_session)
        callers_session.commit()
        flows.start(index(edit=3), key="doc", debounce=1)
        each.advance(2)
    each.advance(300)
    assert (flows.get(doomed.id).status, edits(calls)) == ("cancelled", [3])


def test_a_run_that_is_cancelled_and_followed_while_it_takes_its_key_does_not_begin(
    each, flows, index, calls, callers_session, monkeypatch
):
    for edit in (1, 2):
        doomed = flows.start(index(edit=edit), key="doc", debounce=1)
    acquire = bookkeeping._acquire_key

    def followed_meanwhile(*args):
        monkeypatch.setattr(bookkeeping, "_acquire_key", acquire)
        flows.cancel(doomed.id, session=callers_session)
        callers_session.commit()
        flows.start(index(edit=3), key="doc", debounce=10)
        return acquire(*args)

    monkeypatch.setattr(bookkeeping, "_acquire_key", followed_meanwhile)
    with monkeypatch.context() as patch:
        patch.setattr(delivery, "deliver", lambda *args, **options: None)
        patch.setattr(delivery, "catch_up", lambda *args: 0)
        each.advance(2)
    each.advance(300)
    assert (flows.get(doomed.id).status, edits(calls)) == ("cancelled", [3])


def test_a_debounced_start_does_not_replace_a_run_that_waits_for_the_key(h, flows, index, calls):
    flows.start(index(edit=1), key="doc")
    h.drain()
    flows.start(index(edit=2), key="doc", on_duplicate="replace")
    flows.start(index(edit=3), key="doc", debounce=10)
    h.advance(300)
    assert edits(calls) == [1, 2, 3]


@pytest.mark.parametrize("each", ["postgres"], indirect=True)
def test_a_debounced_run_and_its_replacement_do_not_cancel_each_other(each, flows, index, calls, monkeypatch):
    acquire = bookkeeping._acquire_key

    def replaced_meanwhile(*args):
        monkeypatch.undo()
        flows.start(index(edit=2), key="doc", on_duplicate="replace")
        return acquire(*args)

    flows.start(index(edit=1), key="doc", debounce=10, on_duplicate="replace")
    monkeypatch.setattr(bookkeeping, "_acquire_key", replaced_meanwhile)
    each.advance(20)
    assert edits(calls) == [2]


def test_a_restart_of_a_run_that_never_began_has_the_latest_start(h, flows, index, calls):
    for edit in (1, 2):
        run = flows.start(index(edit=edit), key="doc", debounce=10, context={"by": edit})
    flows.cancel(run.id)
    h.drain()
    flows.restart(run.id)
    h.drain()
    assert calls == [(2, {"by": 2})]


def test_a_run_that_never_began_keeps_its_latest_start_after_a_later_run(each, flows, index, calls, rows):
    for edit in (1, 2):
        cancelled = flows.start(index(edit=edit), key="doc", debounce=10)
    flows.cancel(cancelled.id)
    for edit in (3, 4):
        flows.start(index(edit=edit), key="doc", debounce=10)
    each.advance(300)
    flows.restart(cancelled.id)
    each.advance(4000)
    assert edits(calls) == [4, 2]
    flows.erase(cancelled.id)
    delete_expired(flows.engine)
    assert rows("debounces") == 0


def is_waiting_for_a_start(database):
    if database.is_postgres:
        query = "SELECT query FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"
    else:
        query = "SELECT info FROM information_schema.processlist WHERE db = DATABASE() AND time >= 1"
    with database.connect() as connection:
        return any("orchestrator_debounces" in (text or "") for text in connection.scalars(sa.text(query)))


@pytest.mark.parametrize("each", ["postgres", "mysql"], indirect=True)
@pytest.mark.parametrize(("how", "others"), [("erase", 0), ("prune", 0), ("prune", 7)])
def test_a_cancelled_run_is_deleted_whole_while_a_start_follows_it(each, flows, index, rows, monkeypatch, how, others):
    """The number of other runs decides which index MySQL uses."""
    for key in [*range(others), "doc"]:
        cancelled = flows.cancel(flows.start(index(edit=1), key=key, debounce=10).id)
    each.advance(5)
    delete = {"erase": lambda: flows.erase(cancelled.id), "prune": lambda: flows.prune(0)}[how]
    replace, deleting = debounces.replace, []

    def deleted_meanwhile(*args):
        deleting.append(pool.submit(delete))
        eventually(lambda: is_waiting_for_a_start(flows.engine.database))
        replace(*args)

    monkeypatch.setattr(debounces, "replace", deleted_meanwhile)
    with ThreadPoolExecutor(1) as pool:
        later = flows.start(index(edit=2), key="doc", debounce=10)
    assert deleting[0].result() == others + 1
    assert ([run.id for run in flows.runs()], rows("debounces")) == ([later.id], 1)


@pytest.mark.parametrize("each", ["postgres", "mysql"], indirect=True)
@pytest.mark.parametrize("keys", ["ab", "ba"])
def test_a_caller_debounces_two_keys_while_their_cancelled_runs_are_deleted(each, flows, index, rows, keys):
    cancelled = {key: flows.cancel(flows.start(index(edit=1), key=key, debounce=10).id) for key in keys}
    each.advance(5)
    bind = sa.create_engine(flows.engine.database.url)
    with ThreadPoolExecutor(2) as pool, Session(bind) as session:
        later = [flows.start(index(edit=2), key=keys[0], debounce=10, session=session)]
        erasing = pool.submit(flows.erase, cancelled[keys[0]].id)
        eventually(lambda: is_waiting_for_a_start(flows.engine.database))
        pruning = pool.submit(flows.prune, 0)
        eventually(lambda: not flows.runs())
        later.append(flows.start(index(edit=2), key=keys[1], debounce=10, session=session))
        session.commit()
    bind.dispose()
    assert (erasing.result(), pruning.result()) == (1, 1)
    assert ({run.id for run in flows.runs()}, rows("debounces")) == ({run.id for run in later}, 2)


@pytest.mark.parametrize("how", ["erase", "prune"])
def test_a_start_is_deleted_later_if_the_process_that_deleted_its_run_dies(h, flows, index, rows, monkeypatch, how):
    cancelled = flows.cancel(flows.start(index(edit=1), key="doc", debounce=10).id)
    h.advance(5)

    def die(*args):
        raise SystemExit

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(debounces, "delete_orphans", die)
        flows.erase(cancelled.id) if how == "erase" else flows.prune(0)
    assert (rows("runs"), rows("debounces")) == (0, 1)
    if how == "erase":
        erasure.complete_abandoned(flows.engine)
    else:
        flows.prune(0)
    assert rows("debounces") == 0


def test_a_run_that_was_cancelled_before_it_began_takes_no_patch(h, flows, index):
    cancelled = flows.cancel(flows.start(index(edit=1), key="doc", debounce=10).id)
    h.advance(5)
    with pytest.raises(InvalidTransition, match="Start it again"):
        flows.patch(cancelled.id, {"edit": 2})


@pytest.mark.parametrize("each", ["postgres"], indirect=True)
def test_a_run_that_is_pruned_meanwhile_is_not_restarted_with_its_first_start(
    each, flows, index, callers_session, monkeypatch
):
    for edit in (1, 2):
        cancelled = flows.start(index(edit=edit), key="doc", debounce=10)
    flows.cancel(cancelled.id)
    each.advance(5)
    of_run = debounces.of_run

    def pruned_meanwhile(*args):
        flows.prune(0)
        return of_run(*args)

    monkeypatch.setattr(debounces, "of_run", pruned_meanwhile)
    with pytest.raises(RunNotFound):
        flows.restart(cancelled.id, session=callers_session)


def test_a_shorter_debounce_brings_the_run_forward(each, flows, index, calls):
    flows.start(index(edit=1), key="doc", debounce=600)
    flows.start(index(edit=2), key="doc", debounce=5)
    each.advance(4)
    assert calls == []
    each.advance(1)
    assert edits(calls) == [2]


@pytest.mark.parametrize("each", ["postgres", "mysql"], indirect=True)
@pytest.mark.parametrize("policy", ["reject", "allow"])
def test_the_last_start_is_kept_while_runs_begin_and_callers_roll_back(each, flows, calls, policy):
    @flows.register
    class Count(Flow):
        edit: int

        @step
        def read(self, ctx):
            calls.append((ctx.run_id, self.edit))

    bind, committed, edit_numbers = sa.create_engine(flows.engine.database.url), [], itertools.count()

    def start_often():
        for _ in range(15):
            edit = next(edit_numbers)
            with Session(bind) as session:
                run = flows.start(Count(edit=edit), key="doc", debounce=0, on_duplicate=policy, session=session)
                if edit % 3:
                    committed.append((run.id, edit))  # in order, since the transaction holds the key
                    session.commit()

    with ThreadPoolExecutor(4) as pool:
        starters = [pool.submit(start_often) for _ in range(4)]
        while not all(starter.done() for starter in starters):
            each.tick()
    bind.dispose()
    assert [starter.exception() for starter in starters] == [None] * 4
    each.advance(60)
    assert sorted(calls) == sorted(dict(committed).items())
