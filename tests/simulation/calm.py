"""The end of a schedule: faults stop, and every run must get going by itself and, given what it waits for, end."""

from datetime import timedelta

from tests.simulation import moves, promises
from tests.simulation.chance import CALM
from tests.simulation.records import ENDED

RECOVERY = timedelta(seconds=30)
_MOST_MOVES = 3000


def calm_moves(world):
    """Yields after each move."""
    world.tell("faults stop")
    world.mix, world.stormy, since = CALM, False, world.now
    moves.thaw(world)
    for _ in range(_MOST_MOVES):
        live = [row for row in world.audit.rows.values() if row.status not in ENDED]
        for row in live:
            due_at = since if row.status == "running" else row.status != "paused" and row.due_at
            world.audit.expect(
                not due_at or world.now <= max(due_at, since, row.moved_at) + RECOVERY, "recovery", row, "is late"
            )
        if world.processes.suspended:
            moves.go_on(world)
        elif any(envelope.due_at <= world.now for envelope in world.queue):
            moves.take_message(world)
        elif post_due := world.tables.post_due():
            world.pass_time(max((post_due - world.now).total_seconds(), 0))
            moves.sweep(world)
        elif not live and (parent := _ended_at_a_spawn(world)):
            world.restarted = True
            moves.restart(world, parent)
        elif not live:
            promises.check_end(world)
            return
        else:
            promises.check_rest(world)
            _wait_or_help(world, live)
        yield
    world.violate("liveness", f"Runs are still live after {_MOST_MOVES} moves without a fault")


def _ended_at_a_spawn(world):
    """A run to restart, once in a schedule: it did not finish, though a child of its last visit did."""
    rows = world.audit.rows
    parents = [(rows[row.parent_id], row) for row in rows.values() if row.parent_id and row.status == "finished"]
    found = [parent for parent, child in parents if parent.status != "finished" and parent.visit == child.parent_visit]
    return found[0] if found and not world.restarted else None


def _wait_or_help(world, live):
    times = [row.resend_at or row.send_at for row in live if (row.resend_at or row.send_at) and not row.backlog]
    times += [world.now + timedelta(seconds=1) for row in live if row.status == "running" or row.backlog]
    needy = [
        row for row in live if row.status == "paused" or (row.status == "waiting" and row.listening and not row.ticket)
    ]
    if needy and (not times or world.dice.chance(50)):
        # A restart that waits for an earlier child can go on only after that child has been helped.
        _help(world, min(needy, key=lambda row: row.error_type == "RestartBlocked"))
    elif times:
        following = min(times + [envelope.due_at for envelope in world.queue])
        world.pass_time(max((following - world.now).total_seconds(), 0))
        if following in times:
            moves.sweep(world)
    else:
        world.violate("liveness", f"Nothing will ever move {live}")


def _help(world, row):
    if row.status == "paused" and "was first restarted as" in row.reason:
        world.call("operator", lambda: world.flows.cancel(row.id))
    elif row.status == "paused":
        world.call("operator", lambda: world.flows.resume(row.id))
    elif (name := next(iter(row.awaits))) in world.plans[row.flow].signals:
        moves.signal(world, row, name)
    else:
        moves.publish(world, name, row.tenant)
