"""Whether anything slows as runs pile up."""

import contextlib
import statistics
import time
from collections import defaultdict

from benchmarks.contenders import STEPS, ours
from benchmarks.figures import Result
from benchmarks.lab import sql
from orchestrator_stores.db.schema import history, runs
from tests.rig import eventually

_LISTS = [{}, {"status": "waiting"}, {"status": "paused"}, {"flow": "Gate"}]
_READINGS = 20
_ENTRIES = 3
# Like the engine's own, these ids are in the order of time: a second apart, up to now.
_ID = "CAST(CAST(lpad(to_hex(:now - 1000 * (:total - n + 1)), 12, '0') || left(md5(n || ''), 20) AS uuid) AS text)"
_READS = """
    SELECT sum(shared_blks_hit + shared_blks_read), sum(total_exec_time), max(calls) FROM pg_stat_statements
    WHERE dbid = (SELECT oid FROM pg_database WHERE datname = :name) AND query ~ '^SELECT.*FROM orchestrator_'"""


def stored(lab):
    """Three databases: empty, a tenth full, and full of copies of real runs. Ended ones keep 3 history entries, and
    waiting ones have a deadline. A sweep's cost is the pages that a real worker's reads touch, and their time in
    PostgreSQL, while it runs one slow flow. A list's is for the first page of `flows.runs`, unfiltered, by status and
    by flow; the row shows the filter that grew most. Rows scanned are runs and history read without an index.
    """
    sizes, result, rates = lab.sizes, Result(), defaultdict(list)
    tenth, full = sizes.ended // 10, sizes.ended
    titles = {0: "Empty", **{size: f"{size:,} ended, {size // 10:,} waiting" for size in (tenth, full)}}
    with contextlib.ExitStack() as stack:
        urls = {size: stack.enter_context(lab.database()) for size in titles}
        for size in (tenth, full):
            _fill(lab, urls[size], size)
        sql(lab.postgres.url, "CHECKPOINT")
        scanned = _scanned(urls[full])
        sweeps, lists = {}, {}
        for size in (tenth, full):
            sweeps[size], lists[size] = _costs(lab, urls[size])
        workers = {size: stack.enter_context(ours(lab, url)) for size, url in urls.items()}
        # Statistics from its first few rows would have PostgreSQL scan the empty one, and flatter the others.
        sql(urls[0], f"ALTER TABLE {runs.name} SET (autovacuum_enabled = false)")
        for durable in workers.values():
            durable.warm(sizes)
        for size in lab.in_turn(urls):
            rates[size].append(workers[size].rate(sizes))
        scanned = _scanned(urls[full]) - scanned
    rate = {size: result.add(title, "steps/s", *rates[size]) for size, title in titles.items()}
    pairs = list(zip(lists[tenth], lists[full], strict=True))
    worst = dict(zip((tenth, full), max(pairs, key=lambda pair: pair[1][0] / pair[0][0]), strict=True))
    for size in (tenth, full):
        for measure, value in zip(
            ["sweep pages", "sweep ms", "list pages", "list ms"], (*sweeps[size], *worst[size]), strict=True
        ):
            result.add(titles[size], measure, value)
    result.target(f"Steps/s with {titles[full]} over empty", rate[full] / rate[0], "at least", 0.9)
    result.target("A sweep's pages over those at a tenth", sweeps[full][0] / sweeps[tenth][0], "at most", 2)
    result.target("A list's pages over those at a tenth", worst[full][0] / worst[tenth][0], "at most", 2)
    result.target("Rows scanned without an index", scanned, "at most", 0)
    return result


def _fill(lab, url, ended):
    with ours(lab, url) as durable:
        done, waiting = durable.start(STEPS, 0).id, durable.client.start("Gate", state={}).id
        durable.stamps.last_of()
        eventually(lambda: durable.client.get(waiting).status == "waiting")
    copies = f"""(SELECT {_ID} AS id, CASE WHEN n % 11 = 0 THEN :waiting ELSE :done END AS model, n
                  FROM generate_series(1, CAST(:total AS bigint)) n) copy"""
    values = {"now": int(time.time() * 1000), "total": ended + ended // 10, "waiting": waiting, "done": done}
    earlier = "- (:total - n) * interval '1 second'"
    changed = {"id": "copy.id", "root_id": "copy.id", "run_id": "copy.id"}
    changed |= {name: f"model.{name} {earlier}" for name in ("created_at", "updated_at", "ended_at")}
    first_entries = f"SELECT * FROM {history.name} WHERE visit <= {_ENTRIES}"
    for table, source, key in [(runs, runs.name, "id"), (history, f"({first_entries})", "run_id")]:
        names = [column.name for column in table.c if column.identity is None]
        chosen = ", ".join(changed.get(name, f"model.{name}") for name in names)
        insert = f"INSERT INTO {table.name} ({', '.join(names)}) SELECT {chosen} FROM {copies}"
        sql(url, f"{insert} JOIN {source} model ON model.{key} = copy.model", **values)
    sql(url, "VACUUM ANALYZE")


def _costs(lab, url):
    """Pages and milliseconds of a sweep, and of each list."""

    def reads_during(action):
        sql(lab.postgres.url, "SELECT pg_stat_statements_reset()")
        outcome = action()
        pages, milliseconds, calls = sql(lab.postgres.url, _READS, name=url.rpartition("/")[2])
        return float(pages) / calls, milliseconds / calls, outcome

    def list_milliseconds(filters):
        began = time.monotonic()
        durable.client.runs(**filters)
        return 1000 * (time.monotonic() - began)

    with ours(lab, url) as durable:
        # The query that a sweeper makes most often, it makes once a sweep.
        sweep = reads_during(lambda: durable.seconds(io=lab.sizes.sweeping / STEPS))[:2]
    lists = []
    with contextlib.closing(durable.client.engine.database):
        for filters in _LISTS:
            pages, _, times = reads_during(lambda f=filters: [list_milliseconds(f) for _ in range(_READINGS)])
            lists.append((pages, statistics.median(times)))
    return sweep, lists


def _scanned(url):
    """A backend may keep its statistics to itself until it ends."""
    others = "FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"
    sql(url, f"SELECT count(pg_terminate_backend(pid, 10000)) {others} AND backend_type = 'client backend'")
    query = "SELECT sum(seq_tup_read) FROM pg_stat_user_tables WHERE relname IN (:runs, :history)"
    return float(sql(url, query, runs=runs.name, history=history.name)[0])
