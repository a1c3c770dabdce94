"""Random flow classes. Their options are fixed; what their code does is up to `conduct`, anew at each call."""

import functools
import random
import types

from orchestrator import Event, Flow, Limit, Retry, Signal, on, step
from orchestrator.errors import StepTimeout
from tests.simulation.chance import Dice

WAITS = (Signal("go", int), Signal("box", int, queue=True), Event("paid", int, key=lambda f: f.tenant), Event("news"))
HANDLED = (Signal("poke", int), Event("ping", int, key=lambda flow: flow.tenant), Event("alarm"))
LIMITS = (
    Limit(concurrency=1, name="one"),
    Limit(concurrency=2, rate="2/10s", name="both"),
    Limit(rate="1/5s", key=lambda flow: flow.tenant, name="rate"),
)
_HOOKS = {"on_enter": 20, "on_exit": 20, "on_reset": 15, "on_resume": 60, "guard": 15, "compensate": 45}
_HANDLERS = ((), (), (), (), (HANDLED[:1],), (HANDLED,), (HANDLED[:1], HANDLED[1:]), (HANDLED[:2],))


class Traced(Flow):
    """`trail` numbers the calls of user code that this state has been through.

    `edit` is the number of a debounced start, and `note` that of a patch.
    """

    tenant: int = 0
    edit: int = 0
    note: int = 0
    trail: list[int] = []


@functools.lru_cache(maxsize=8)
def flow_classes(seed, conduct):
    """Three flows, of which each may spawn those after it."""
    dice = Dice(random.Random(seed))
    # Flows that seldom wait get as far as the end of a race while the faults last.
    waits = dice.pick((45, 45, 0))
    return [_flow(dice, f"Flow{number}", conduct, waits) for number in range(3)]


def _flow(dice, name, conduct, waits):
    def code(hook):
        def method(self, ctx):
            return conduct(self, ctx, hook)

        return method

    names = [f"s{number}" for number in range(dice.pick((1, 2, 2, 3)))]
    body = {"__module__": __name__}
    for number, step_name in enumerate(names):
        made = body[step_name] = step(**_options(dice, names[number + 1 :], waits))(code("body"))
        for hook, percent in _HOOKS.items():
            if dice.chance(percent):
                each_visit = hook == "compensate" and dice.chance(50)
                decorator = made.compensate(each_visit=True) if each_visit else getattr(made, hook)
                body[f"{step_name}_{hook}"] = decorator(code(hook))
        for after in dice.pick(((), (), (), (), (1,), (0, 10))):
            body[f"{step_name}_after_{after}"] = made.after(after)(code("after"))
    for number, sources in enumerate(dice.pick(_HANDLERS)):
        decorator = on(*sources, retry=_retry(dice), timeout=dice.pick((None, None, 25)))
        body[f"handler{number}"] = decorator(code("handler"))
    if dice.chance(30):
        body["finalize"] = code("body")
    if dice.chance(15):
        body["cancel_if"] = code("cancel_if")
    return types.new_class(name, (Traced,), {"express": dice.chance(55)}, lambda namespace: namespace.update(body))


def _retry(dice):
    then, errors = dice.pick(("pause", "fail", "cancel", "skip")), dice.pick(((Exception,), (Exception, StepTimeout)))
    return Retry(max_retries=dice.below(3), delay=dice.pick((0, 1, 45)), on=errors, then=then)


def _options(dice, later, waits):
    options = {"branch": False}
    if dice.chance(20):
        options["recovery"] = "pause"
    else:
        options["retry"] = _retry(dice)
    if dice.chance(waits):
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
