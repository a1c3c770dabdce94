"""examples/agent_loop.py, with models that follow a script."""

import subprocess
import sys
from datetime import timedelta

import pytest

from examples import agent_loop
from examples.agent_loop import Message, Order, Tool, agent_flow
from orchestrator import Orchestrator
from orchestrator.errors import StaleSignal

REFUND = Message(role="model", tool="refund", arguments={"order_id": 7})
LOOK_UP = Message(role="model", tool="look_up", arguments={"order_id": 7})


@pytest.fixture
def flows():
    return Orchestrator()


@pytest.fixture
def refunds():
    return []


@pytest.fixture
def ask(flows, flow_harness, refunds):
    """Start an agent whose model makes these calls, and then answers with all that the tools told it."""

    def start(*calls, **state):
        script = list(calls)

        def model(messages):
            told = [message.text for message in messages if message.role == "tool"]
            if script and isinstance(script[0], Exception):
                raise script.pop(0)
            return script.pop(0) if script else Message(role="model", text=" | ".join(told))

        tools = {
            "look_up": Tool(Order, lambda order, key: "lost", needs_approval=False),
            "refund": Tool(Order, lambda order, key: refunds.append((order.order_id, key)) or "refunded"),
        }
        return flows.start(agent_flow(flows, model, tools)(question="Where is it?", **state)).id

    return start


def judge(flows, run, ok=True, **verdict):
    flows.signal(run.id, "verdict", {"call_id": run.state["call_id"], "ok": ok, **verdict}, visit=run.visit)


def test_a_safe_call_runs_at_once_and_another_only_when_approved(flows, flow_harness, ask, refunds):
    run = flow_harness.speedrun(ask(LOOK_UP, REFUND))
    assert (run.step, run.status, refunds) == ("approve", "waiting", [])

    judge(flows, run)
    assert flow_harness.speedrun(run.id).result == '"lost" | "refunded"'
    assert len(refunds) == 1


@pytest.mark.parametrize(
    ("ending", "told"),
    [
        (lambda flows, h, run: judge(flows, run, ok=False, note="Too late."), "The call was refused. Too late."),
        (lambda flows, h, run: h.advance(timedelta(days=1)), "The call was not carried out."),
        (lambda flows, h, run: flows.skip(run.id), "The call was not carried out."),
    ],
    ids=["refusal", "silence", "skip"],
)
def test_without_approval_the_tool_is_not_called_and_the_model_is_told(flows, flow_harness, ask, refunds, ending, told):
    run = flow_harness.speedrun(ask(REFUND))
    ending(flows, flow_harness, run)

    assert (flow_harness.speedrun(run.id).result, refunds) == (told, [])


def test_neither_an_early_verdict_nor_a_second_click_approves_an_unseen_call(flows, flow_harness, ask, refunds):
    run_id = ask(REFUND, REFUND)
    flows.signal(run_id, "verdict", {"call_id": "early", "ok": True})
    first = flow_harness.speedrun(run_id)
    assert refunds == []

    judge(flows, first)
    flow_harness.drain()
    with pytest.raises(StaleSignal):
        judge(flows, first)
    assert (flow_harness.speedrun(run_id).step, len(refunds)) == ("approve", 1)


def test_a_crash_repeats_the_tool_with_the_same_key_and_needs_no_second_approval(flows, flow_harness, ask, refunds):
    run = flow_harness.speedrun(ask(REFUND))
    judge(flows, run)
    flow_harness.tick()
    flow_harness.crash_next_step()

    assert flow_harness.speedrun(run.id).result == '"refunded"'
    assert len(refunds) == 2
    assert refunds[0] == refunds[1]


def test_the_model_hears_of_its_mistakes_and_its_outages_are_retried(flow_harness, ask):
    wrong = [Message(role="model", tool="delete"), Message(role="model", tool="refund"), ConnectionError()]
    no_tool, no_argument = flow_harness.speedrun(ask(*wrong)).result.split(" | ")

    assert "no tool 'delete'" in no_tool
    assert "order_id" in no_argument


def test_a_model_that_never_answers_runs_out_of_turns(flow_harness, ask):
    run = flow_harness.speedrun(ask(*[LOOK_UP] * 9, turns_left=3))

    assert (run.status, len(run.state["messages"])) == ("failed", 6)


def test_the_script_asks_for_approval_and_prints_the_answer():
    done = subprocess.run(
        [sys.executable, agent_loop.__file__], input="y\n", capture_output=True, text=True, check=True
    )

    assert done.stdout == "Allow refund {'order_id': 1042}? [y/N] Your order was lost. Refunded.\n"
