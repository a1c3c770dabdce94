"""`python -m tests.simulation`: plays many schedules, and prints what they reached."""

import contextlib
import sys
import time

import click

from tests.rig.databases import DATABASES
from tests.simulation.batches import Totals, play_batch, play_batches
from tests.simulation.schedule import trace
from tests.simulation.world import World

_PROGRESS_EVERY = 1000


@click.command()
@click.option("--schedules", default=10_000, show_default=True, type=click.IntRange(1), help="How many to play.")
@click.option("--seed", default=1, show_default=True)
@click.option("--first", default=0, show_default=True, type=click.IntRange(0), help="The number of the first schedule.")
@click.option("--processes", default=1, show_default=True, type=click.IntRange(1), help="Each has its own database.")
@click.option("--database", default="sqlite", show_default=True, type=click.Choice(list(DATABASES)))
@click.option("--replay", type=int, metavar="NUMBER", help="Play only this schedule, and print all that happens.")
def main(schedules, seed, first, processes, database, replay):
    """Play seeded schedules of faults against the real engine and store. Ctrl-C ends early, with the totals."""
    if replay is None:
        totals = _play(database, seed, range(first, first + schedules), processes)
        print(_coverage(totals))
    else:
        with DATABASES[database]() as url, World(url) as world:
            totals = play_batch(world, seed, [replay])
            _print_violations(totals, seed, database)
            print(trace(world))
    if totals.violations:
        print("\nBroken in schedules", *sorted(totals.violations))
    each = totals.cpu_seconds / max(totals.played, 1) * 1000
    print(
        f"\n{totals.played:,} schedules of seed {seed} on {database}, {len(totals.violations)} violations, "
        f"{each:.0f} ms of CPU each"
    )
    sys.exit(bool(totals.violations))


def _play(database, seed, numbers, processes):
    totals, began = Totals(), time.monotonic()
    batches = play_batches(database, seed, numbers, processes)
    with contextlib.suppress(KeyboardInterrupt), contextlib.closing(batches):
        for batch in batches:
            totals.add(batch)
            _print_violations(batch, seed, database)
            if totals.played % _PROGRESS_EVERY < batch.played:
                minutes = (time.monotonic() - began) / totals.played * (len(numbers) - totals.played) / 60
                print(
                    f"{totals.played:,} of {len(numbers):,} played, {len(totals.violations)} violations, "
                    f"{minutes:.0f} min left",
                    file=sys.stderr,
                    flush=True,
                )
    return totals


def _print_violations(totals, seed, database):
    for number, violation in totals.violations.items():
        print(f"Schedule {number}: {violation}")
        print(f"  python -m tests.simulation --seed {seed} --database {database} --replay {number}", flush=True)


def _coverage(totals):
    faults = ("crash", "outage", "time limit")
    lines = [f"{count:12,}  {what}" for what, count in sorted(totals.reached.items())]
    lines.append("\n" + "".join(f"{fault:>12}" for fault in faults))
    for site, counts in sorted(totals.sites.items(), key=lambda item: (item[0].split()[-1], item[0])):
        lines.append("".join(f"{counts[fault]:12,}" for fault in faults) + f"  {site}")
    return "\n".join(lines)


if __name__ == "__main__":
    main()
