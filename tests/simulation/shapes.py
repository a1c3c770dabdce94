"""Random flow classes. Their options are fixed; what their code does is up to `conduct`, anew at each call."""

import functools
import random
import types

from orchestrator import Event, Flow, Limit, Retry, Signal, step
from orchestrator.errors import StepTimeout
from tests.simulation.chance import Dice

WAITS = (Signal("go", int), Signal("box", int, queue=True), Event("paid", int, key=lambda f: f.tenant), Event("news"))
LIMITS = (
    Limit(concurrency=1, name="one"),
    Limit(concurrency=2, rate="2/10s", name="both"),
    Limit(rate="1/5s", key=lambda flow: flow.tenant, name="rate"),
)
_HOOKS = {"on_enter": 20, "on_exit": 20, "on_reset": 15, "on_resume": 60, "guard": 15, "compensate": 35}


class Traced(Flow):
    """`trail` numbers the calls of user code that this state has been through."""

    tenant: int = 0
    trail: list[int] = []


@functools.lru_cache(maxsize=8)
def flow_classes(seed, conduct):
    """Three flows, of which each may spawn those after it."""
    dice = Dice(random.Random(seed))
    return [_flow(dice, f"Flow{number}", conduct) for number in range(3)]


def _flow(dice, name, conduct):
    def code(hook):
        def method(self, ctx):
            return conduct(self, ctx, hook)

        return method

    names = [f"s{number}" for number in range(dice.pick((1, 2, 2, 3)))]
    body = {"__module__": __name__}
    for number, step_name in enumerate(names):
        made = body[step_name] = step(**_options(dice, names[number + 1 :]))(code("body"))
        for hook, percent in _HOOKS.items():
            if dice.chance(percent):
                body[f"{step_name}_{hook}"] = getattr(made, hook)(code(hook))
        for after in dice.pick(((), (), (), (), (1,), (0, 10))):
            body[f"{step_name}_after_{after}"] = made.after(after)(code("after"))
    if dice.chance(30):
        body["finalize"] = code("body")
    if dice.chance(15):
        body["cancel_if"] = code("cancel_if")
    return types.new_class(name, (Traced,), {"express": dice.chance(55)}, lambda namespace: namespace.update(body))


def _options(dice, later):
    options = {"branch": False}
    if dice.chance(20):
        options["recovery"] = "pause"
    else:
        then, on = dice.pick(("pause", "fail", "cancel", "skip")), dice.pick(((Exception,), (Exception, StepTimeout)))
        options["retry"] = Retry(max_retries=dice.below(3), delay=dice.pick((0, 1, 45)), on=on, then=then)
    if dice.chance(40):
        options["wait_for"] = list(dict.fromkeys(dice.pick((WAITS[0], *WAITS)) for _ in range(dice.pick((1, 1, 2)))))
    if dice.chance(50 if "wait_for" in options else 15):
        options["deadline"] = dice.pick((2, 10, 100))
        if later and dice.chance(50):
            options["on_deadline"] = dice.pick(later)
    if dice.chance(15):
        options["delay"] = dice.pick((2, 45, lambda flow: 2))
    if dice.chance(20):
        options["limit"] = dice.pick(LIMITS)
    if dice.chance(15):
        options["timeout"] = 20
    if dice.chance(8):
        options["skip_if"] = lambda flow: flow.tenant == 1
    if dice.chance(8):
        options["queue"] = "other"
    return options
