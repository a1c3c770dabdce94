"""What pages cost as runs pile up, by PostgreSQL's own count of the buffers and rows read. `-s` prints the table."""

import os
import re
from contextlib import ExitStack
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest
import sqlalchemy as sa

from orchestrator import Orchestrator
from orchestrator.client import browsing, reading
from orchestrator.web.console import bulk
from orchestrator_stores.records import Entry
from orchestrator_stores.runs import checkpoints
from tests.web.console import shop
from tests.web.console.reader import Reader, link, listed, section

FULL = bool(os.environ.get("FULL"))
FEW = 100_000 if FULL else 5_000

# Run n began n intervals ago. Only recent runs are live, but for some that were forgotten. The flow `Legacy` was
# retired long ago: a walk from the newest run would read most of the table to find it.
_RUNS = """
INSERT INTO orchestrator_runs (id, root_id, flow, version, step, queue, created_at, updated_at, ended_at, status, phase,
    visit, tick, step_no, attempt, state, error_type, hero_type, hero_id, run_key, fence, revision, sends, memo)
SELECT id, id, flow, 1, CASE WHEN flow = 'Legacy' THEN 'old' WHEN status = 'finished' THEN 'ship' ELSE 'charge' END,
    'celery', at, at, CASE WHEN status NOT IN ('paused', 'waiting') THEN at END, status, 'tick', 1, 0, 0, 1, '{}',
    CASE WHEN status IN ('paused', 'failed') THEN 'ConnectionError' END, 'orders', n, 'key-' || n, 0, 0, 0, '{}'
FROM generate_series(CAST(:first AS int), CAST(:last AS int)) n,
LATERAL (SELECT CAST(:now AS timestamptz) - n * (interval '35 days' / :few) AS at) time,
LATERAL (SELECT CAST(CAST(lpad(to_hex(CAST(extract(epoch FROM at) * 1000 AS bigint)), 12, '0')
    || left(md5(CAST(n AS text)), 20) AS uuid) AS text) AS id) made,
LATERAL (SELECT CASE WHEN n > :few * 0.8 AND n % 5 < 2 THEN 'Legacy'
    ELSE (ARRAY['Checkout', 'Checkout', 'pipeline:orders'])[n % 3 + 1] END AS flow) kind,
LATERAL (SELECT CASE WHEN n < :few / 5 AND n % 7 = 0 THEN 'waiting' WHEN n <= :few AND n % 199 = 0 THEN 'paused'
    WHEN n % 23 = 0 THEN 'failed' WHEN n % 31 = 0 THEN 'cancelled' ELSE 'finished' END AS status) standing
ORDER BY n DESC
"""
_HISTORY = """
INSERT INTO orchestrator_history (run_id, kind, step, visit, outcome, started_at, ended_at)
SELECT id, 'attempt', step, 1, 'done', created_at, created_at FROM orchestrator_runs
WHERE CAST(hero_id AS int) >= :first ORDER BY id
"""
# Empty indexes are left out. The planner reads each one's first page whenever it plans a statement on its table, so
# they would count how often a plan was reused, and nothing that depends on the runs.
_READ = """
SELECT (SELECT sum(heap_blks_read + heap_blks_hit) FROM pg_statio_user_tables)
    + (SELECT sum(idx_blks_read + idx_blks_hit) FROM pg_statio_user_indexes WHERE pg_relation_size(indexrelid) > 8192),
    (SELECT sum(seq_tup_read) FROM pg_stat_user_tables) + (SELECT sum(idx_tup_read) FROM pg_stat_user_indexes)
"""


