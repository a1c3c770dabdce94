"""Where the time of a step goes."""

import psutil

from benchmarks.contenders import CONTENDERS, STEPS
from benchmarks.figures import Result
from benchmarks.lab import sql


def profile(lab):
    """Each process's CPU time for an empty step, and the rate meanwhile. Then the same with `synchronous_commit` off,
    which is not durable: the difference is the wait for the disk.
    """
    result, sizes = Result(), lab.sizes
    for name in (name for name in ("chain", "default", "brokered") if name in lab.contenders):
        entry = CONTENDERS[name]
        for flushes in (True, False) if entry.uses_postgres else (True,):
            title = entry.title if flushes else f"{entry.title}, unflushed"
            with lab.database() as url:
                sql(url, f"ALTER DATABASE {url.rpartition('/')[2]} SET synchronous_commit = {flushes}")
                with entry.open(lab, url) as contender:
                    contender.warm(sizes)
                    before = _cpu(lab, contender)
                    seconds = sum(contender.seconds(sizes.batch) for _ in range(sizes.rounds))
                    after = _cpu(lab, contender)
            steps = sizes.rounds * sizes.batch * STEPS
            result.add(title, "steps/s", steps / seconds)
            for part in before:
                result.add(title, f"{part} µs", 1e6 * (after[part] - before[part]) / steps)
    return result


def _cpu(lab, contender):
    main, *children = contender.processes()
    parts = {
        "main": [main],
        "children": children,
        "Redis": [psutil.Process(lab.redis.pid)],
        "caller": [psutil.Process()],
    }
    spent = {part: sum(sum(each.cpu_times()[:2]) for each in processes) for part, processes in parts.items()}
    return {**spent, "PostgreSQL": lab.postgres_seconds()}
