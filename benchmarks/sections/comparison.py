"""The same flow of 10 steps on every contender. Each is started afresh in each round, and runs alone."""

import statistics
from collections import defaultdict

from benchmarks.contenders import CONTENDERS, MB, STEPS
from benchmarks.figures import Result, percentile
from benchmarks.round_trips import CountingProxy

_IO = 0.02


def throughput(lab):
    """Flows of 10 empty steps; Celery workers have 2 prefork children. Steps a second count from the first start to
    the last ending of each batch. A lone flow follows a random pause and ends when `result` returns, or for the chain
    with its last task. Its p99 is over all rounds. One-step flows go beside plain tasks. Memory is the proportional set
    size of all worker processes, without any server.
    """
    sizes, result = lab.sizes, Result()
    rates, short, lone, memory = (defaultdict(list) for _ in range(4))
    for name in lab.in_turn(lab.contenders):
        with lab.database() as url, CONTENDERS[name].open(lab, url) as contender:
            contender.warm(sizes)
            lone[name].append(_lone_milliseconds(lab, contender))
            rates[name].append(contender.rate(sizes))
            short[name].append(contender.rate(sizes, steps=1))
            memory[name].append(sum(each.memory_full_info().pss for each in contender.processes()) / MB)
    rate, one_step, p50 = {}, {}, {}
    for name in lab.contenders:
        title = CONTENDERS[name].title
        rate[name] = result.add(title, "steps/s", *rates[name])
        one_step[name] = result.add(title, "one-step flows/s", *short[name])
        p50[name] = result.add(title, "lone p50 ms", *map(statistics.median, lone[name]))
        result.add(title, "lone p99 ms", percentile([time for times in lone[name] for time in times], 99))
        result.add(title, "memory MB", *memory[name])
    result.ratio("Default steps/s over a plain chain's", rate, "default", "chain", "at least", 2)
    result.ratio("Default steps/s over DBOS in process", rate, "default", "dbos", "at least", 2)
    result.ratio("express=False over a plain chain", rate, "brokered", "chain", "at least", 0.65)
    result.ratio("One-step flows over plain tasks", one_step, "default", "chain", "at least", 0.6)
    result.ratio("A lone flow's p50 over DBOS in process", p50, "default", "dbos", "at most", 0.6)
    return result


def _lone_milliseconds(lab, contender):
    times = []
    while len(times) < 3 or (len(times) < lab.sizes.lone and sum(times) < 2000 * max(lab.sizes.seconds, 1)):
        lab.pause()
        times.append(1000 * contender.lone_seconds())
    return times


def io(lab):
    """The same flows with 20 ms of sleep in each step. A waiting step holds a prefork child, so Celery workers have
    32 of them here (4 with --quick). The peers keep their defaults, which allow more steps at once than that.
    """
    rates, result = defaultdict(list), Result()
    for name in lab.in_turn(lab.contenders):
        with lab.database() as url, CONTENDERS[name].open(lab, url, lab.sizes.io_slots) as contender:
            contender.warm(lab.sizes, _IO)
            rates[name].append(contender.rate(lab.sizes, _IO))
    rate = {name: result.add(CONTENDERS[name].title, "steps/s", *rates[name]) for name in lab.contenders}
    result.ratio("With I/O, default steps/s over DBOS in process", rate, "default", "dbos", "at least", 1.3)
    return result


def trips(lab):
    """SQL round trips, counted by a proxy before PostgreSQL, background work included. A step's are the difference
    between flows of 20 steps and of 10, divided by 10. A flow's include its start and its ending.
    """
    result, flows = Result(), max(lab.sizes.batch // 4, 30)
    for name in lab.contenders:
        entry = CONTENDERS[name]
        if not entry.uses_postgres or name == "dbos-2":
            continue
        with lab.database() as url, CountingProxy(url) as proxy, entry.open(lab, proxy.url) as contender:
            counts = []
            for steps in (2 * STEPS, 2 * STEPS, STEPS):  # the first opens connections and prepares statements
                before = proxy.trips
                contender.seconds(flows, steps)
                counts.append((proxy.trips - before) / flows)
        per_step = result.add(entry.title, "round trips a step", (counts[1] - counts[2]) / STEPS)
        result.add(entry.title, "round trips a flow of 10", counts[2])
        if bound := {"default": 1, "brokered": 2}.get(name):
            result.target(f"SQL round trips a step, {name}", round(per_step, 1), "at most", bound)
    return result