@pytest.mark.full_size
@pytest.mark.timeout(3600 if FULL else 240)
def test_with_ten_times_the_runs_no_page_costs_twice_as_much(postgres_url, monkeypatch):
    if not FULL:
        monkeypatch.setattr(browsing, "WINDOW", 60)
        monkeypatch.setattr(bulk, "MOST", 50)
    url = sa.make_url(postgres_url).set(drivername="postgresql+psycopg")
    database = sa.create_engine(url, pool_size=1, max_overflow=0)
    flows, now = shop.register(Orchestrator(database=database)), datetime.now(UTC)
    flows.migrate()

    def sql(*statements, **values):
        with database.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
            results = [connection.execute(sa.text(statement), values) for statement in statements]
            return results[-1].first() if results[-1].returns_rows else None

    def counts():
        # A connection keeps its counts to itself for a while, so each of the library's is made to tell.
        with ExitStack() as stack:
            for connection in [stack.enter_context(flows.engine.database.connect()) for _ in range(3)]:
                connection.exec_driver_sql("SELECT pg_stat_force_next_flush()")
                connection.exec_driver_sql("SELECT 1")
        return sql("SELECT pg_stat_force_next_flush()", _READ)

    def cost(path):
        before = counts()
        console.read(path)
        return [int(new - old) for old, new in zip(before, counts(), strict=True)]

    sql(*(f"ALTER TABLE orchestrator_{table} SET (autovacuum_enabled = false)" for table in ("runs", "history")))
    flows.pipelines.save("orders", shop.PIPELINE)
    console, costs = Reader(flows), {}
    for first, last in ((1, FEW), (FEW + 1, 10 * FEW)):
        sql(_RUNS, _HISTORY, "VACUUM ANALYZE", first=first, last=last, few=FEW, now=now)
        [old] = sql("SELECT id FROM orchestrator_runs WHERE hero_id = :hero", hero=str(FEW // 2))
        filters = [
            *("status=live", "status=paused", "status=failed", "flow=Checkout", "flow=Legacy", "flow=Nothing"),
            *("flow=Legacy&status=finished", "flow=Legacy&step=ship", "step=old", "error=ConnectionError"),
            *("hero=77", "key=key-77", "within=7d", f"until={now - timedelta(days=20):%Y-%m-%d}", f"before={old}"),
        ]
        paths = ["/", "/flows/Checkout", "/flows/Legacy", "/runs", *(f"/runs?{query}" for query in filters)]
        paths += [f"/runs/{old}", "/search?q=77", f"/search?q={old[:13]}", "/pipelines", "/pipelines/orders"]
        for path in [*paths, "/bulk?action=resume", "/bulk?action=restart"]:
            # A statement that is used often is prepared, and may get another plan.
            samples = [cost(path) for _ in range(12 if FULL else 1)]
            costs.setdefault(path, []).append([max(column) for column in zip(*samples, strict=True)])
    database.dispose()
    flows.engine.database.close()

    print(f"\nbuffers and rows read with {FEW:,} and {10 * FEW:,} runs")
    for path, (few, many) in costs.items():
        print(f"{path[:48]:48} {few[0]:7,} {many[0]:7,} {many[0] / few[0]:5.2f} {few[1]:9,} {many[1]:9,}")
    assert {path: both for path, both in costs.items() if both[1][0] > 2 * both[0][0]} == {}


def walk(console, address, part, step):
    while address:
        page = section(console.read(address), part)
        yield page
        address = link(page, step)


@pytest.mark.full_size
@pytest.mark.timeout(3600 if FULL else 240)
def test_a_long_history_is_paged_through_in_both_directions(console, flows):
    total, run = 20_000 if FULL else 230, flows.start(shop.Payout())
    flows.cancel(run.id)
    entry = Entry(run.id, "attempt", "verify", 1, "error", run.created_at, started_at=run.created_at)
    with flows.engine.database.transaction() as connection:
        checkpoints.record(connection, [replace(entry, attempt=number) for number in range(total)])
    every = [entry.id for entry in flows.history(run.id)]

    def ids(pages):
        return [int(found) for page in pages for found in re.findall(r'id="entry-(\d+)"', page)]

    latest = console.read(f"/runs/{run.id}")
    assert f"{total:,} attempts" in latest and len(latest) < 100_000
    assert ids(reversed(list(walk(console, f"/runs/{run.id}", "timeline", "Earlier")))) == every
    assert ids(walk(console, link(latest, "First"), "timeline", "Later")) == every


@pytest.mark.full_size
@pytest.mark.timeout(3600 if FULL else 240)
def test_many_children_are_paged_through_in_order(console, flows, harness):
    total = 10_000 if FULL else 130
    run = flows.start(shop.Billing(size=total))
    harness.tick()
    seen = [child for page in walk(console, f"/runs/{run.id}", "children", "Next") for child in listed(page)]
    assert len(set(seen)) == total
    assert [reading.load(flows.engine, child).child_no for child in seen[::13]] == list(range(0, total, 13))
    assert listed(console.read(link(console.read(f"/runs/{run.id}"), "Last")))[-1] == seen[-1]
    assert len(listed(console.read(f"/runs/{run.id}", children="ready", child=total - 5))) == 5
