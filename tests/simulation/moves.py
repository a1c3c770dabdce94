"""What may happen next: a worker, the broker, the clock, a sweeper, an application or an operator acts."""

import contextlib
from datetime import timedelta

from orchestrator.errors import DuplicateRun, InvalidTransition
from orchestrator.maintenance import recovery
from orchestrator.runtime import delivery, publishing
from tests.simulation.debouncing import new_edit
from tests.simulation.records import ENDED, FOR_HANDLERS, KEYED, NOT_BEGUN
from tests.simulation.world import WORKERS


def make_move(world):
    mix, rows = world.mix, world.audit.rows.values()
    live = any(row.status not in ENDED for row in rows)
    due = any(envelope.due_at <= world.now for envelope in world.queue)
    awake = [process for process in world.processes.suspended if process.worker not in world.frozen]
    listening = any(row.listening for row in rows)
    weights = {
        take_message: 50 * due,
        go_on: 40 * bool(awake),
        sweep: 4 if due else 12 * live,
        pass_time: 3 if due else 15 * live,
        start: 25 * (world.starts < mix.starts),
        start_debounced: 12 * (0 < len(world.audit.edits) < 4),
        send_to_handler: mix.handled * bool(_hearing(world)),
        signal: 20 if listening else 4,
        publish: 15 if any(row.subscribed for row in rows) else 3,
        upset_broker: mix.bad_broker // 2 * bool(world.queue),
        operate: mix.operators + 25 * any(row.status == "paused" for row in rows),
        freeze: mix.freezes * any(process.worker for process in awake) * (len(world.frozen) < len(WORKERS) - 1),
        thaw: 10 * bool(world.frozen),
    }
    world.dice.weighted(weights if rows else {start: 1})(world)


def take_message(world):
    due = [envelope for envelope in world.queue if envelope.due_at <= world.now]
    envelope = world.dice.pick(due)
    if envelope is not due[0]:
        world.note("fault: message reordered")
    world.queue.remove(envelope)
    _hand_over(world, envelope)


def _hand_over(world, envelope):
    worker = world.dice.pick([worker for worker in WORKERS if worker not in world.frozen])
    world.run_task(envelope, worker, world.bare if world.dice.chance(world.mix.old_code) else world.flows)


def go_on(world):
    awake = [process for process in world.processes.suspended if process.worker not in world.frozen]
    world.processes.resume(world.dice.pick(awake))


def upset_broker(world):
    envelope = world.dice.pick(world.queue)
    fault = world.dice.pick(("delayed", "doubled", "doubled", "early", "flushed"))
    world.note(f"fault: message {fault}", envelope.task_id)
    if fault == "delayed":
        envelope.due_at += timedelta(seconds=world.dice.pick((1, 10, 100)))
    elif fault == "flushed":
        world.queue.clear()
    else:
        if fault == "early":
            world.queue.remove(envelope)
        _hand_over(world, envelope)


def pass_time(world):
    seconds = world.dice.pick((1, 2, 2, 6, 6, 11, 25, 50, 110))
    world.tell("time passes", seconds)
    world.pass_time(seconds)


def freeze(world):
    """Stop a worker past its lease. Its tasks come back as zombies."""
    tasks = [process for process in world.processes.suspended if process.worker not in (None, *world.frozen)]
    worker = world.dice.pick(tasks).worker
    world.note("fault: worker frozen", worker)
    world.frozen.add(worker)
    for process in tasks:
        process.healthy &= process.worker != worker
    world.pass_time(world.settings.lease + 1)
    sweep(world)


def thaw(world):
    world.tell("thaw")
    world.frozen.clear()
    world.heartbeat()


