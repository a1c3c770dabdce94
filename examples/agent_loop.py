"""An agent that thinks, calls tools and thinks again, and waits for a person before a call that needs approval.

The model is a function that you pass to `agent_flow`. `python examples/agent_loop.py` runs a scripted one on an
embedded worker, and asks you to approve a refund.
"""

import json
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from pydantic import BaseModel, ValidationError

from orchestrator import Flow, Limit, Orchestrator, Retry, Signal, StepContext, StepResult, StepTimeout, step


class Message(BaseModel):
    """A turn of the conversation. The model's turn either names a `tool` or is its final answer."""

    role: str
    text: str = ""
    tool: str | None = None
    arguments: dict[str, Any] = {}


class Verdict(BaseModel):
    call_id: str
    ok: bool
    note: str = ""


@dataclass(frozen=True)
class Tool:
    """`run` takes the checked arguments and an idempotency key, and returns what JSON can hold."""

    arguments: type[BaseModel]
    run: Callable[[Any, str], Any]
    needs_approval: bool = True


VERDICT = Signal("verdict", Verdict)
PATIENT = Retry(max_retries=5, delay=2, backoff=2, jitter=True, on=(Exception, StepTimeout))


def agent_flow(flows: Orchestrator, model: Callable[[list[Message]], Message], tools: Mapping[str, Tool]) -> type[Flow]:
    """Register a flow named Agent, which talks to `model` and may use `tools`."""

    @flows.register
    class Agent(Flow):
        question: str
        turns_left: int = 20
        messages: list[Message] = []
        call_id: str | None = None

        @step(timeout=120, retry=PATIENT, limit=Limit(concurrency=8, rate="500/m"))
        def think(self, ctx: StepContext) -> StepResult:
            if self.turns_left <= 0:
                return ctx.fail("The model found no answer within its turns.")
            reply = model([Message(role="user", text=self.question), *self.messages])
            self.messages.append(reply)
            self.turns_left -= 1
            if reply.tool is None:
                return ctx.finish(reply.text)
            if problem := problem_with(reply, tools):
                self.answer(problem)
                return ctx.repeat()
            self.call_id = ctx.idempotency_key
            return ctx.goto("approve" if tools[reply.tool].needs_approval else "act")

        @step(wait_for=VERDICT, deadline=timedelta(days=1), on_deadline="decline", branch=True)
        def approve(self, ctx: StepContext) -> StepResult:
            verdict = ctx.received(VERDICT)
            if verdict.call_id != self.call_id:
                return ctx.wait()
            if verdict.ok:
                return ctx.goto("act")
            self.answer(f"The call was refused. {verdict.note}".strip())
            return ctx.goto("think")

        @step(timeout=60, branch=True)
        def act(self, ctx: StepContext) -> StepResult:
            call = self.messages[-1]
            assert call.tool is not None
            tool = tools[call.tool]
            self.answer(json.dumps(tool.run(tool.arguments.model_validate(call.arguments), ctx.idempotency_key)))
            return ctx.goto("think")

        @step(branch=False)
        def decline(self, ctx: StepContext) -> StepResult:
            if self.call_id:
                self.answer("The call was not carried out.")
            return ctx.goto("think")

        def answer(self, text: str) -> None:
            self.messages.append(Message(role="tool", text=text))
            self.call_id = None

    return Agent


def problem_with(call: Message, tools: Mapping[str, Tool]) -> str | None:
    if call.tool is None or call.tool not in tools:
        return f"There is no tool {call.tool!r}. Use one of: {', '.join(tools)}."
    try:
        tools[call.tool].arguments.model_validate(call.arguments)
    except ValidationError as error:
        return str(error)
    return None


class Order(BaseModel):
    order_id: int


TOOLS = {
    "look_up": Tool(Order, lambda order, key: {"status": "lost in transit"}, needs_approval=False),
    "refund": Tool(Order, lambda order, key: {"refund_id": key}),
}


def scripted_model(messages: list[Message]) -> Message:
    """Stands in for a language model: it looks the order up, asks for a refund, and says how that went."""
    answers = [message.text for message in messages if message.role == "tool"]
    if len(answers) < 2:
        return Message(role="model", tool=["look_up", "refund"][len(answers)], arguments={"order_id": 1042})
    return Message(
        role="model", text="Your order was lost. " + ("Refunded." if "refund_id" in answers[-1] else "Sorry.")
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        flows = Orchestrator(database=f"sqlite:///{folder}/agent.db")
        Agent = agent_flow(flows, scripted_model, TOOLS)
        with flows.worker():
            run = flows.start(Agent.model_validate({"question": "Where is order 1042?"}))
            while not (run := flows.get(run.id)).waiting_for:
                time.sleep(0.05)
            call = run.state["messages"][-1]
            ok = input(f"Allow {call['tool']} {call['arguments']}? [y/N] ").strip().lower() == "y"
            flows.signal(run.id, "verdict", {"call_id": run.state["call_id"], "ok": ok}, visit=run.visit)
            print(flows.result(run.id))


if __name__ == "__main__":
    main()
