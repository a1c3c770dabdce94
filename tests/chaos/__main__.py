"""`python -m tests.chaos`: runs through faults at default settings. Exits with 1 if a promise is broken."""

import argparse
import functools
import logging
import random
import signal
import sys
import time
from pathlib import Path

from tests import rig
from tests.chaos import audit
from tests.chaos.storm import Storm

BROKERS = {"redis": rig.RedisServer, "rabbitmq": rig.RabbitMQServer}
DATABASES = {"postgres": rig.PostgresServer, "mysql": rig.MySQLServer}


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--runs", type=positive, default=10_000)
    parser.add_argument("--faults", type=positive, default=100, help="one begins about every four seconds")
    parser.add_argument("--broker", choices=BROKERS, default="redis")
    parser.add_argument("--database", choices=DATABASES, default="postgres")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="fixes the order of the faults")
    parser.add_argument("--logs", type=Path, help="a folder for the workers' logs")
    options = parser.parse_args()
    logging.getLogger("orchestrator").setLevel(logging.ERROR)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    say, began = functools.partial(print, flush=True), time.monotonic()

    servers = f"{options.broker} and {options.database}"
    say(f"{options.runs} runs through {options.faults} faults on {servers}, seed {options.seed}")
    with (
        BROKERS[options.broker]() as broker,
        # A stuck proxy never closes its connections to the server.
        DATABASES[options.database](max_connections=300) as database,
        Storm(broker, database, seed=options.seed, say=say) as storm,
    ):
        try:
            broken = storm.run(options.runs, options.faults)
        finally:
            for worker in storm.workers if options.logs else ():
                options.logs.mkdir(parents=True, exist_ok=True)
                (options.logs / f"{worker.worker_name}.log").write_text(worker.logs())
        with storm.sql.connect() as connection:
            figures = audit.totals(connection)
    figures |= {"workers caught with row locks": storm.caught_with_locks, "most faults at once": storm.most_at_once}
    figures |= {"seconds": round(time.monotonic() - began), "broken promises": len(broken)}
    say(*(f"{count:8}  {name}" for name, count in {**storm.injected, **figures}.items()), *broken[:50], sep="\n")
    return int(bool(broken))


sys.exit(main())