def sweep(world):
    """The stages of a worker's sweep. Like that, it skips those that have nothing to do."""
    engine = (world.bare if world.dice.chance(world.mix.old_code) else world.flows).engine
    rows, now = list(world.audit.rows.values()), world.now

    def stages():
        if any(row.status == "running" for row in rows):
            for run, lost in recovery.attempts(engine):
                if lost:
                    recovery.take_over(engine, run, lost)
        if any(row.send_at and row.send_at <= now + timedelta(seconds=world.settings.horizon) for row in rows):
            recovery.send_timers(engine)
        if any(row.resend_at and row.resend_at <= now for row in rows):
            world.note("sweep: re-sends")
            publishing.send(engine, recovery.reserve_overdue(engine, None, recovery.BATCH), in_worker=True)
        if world.tables.post_due():
            world.note("sweep: delivers")
            delivery.catch_up(engine, now)
        if any(row.error_type == "UnknownCode" for row in rows):
            recovery.resume_parked(engine, None, "sweeper")

    world.heartbeat()
    world.call("sweep", stages)


def _as_a_caller(world, name, act, joins):
    """`act` takes a session, and returns what to do once it is known whether its write has been committed."""

    def alone():
        act(None)(True)

    def joined():
        with world.application.connect() as connection:
            world.processes.current.own_connection = lambda: None if connection.closed else connection
            settle = act(connection)
            world.processes.point("before the caller's commit in", database=False, switches=2)
            committed = not world.dice.chance(20)
            world.note(f"caller: {'commits' if committed else 'rolls back'}")
            connection.commit() if committed else connection.rollback()
        world.audit.look()
        settle(committed)

    world.call(name, joined if joins else alone)


def start(world):
    dice = world.dice
    world.starts += 1
    if dice.chance(world.mix.debounces):
        start_debounced(world)
        return
    flow = dice.pick((world.classes[0], *world.classes[:2]))(tenant=dice.below(2))
    options = {"delay": dice.pick((None, None, None, 3, 60))}
    if world.mix.starts > 1 and dice.chance(40):
        options |= {"key": "k", "on_duplicate": dice.pick(("replace", "replace", "reject", "ignore"))}

    def act(session):
        world.note(f"start: {options.get('on_duplicate', 'plain')}", flow.__class__.__name__, options)
        try:
            run = world.flows.start(flow, session=session, **options)
        except DuplicateRun:
            return lambda _: None
        return lambda committed: world.audit.expect(
            (run.id in world.audit.rows) == committed, "never lost", run.id, "was committed:", committed
        )

    # A unique index would make others wait for an open transaction, so keys and dedupes commit at once.
    _as_a_caller(world, "start", act, "key" not in options and dice.chance(30))


def start_debounced(world):
    dice = world.dice
    edit = new_edit(world, dice.pick((1, 5, 40)), dice.pick((None, None, None, 8)))
    options = {"debounce": edit.quiet, "max_wait": edit.max_wait, "on_duplicate": dice.pick(("reject", "replace"))}

    def act(session):
        world.tell("starts", edit.number, options)
        run = world.flows.start(world.classes[0](edit=edit.number), key="k", session=session, **options)
        joined = any(other.run_id == run.id for other in world.audit.edits.values())
        world.note("start: joined a debounced run" if joined else "start: debounced", run.id)

        def settle(committed):
            edit.run_id, edit.returned = run.id if committed else None, next(world.numbers)

        return settle

    # On a server, the next start would wait for the open transaction.
    _as_a_caller(world, "start", act, dice.chance(30) and world.database.is_sqlite)


def _hearing(world):
    return [row for row in world.audit.rows.values() if row.status not in ENDED and world.plans[row.flow].handlers]


def send_to_handler(world):
    row = world.dice.pick(_hearing(world))
    name = world.dice.pick(["poke", *world.plans[row.flow].handlers])
    if name == "poke":
        signal(world, row, name)
    else:
        publish(world, name, row.tenant)


def _settle(world, mail, accepted, session):
    def settle(committed):
        if accepted and committed:
            world.audit.accepted(mail)
            mail.direct = mail.name == "poke" and session is None
            mail.arrived = world.audit.commits if world.processes.current.healthy else None
        else:
            mail.refused = True

    return settle


