"""One schedule, from its first start to its last ending."""

import random
import re
from datetime import timedelta

from tests.simulation import moves
from tests.simulation.calm import calm_moves
from tests.simulation.chance import Dice, Mix
from tests.simulation.records import ENDED
from tests.simulation.world import EPOCH

_MOMENT = timedelta(milliseconds=1)
_SHARING_FLOWS = 10  # making pydantic classes would otherwise take much of the time


def play(world, shapes, randomness):
    """Raises `Violation`. `shapes` seeds the flows, and `randomness` is a `Random` for all else."""
    world.reset(shapes, Dice(randomness))
    try:
        for _ in _all_moves(world):
            world.reached["moves"] += 1
            world.now += _MOMENT
            if world.violation:
                break
    finally:
        violation = world.violation
        world.processes.kill_all()
    if violation:
        raise violation


def play_seeded(world, seed, number):
    play(world, f"{seed}/{number // _SHARING_FLOWS}", random.Random(f"{seed}/{number}"))


def _all_moves(world):
    world.mix, world.stormy = Mix.draw(world.dice), True
    world.tell(world.mix)
    for _ in range(world.dice.pick((15, 30, 45, 70))):
        moves.make_move(world)
        yield
        over = world.starts >= world.mix.starts and all(row.status in ENDED for row in world.audit.rows.values())
        if over and world.dice.chance(35):
            break
    yield from calm_moves(world)


def trace(world):
    """The schedule's flows and all that happened in it, as text."""
    lines = [_describe(plan, spec) for plan in world.plans.values() for spec in plan.steps.values()]
    for plan in world.plans.values():
        lines += [
            f"{plan.name} handles {name}: {spec.retry.max_retries} then {spec.retry.then}"
            for name, spec in plan.handlers.items()
        ]
    for time, process, words in world.trace:
        lines.append(
            f"{(time - EPOCH).total_seconds():9.3f} {process.name if process else '':12} {' '.join(map(str, words))}"
        )
    return re.sub(r"00000000-0000-0000-0000-0+", "run-", "\n".join(lines))


def _describe(plan, spec):
    options = {
        "express": plan.express,
        "hooks": [*spec.hooks, *(f"after {hook.after:g}" for hook in spec.reminders)],
        "waits": list(spec.awaits or ()),
        "retry": f"{spec.retry.max_retries} then {spec.retry.then}",
        "limit": spec.limit and spec.limit.name,
        **{name: getattr(spec, name) for name in ("deadline", "on_deadline", "timeout", "at_most_once", "queue")},
        "delay": "a function" if callable(spec.delay) else spec.delay,
    }
    return f"{plan.name}.{spec.name}: " + ", ".join(f"{name} {value}" for name, value in options.items() if value)
