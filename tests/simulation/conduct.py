"""What the steps, hooks and handlers of the random flows do."""

import sqlalchemy as sa

from orchestrator.errors import NonRetryable, Rejected, StaleSignal
from orchestrator.runtime.current import active_step
from tests.simulation.branches import read_results, spawn_of
from tests.simulation.records import Call

ledger = sa.Table("ledger", sa.MetaData(), sa.Column("call_no", sa.Integer, nullable=False))
_WRITE = ledger.insert()

_TROUBLE = {"raise": 5, "give up": 1, "pause": 1, "reattempt": 1}
_JUMPS = {"fail": 2, "cancel": 1, "finish": 1, "skip": 1, "goto": 1}
_MISCONDUCT = {
    "body": _TROUBLE | _JUMPS | {"repeat": 2, "misuse": 1},
    "guard": _TROUBLE | _JUMPS | {"stay": 4},
    "on_enter": _TROUBLE | _JUMPS,
    "after": _TROUBLE | _JUMPS,
    "handler": {"raise": 8, "give up": 2, "misuse": 1, "fail": 1, "cancel": 1},
    "on_resume": {"raise": 1, "done": 2},
    "cancel_if": {"pass": 2, "raise": 1, "true": 1},
}
_HANDLER_RESULTS = {"done": 12, "reject": 3, "goto": 2, "pause": 1, "finish": 1}
_MOST_RUNS = 5


class Conduct:
    def __init__(self, world):
        self._world = world

    def __call__(self, flow, ctx, hook):
        world, run = self._world, active_step().run
        call = Call(
            *(next(world.numbers), run.id, ctx.step, hook, ctx.visit, run.fence, ctx.idempotency_key),
            *(world.now, run.claimed_at, world.processes.current),
            mail=ctx.signal and world.audit.mail[ctx.signal.payload],
            edit=flow.edit,
            undoes=(ctx.run_id, ctx.undoing.step, ctx.undoing.visit) if hook == "compensate" else None,
        )
        world.audit.began(call, ctx)
        flow.trail.append(call.number)
        world.processes.point("in", database=False, switches=3)
        if hook == "handler":
            ctx.reply(call.number)
        elif hook == "body" and ctx.step != "finalize":
            read_results(world, call, ctx)
        if world.dice.chance(35):
            ctx.session.execute(_WRITE, {"call_no": call.number})
            call.wrote = True
            world.processes.point("after a write in", database=False, switches=2)
        if hook == "body" and world.stormy and world.dice.chance(6):
            self._signal(call)
        action = self._choose(ctx, hook)
        world.tell("does", action)
        result = self._do(action, call, ctx)
        call.result = {"true": "cancel", "misuse": None}.get(action, action)
        return result

    def _choose(self, ctx, hook):
        world = self._world
        if world.dice.chance(world.mix.bad_steps):
            return world.dice.weighted(_TROUBLE if ctx.step == "finalize" else _MISCONDUCT.get(hook, _TROUBLE))
        if hook in ("guard", "on_resume", "cancel_if"):
            return "pass"
        if hook == "body" and ctx.step != "finalize" and (action := self._towards_undoing(ctx)):
            return action
        if hook == "handler" and world.stormy:
            return world.dice.weighted(_HANDLER_RESULTS)
        if hook == "body" and ctx.step != "finalize" and self._has_finished_sibling(ctx) and world.dice.chance(20):
            return "fail"  # which gives a restart of its parent something to keep
        if hook != "body" or not world.stormy:
            return "done"
        spawns = ctx.step != "finalize" and self._lesser_flows(ctx) and len(world.audit.rows) < _MOST_RUNS
        if spawns and not world.audit.children(ctx.run_id) and world.dice.chance(world.mix.spawns):
            return "spawn"
        waits = world.plans[ctx.flow].find(ctx.step).waits
        return world.dice.weighted(
            {
                "done": 6,
                "stay": 1,
                "wait": 3 if waits else 0,
                "reject": 1 if ctx.signal else 0,
                "spawn": 2 if spawns else 0,
            }
        )

    def _do(self, action, call, ctx):
        world, dice = self._world, self._world.dice
        match action:
            case "raise":
                raise ConnectionError("as planned")
            case "give up":
                raise NonRetryable("as planned")
            case "reject":
                call.result = action
                raise Rejected("as planned")
            case "pass" | "true":
                return action == "true" or None
            case "misuse":
                return "no result"
            case "done":
                return ctx.done() if call.hook == "on_resume" else None
            case "stay" | "repeat" | "reattempt":
                call.after = dice.pick((0, 1, 45))
                return getattr(ctx, action)(call.after)
            case "goto":
                call.target = dice.pick(world.plans[ctx.flow].targets)
                return ctx.goto(call.target)
            case "finish":
                return ctx.finish(call.number)
            case "spawn":
                return self._spawn(call, ctx)
        return getattr(ctx, action)()

    def _spawn(self, call, ctx):
        dice = self._world.dice
        call.children, call.limit = dice.pick((2, 0, 1, 2, 2, 3)), dice.pick((None, None, 1, 2))
        call.named, call.undo = dice.chance(40), dice.chance(40)
        children = [dice.pick(self._lesser_flows(ctx))(tenant=dice.below(2)) for _ in range(call.children)]
        if call.named:
            children = {f"c{number}": child for number, child in enumerate(children)}
        if call.children > 1 and dice.chance(60):
            call.until = dice.pick((1, 1, 2))
            return ctx.spawn(children, limit=call.limit, undo=call.undo, until=call.until)
        return ctx.spawn(children, limit=call.limit, undo=call.undo, on_error=dice.pick(("fail", "collect")))

    def _towards_undoing(self, ctx):
        """An action that leads to a compensation which chance alone would seldom reach."""
        world, dice, row = self._world, self._world.dice, self._world.audit.rows[ctx.run_id]
        done = world.audit.stories[row.id].committed("body")
        if any(call.undo for call in done) and dice.chance(50):
            return "fail"
        if not world.stormy:
            return None
        if row.parent_id and spawn_of(world.audit, row.parent_id, row.parent_visit).until and dice.chance(60):
            # Its parent hears of it late, so that a loser may finish too.
            world.processes.current.dies_after_commit = dice.chance(70)
            return "finish"
        hook = world.audit.spec(row.id, ctx.step).hooks.get("compensate")
        if hook and hook.each_visit and dice.chance(35):
            return "fail" if any(call.step == ctx.step for call in done) else "repeat"
        return None

    def _has_finished_sibling(self, ctx):
        parent_id = self._world.audit.rows[ctx.run_id].parent_id
        return parent_id and any(row.status == "finished" for row in self._world.audit.children(parent_id))

    def _lesser_flows(self, ctx):
        return self._world.classes[list(self._world.plans).index(ctx.flow) + 1 :]

    def _signal(self, call):
        """It joins the step's transaction, so it must be sent exactly if the step's checkpoint commits."""
        world = self._world
        row = world.dice.pick(list(world.audit.rows.values()))
        if names := list(world.plans[row.flow].signals):
            mail = world.audit.new_mail(world.dice.pick(names), [row])
            mail.refused = True  # until the checkpoint
            try:
                world.flows.signal(row.id, mail.name, mail.number)
            except StaleSignal:
                return
            call.sent = mail
