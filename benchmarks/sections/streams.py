"""How soon a watcher gets what a step emits, how fast a step can emit, and what waiters cost other calls."""

import asyncio
import statistics
import threading
import time

from benchmarks.contenders import CONTENDERS, chain, dbos, ours
from benchmarks.figures import Result, percentile
from benchmarks.lab import sql


def streams(lab):
    """From the call of `ctx.emit` in a worker until `watch` yields the item in another process, after random pauses.
    A broker hop is from the call of `delay` to the first line of a plain task. Writes a second are those of one step
    that emits without a pause, from its flow's start to its result. DBOS calls `write_stream` in a step.
    """
    sizes, result = lab.sizes, Result()
    items, hops, delays, rates = sizes.batch * 10, [], [], {}
    with lab.database() as url, ours(lab, url) as durable, chain(lab) as plain:
        _hop(lab, plain)
        for _ in range(sizes.rounds):
            hops.append([_hop(lab, plain) for _ in range(sizes.lone // 2 + 2)])
            delays.append(_delays(durable.client, sizes.lone // 2 + 2))
    p50 = []
    for title, times in (("A broker hop", hops), ("From emit to watch", delays)):
        p50.append(result.add(title, "p50 ms", *map(statistics.median, times)))
        result.add(title, "p99 ms", percentile([each for some in times for each in some], 99))
    result.target("From emit to watch, p50 in broker hops", p50[1] / p50[0], "at most", 2)

    for name in lab.in_turn(name for name in ("default", "dbos") if name in lab.contenders):
        with lab.database() as url:
            rates.setdefault(name, []).append(items / _seconds_to_write(lab, url, name, items))
    rate = {name: result.add(CONTENDERS[name].title, "writes/s", *found) for name, found in rates.items()}
    result.ratio("Stream writes/s over DBOS", rate, "default", "dbos", "at least", 1)
    return result


def _hop(lab, plain):
    lab.pause()
    began = time.monotonic()
    plain.client.tasks["work"].delay(0, True)
    return 1000 * (plain.stamps.last_of() - began)


def _delays(flows, items):
    """The first few are left out: they open the connections."""
    run = flows.start("Talk", state={"items": items + 3, "pause": 0.055})
    updates = flows.watch(run.id, timeout=600)
    return [1000 * (time.monotonic() - update.value) for update in updates if update.kind == "emit"][3:]


def _seconds_to_write(lab, url, name, items):
    if name == "dbos":
        with dbos(lab, url, mode="streaming") as peer:
            return [peer.seconds(1, count) for count in (20, items)][-1]
    with ours(lab, url) as durable:
        for count in (20, items):
            began = time.monotonic()
            durable.client.result(durable.client.start("Talk", state={"items": count}).id)
        return time.monotonic() - began


def waiters(lab):
    """`astart`, after random pauses, alone and then beside 1,000 tasks that await `aresult` (100 with --quick).
    Threads and connections are those that the waiters add.
    """
    result, count = Result(), lab.sizes.tasks
    with lab.database() as url, ours(lab, url) as durable:
        flows = durable.client
        runs = [flows.start("Gate", state={}, delay=3600) for _ in range(count)]

        async def starts():
            times = []
            for _ in range(lab.sizes.lone):
                lab.pause()
                began = time.monotonic()
                await flows.astart("Gate", state={}, delay=3600)
                times.append(1000 * (time.monotonic() - began))
            return statistics.median(times)

        def held():
            mine = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()"
            return threading.active_count(), sql(url, mine)[0]

        async def measure():
            alone = await starts()
            flows.engine.database.close()
            await asyncio.sleep(1)
            before = held()
            waits = [asyncio.create_task(flows.aresult(run.id)) for run in runs]
            await asyncio.sleep(count / 200)
            added = [now - then for now, then in zip(held(), before, strict=True)]
            beside = await starts()
            for wait in waits:
                wait.cancel()
            return alone, beside, added

        alone, beside, (threads, connections) = asyncio.run(measure())
    result.add("Alone", "astart p50 ms", alone)
    for measure_name, value in (("astart p50 ms", beside), ("threads", threads), ("connections", connections)):
        result.add(f"Beside {count:,} waiters", measure_name, value)
    result.target("astart beside waiters over astart alone", beside / alone, "at most", 1.2)
    result.target("Connections of all waiters", connections, "at most", 2)
    return result
