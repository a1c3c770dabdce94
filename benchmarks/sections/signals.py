"""How soon a waiting run hears a signal, and how soon a sleeping one replies."""

import statistics
import time

from benchmarks.contenders import chain, ours
from benchmarks.figures import Result, percentile
from tests.rig import eventually


def signal(lab):
    """A signal is timed from the call of `signal` to the first line of the waiting step, and a broker hop from the call
    of `delay` to the first line of a plain task. `ask` is timed until it returns the reply of a sleeping run's handler.
    They take turns, each after a random pause.
    """
    result = Result()
    with lab.database() as url, ours(lab, url) as durable, chain(lab) as plain:
        flows = durable.client
        gate, desk = (flows.start(name, state={}).id for name in ("Gate", "Desk"))

        def milliseconds(send, arrived):
            lab.pause()
            began = time.monotonic()
            send()
            return 1000 * (arrived() - began)

        def each_once():
            eventually(lambda: flows.get(gate).status == "waiting", interval=0.002)
            return (
                milliseconds(lambda: plain.client.tasks["work"].delay(0, True), plain.stamps.last_of),
                milliseconds(lambda: flows.signal(gate, "open"), durable.stamps.last_of),
                milliseconds(lambda: flows.ask(desk, "question", 1), time.monotonic),
            )

        for _ in range(lab.sizes.lone // 4 + 2):
            each_once()
        rounds = [[each_once() for _ in range(lab.sizes.lone // 2 + 1)] for _ in range(lab.sizes.rounds)]
    p50 = []
    for side, title in enumerate(["A broker hop", "A signal", "An ask"]):
        times = [[turn[side] for turn in turns] for turns in rounds]
        p50.append(result.add(title, "p50 ms", *map(statistics.median, times)))
        result.add(title, "p99 ms", percentile([each for some in times for each in some], 99))
    result.target("A signal's p50 in broker hops", p50[1] / p50[0], "at most", 3)
    result.target("An ask's p50 in broker hops", p50[2] / p50[0], "at most", 4)
    return result