def signal(world, row=None, name=None):
    dice, rows = world.dice, [row for row in world.audit.rows.values() if world.plans[row.flow].signals]
    if not rows:
        return
    row = row or dice.pick([row for row in rows if row.status not in ENDED] or rows)
    name = name or dice.pick(list(world.plans[row.flow].signals))
    dedupe = "same" if world.stormy and dice.chance(20) else None
    visit = row.visit if dice.chance(20) else None
    mail = world.audit.new_mail(name, [row], dedupe and (row.id, name))

    def act(session):
        world.tell("signals", row.id, name, mail.number)
        try:
            accepted = world.flows.signal(row.id, name, mail.number, dedupe=dedupe, visit=visit, session=session)
            world.note("signal: sent" if accepted else "signal: repeated dedupe")
        except InvalidTransition:
            world.note("signal: stale")
            accepted = False
        return _settle(world, mail, accepted, session)

    _as_a_caller(world, "signal", act, not dedupe and dice.chance(40))


def publish(world, name=None, tenant=None):
    dice, audit = world.dice, world.audit
    name, tenant = name or dice.pick(("paid", "paid", "news")), dice.below(2) if tenant is None else tenant
    key = tenant if name in KEYED else None
    dedupe = "same" if world.stormy and dice.chance(20) else None
    waiting = [r for r in audit.rows.values() if r.subscribed and name in r.awaits and key in (None, r.tenant)]
    if name in FOR_HANDLERS:
        waiting = [
            row for row in _hearing(world) if name in world.plans[row.flow].handlers and key in (None, row.tenant)
        ]
    mail = audit.new_mail(name, waiting, dedupe and (name, key))
    if name in FOR_HANDLERS:
        mail.audience = {row.id for row in waiting if row.phase not in NOT_BEGUN}  # the rest have no key yet
    elif key is not None:
        mail.audience = {row.id for row in audit.rows.values() if row.status not in ENDED and row.tenant == key}

    def act(session):
        world.note("event: published" if waiting else "event: published early", name, key, mail.number)
        accepted = world.flows.publish(name, mail.number, key=key, dedupe=dedupe, session=session)
        return _settle(world, mail, accepted, session)

    _as_a_caller(world, "publish", act, not dedupe and dice.chance(40))


def restart(world, row):
    def operator():
        world.tell("operator", "restart", row.id)
        with contextlib.suppress(InvalidTransition, DuplicateRun):
            world.flows.restart(row.id)

    world.call("operator", operator)


def operate(world):
    dice, rows = world.dice, list(world.audit.rows.values())
    paused = [row for row in rows if row.status == "paused"]
    row = dice.pick(paused if paused and dice.chance(70) else rows)
    if row.status in ENDED:
        weights = {"restart": 4 * (len(rows) < 8), "cancel": 1, "resume": 1, "patch": 1}
    elif row.status == "paused":
        weights = {"resume": 8, "goto": 2, "skip": 3, "cancel": 2, "force": 1, "patch": 2, "wake": 1}
    else:
        weights = {"pause": 5, "cancel": 4, "skip": 2, "resume": 1, "force": 1, "patch": 3, "wake": 5}
    action = dice.weighted(weights)
    target = dice.pick(world.plans[row.flow].targets)
    flows = world.bare if dice.chance(40) else world.flows

    def act(session):
        world.tell("operator", action, row.id, "without the code" if flows is world.bare else "")
        with contextlib.suppress(InvalidTransition, DuplicateRun):
            if action == "goto":
                world.flows.resume(row.id, target, session=session)
            elif action == "force":
                flows.cancel(row.id, force=True, session=session)
            elif action == "patch":
                world.flows.patch(row.id, {"note": next(world.numbers)}, session=session)
            elif action == "restart":
                world.flows.restart(row.id, dice.pick((None, None, target)))
            else:
                getattr(flows, action)(row.id, session=session)
        return lambda _: None

    _as_a_caller(world, "operator", act, action != "restart" and dice.chance(25))
