"""A field that a deploy marks as redacted is masked in older runs too, even without the flow's code."""

from typing import Annotated

from orchestrator import Flow, Redacted, step
from orchestrator.client import asking
from orchestrator.maintenance.describing import Describer


def test_the_description_tells_which_fields_are_marked_now(flows, h):
    class Before(Flow, name="Pay"):
        card: str

        @step(wait_for="go")
        def pay(self, ctx): ...

    class After(Before, name="Pay"):
        card: Annotated[str, Redacted]

    run, code = flows.start(flows.register(Before)(card="tok_marked")), flows.engine.registry.flows
    code.clear()
    flows.register(After)
    Describer(flows.engine).store()
    code.clear()
    assert flows.get(run.id).masked().state == {"card": "[redacted]"}
    assert asking.masked(flows.engine, run.id, "by tok_marked") == "by [redacted]"
