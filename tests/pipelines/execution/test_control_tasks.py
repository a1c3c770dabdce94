"""`switch`, and the tasks that start children."""

import json
from datetime import timedelta
from typing import Annotated

import pytest
from celery import Celery

from orchestrator import Flow, Orchestrator, Redacted, step
from orchestrator.errors import InvalidInput, StaleSignal
from orchestrator.pipelines import InvalidPipeline
from orchestrator.testing import Harness

OUT = '\noutputs: [{name: out, value: "${out}"}]'
HOOKS = "pre: [{type: note, text: in}], post: [{type: note, text: post}], finalize: [{type: note, text: out}]"

SWITCH = """
    tasks:
      - {type: core/var, value: untouched, output: out}
      - type: switch
        expression: ${pick}
        output: out
        cases:
          - {key: 1, value: one}
          - key: no
            tasks:
              - {type: note, text: first, output: inner}
              - {type: switch, expression: a, cases: [{key: a, tasks: [{type: note, text: "${inner} and last"}]}]}
          - key: many
            tasks: [{type: map, list: [1, 2], iteratee: {type: core/var, value: "${item}"}}]
          - {key: null, value: null}
    outputs: [{name: out, value: "${out}"}]
"""


@pytest.mark.parametrize(
    ("pick", "out"), [("1", "one"), ("no", "first and last"), ("many", [1, 2]), (None, None), ("other", "untouched")]
)
def test_a_switch_gives_its_value_or_its_last_tasks_result(run, pick, out):
    assert run(SWITCH, pick=pick).result == {"out": out}


@pytest.mark.parametrize("default", ["[{tasks: [%s]}]", "[%s]", "{tasks: [%s]}"])
def test_variables_flow_out_of_a_default_in_any_form(run, notes, default):
    default %= "{type: note, text: chosen, output: out}"
    cases = "[{key: a, tasks: [{type: fail}]}]"
    job = run(f"tasks: [{{type: switch, expression: b, cases: {cases}, default: {default}}}, {{type: core/pass}}]{OUT}")
    assert (job.result, notes) == ({"out": "chosen"}, ["chosen"])


@pytest.mark.parametrize(
    "control",
    [
        "type: switch, expression: 1, cases: [{key: 1, tasks: [%s]}]",
        "type: each, list: [1], iteratee: %s",
        "type: fork, branches: [[%s]]",
    ],
)
@pytest.mark.parametrize(
    ("inner", "status", "seen"),
    [
        ("{type: note, text: work}", "finished", ["in", "work", "post", "out", "end"]),
        ("{type: fail, retry: 0}", "failed", ["in", "fail", "out", "end"]),
        ("{type: signal/wait, signal: go}", "cancelled", ["in", "out", "end"]),
    ],
)
def test_hooks_surround_the_whole_of_a_control_task(flows, run, h, notes, control, inner, status, seen):
    job = run(f"tasks: [{{{control % inner}, {HOOKS}}}]\nfinalize: [{{type: note, text: end}}]")
    if status == "cancelled":
        flows.cancel(job.id)
    assert (h.speedrun(job.id).status, notes) == (status, seen)


def test_nested_switches_in_a_branch_are_finalized_innermost_first(run, notes):
    job = run("""
        tasks:
          - type: each
            list: [1]
            iteratee:
              type: switch
              expression: 1
              finalize: [{type: note, text: outer}]
              cases:
                - key: 1
                  tasks:
                    - {type: switch, expression: 1, cases: [{key: 1, value: 1}], finalize: [{type: note, text: past}]}
                    - type: switch
                      expression: 1
                      finalize: [{type: note, text: inner}]
                      cases: [{key: 1, tasks: [{type: fail, retry: 0}]}]
        """)
    assert (job.status, notes) == ("failed", ["past", "fail", "inner", "outer"])


@pytest.mark.parametrize("count", [0, 1, 2, 37])
def test_a_map_runs_once_for_each_id_that_a_task_returned_and_keeps_their_order(flows, run, notes, count):
    flows.handler("ids")(lambda count: [f"id{number}" for number in range(count)])
    job = run(
        """
        tasks:
          - {type: ids, count: "${count}", output: ids}
          - type: map
            list: ${ids}
            output: out
            iteratee:
              type: switch
              expression: true
              cases:
                - key: true
                  tasks:
                    - {type: time/sleep, millis: "${(count - itemIndex) * 1000}"}
                    - {type: note, text: "${item}"}
        outputs: [{name: out, value: "${out}"}]
        """,
        count=count,
    )
    ids = [f"id{number}" for number in range(count)]
    assert (job.result, notes) == ({"out": ids}, ids[::-1])


def test_limit_holds_the_other_items_back(start, h, notes):
    start("""
        tasks:
          - type: each
            list: ${range(1, 5)}
            limit: 2
            itemVar: n
            iteratee: {type: time/sleep, duration: 1m, pre: [{type: note, text: "${n}"}]}
        """)
    h.advance(59)
    assert notes == [1, 2]
    h.advance(60)
    assert notes == [1, 2, 3, 4]


def test_sequences_nest_inside_parallel_blocks_and_keep_their_variables(flows, run):
    job = run("""
        tasks:
          - {type: core/var, value: 1, output: n}
          - type: parallel
            tasks:
              - {type: core/var, value: "${n + 1}", output: two}
              - type: fork
                output: branches
                branches:
                  - [{type: core/var, value: "${n + 10}", output: n}, {type: core/var, value: "${n * 2}"}]
                  - [{type: map, list: [1, 2], iteratee: {type: core/var, value: "${item + n}"}}]
        outputs: [{name: out, value: ["${n}", "${two}", "${branches}"]}]
        """)
    assert job.result == {"out": [1, 2, [22, [2, 3]]]}


def test_a_nested_failure_names_its_branch_and_stops_the_rest(flows, run, h, notes):
    job = run("""
        tasks:
          - type: fork
            branches:
              - [{type: time/sleep, duration: 1d}, {type: note, text: late}]
              - [{type: each, list: [1], iteratee: {type: fail}}]
          - {type: note, text: after}
        """)
    assert job.status == "failed"
    assert "Child 1" in job.reason
    assert "5:fail raised ConnectionError" in job.reason
    h.advance(timedelta(days=2))
    assert (notes, h.messages) == (["fail", "fail"], [])
    assert {each.status for each in flows.runs()} == {"failed", "cancelled"}


def test_a_timeout_bounds_all_of_a_tasks_children(flows, start, h):
    job = start("tasks: [{type: each, list: [1], timeout: 1m, iteratee: {type: time/sleep, duration: 1h}}]")
    h.advance(60)
    assert [each.status for each in flows.runs()] == ["cancelled", "failed"]
    assert flows.get(job.id).error_type == "DeadlineExceeded"


def test_skipping_a_map_cancels_its_branches_and_stores_nothing(flows, run, h, notes):
    job = run(f"tasks: [{{type: map, list: [1], output: a, iteratee: {{type: signal/wait, signal: go}}, {HOOKS}}}]")
    flows.skip(job.id)
    job = h.speedrun(job.id)
    assert (job.status, job.state["variables"], notes) == ("finished", {}, ["in", "out"])


def test_a_branch_is_given_only_the_variables_that_it_names(flows, run):
    job = run('tasks: [{type: each, list: "${rows}", iteratee: {type: note, text: "${한글}"}}]', rows=[7], 한글="가")
    assert flows.runs(parent=job.id)[0].state["inputs"] == {"한글": "가", "item": 7, "itemIndex": 0}


def test_branches_stay_on_the_queue_that_the_job_was_started_on(flows, h):
    flows.pipelines.save("job", "tasks: [{type: each, list: [1], iteratee: {type: core/pass}}]")
    h.speedrun(flows.pipelines.start("job", queue="tenant").id)
    assert [each.queue for each in flows.runs()] == ["tenant", "tenant"]


@pytest.mark.parametrize(
    ("count", "text", "limit"), [(51, "x", "max_children"), (50, "${big}", "8 times max_state_bytes")]
)
def test_too_much_fan_out_fails_the_job_and_names_the_limit(count, text, limit):
    app = Celery(broker="memory://", set_as_current=False)
    flows = Orchestrator(app, "sqlite:///unused.db", max_children=50, max_state_bytes=10_000)
    with Harness(flows) as h:
        task = {"type": "each", "list": [0] * count, "iteratee": {"type": "core/var", "value": text}}
        flows.pipelines.save("job", json.dumps({"tasks": [task]}))
        job = h.speedrun(flows.pipelines.start("job", {"big": "x" * 5000}).id)
        assert (job.status, len(flows.runs())) == ("failed", 1)
        assert limit in job.reason


def test_a_signal_to_the_job_reaches_the_branch_that_waits_for_it(flows, start, h):
    job = start("""
        tasks:
          - type: parallel
            tasks:
              - {type: signal/wait, signal: legal, output: legal}
              - {type: fork, branches: [[{type: signal/wait, signal: finance}]], output: finance}
        outputs: [{name: out, value: ["${legal}", "${finance}"]}]
        """)
    with pytest.raises(StaleSignal, match="none that does is under way"):
        flows.signal(job.id, "legal")
    h.drain()
    assert flows.signal(job.id, "finance", 2, dedupe="a")
    h.drain()
    assert not flows.signal(job.id, "finance", 3, dedupe="a")
    flows.signal(job.id, "legal", 1)
    assert h.speedrun(job.id).result == {"out": [1, [2]]}


def test_a_signal_that_several_branches_wait_for_must_name_one(flows, run, h):
    job = run("tasks: [{type: map, list: [1, 2], output: out, iteratee: {type: signal/wait, signal: go}}]" + OUT)
    with pytest.raises(InvalidInput, match="Several branches"):
        flows.signal(job.id, "go")
    for branch in flows.runs(parent=job.id):
        flows.signal(branch.id, "go", branch.state["inputs"]["item"])
    assert h.speedrun(job.id).result == {"out": [1, 2]}


@pytest.mark.parametrize(
    "control", ["type: each, list: [1], iteratee: %s", "type: parallel, tasks: [%s]", "type: fork, branches: [[%s]]"]
)
def test_a_run_cannot_wait_for_the_signal_of_its_own_branch(flows, control):
    """The run would keep the branch's approval for its own, later wait."""
    wait = "{type: signal/wait, signal: approval}"
    with pytest.raises(InvalidPipeline, match=r"line 2: .*'approval'.* line 3"):
        flows.pipelines.validate(f"tasks:\n- {{{control % wait}}}\n- {wait}")


def test_a_subflow_gives_the_outputs_of_another_pipeline(flows, run):
    child = "inputs: [{name: n, type: int}]\ntasks: [{type: core/var, value: '${n * 2}', output: out}]" + OUT
    flows.pipelines.save("double", child)
    job = run("tasks: [{type: subflow, pipelineId: double, inputs: {n: '21'}, output: out}]" + OUT)
    assert job.result == {"out": {"out": 42}}


@pytest.mark.parametrize(
    ("target", "cause"),
    [("strikt", "Did you mean 'strict'"), ("strict", "Input 'n': it is required"), ("off", "is not active")],
)
def test_a_subflow_that_cannot_start_fails_its_task_with_the_cause(flows, run, target, cause):
    flows.pipelines.save("strict", "inputs: [{name: n, required: true}]\ntasks: [{type: core/pass}]")
    flows.pipelines.save("off", "tasks: [{type: core/pass}]", active=False)
    job = run(f"tasks: [{{type: subflow, pipelineId: {target}}}]")
    assert job.status == "failed"
    assert cause in job.reason


def test_subflows_stop_at_twenty_deep_even_through_branches(flows, run):
    job = run("tasks: [{type: each, list: [1], iteratee: {type: subflow, pipelineId: job}}]")
    assert job.status == "failed"
    assert "past the limit of 20" in job.reason
    assert len(flows.runs(flow="pipeline:job")) == 21


@pytest.fixture
def payout(flows):
    @flows.register
    class Payout(Flow):
        amount: int
        iban: Annotated[str, Redacted] = ""

        @step
        def pay(self, ctx):
            self.iban = "DE02120300000000202051"

    return Payout


CALLS_PAYOUT = "tasks: [{type: subflow, pipelineId: Payout, inputs: {amount: 5}, output: out}]" + OUT


def test_a_python_flow_is_no_subflow_until_it_is_allowed(flows, run, payout):
    assert "enable_flows" in run(CALLS_PAYOUT).reason
    assert flows.runs(flow=payout) == []


def test_an_allowed_flow_runs_and_its_redacted_fields_stay_masked(flows, run, payout):
    flows.handlers.enable_flows(allow=[payout])
    flows.pipelines.save("Payout", "tasks: [{type: fail}]")
    job = run(CALLS_PAYOUT)
    assert job.result == {"out": {"amount": 5, "iban": "DE02120300000000202051"}}
    assert "DE02" not in f"{job.masked()} {flows.history(job.id)}"


def test_redacted_fields_stay_masked_through_another_pipeline(flows, run, payout):
    flows.handlers.enable_flows(allow=[payout])
    flows.pipelines.save("pay", CALLS_PAYOUT)
    job = run("tasks: [{type: subflow, pipelineId: pay, output: out}]" + OUT)
    assert "DE02" in str(job.result)
    assert "DE02" not in f"{job.masked()} {flows.history(job.id)}"


@pytest.mark.parametrize("in_a_loop", [False, True])
def test_a_celery_task_keeps_a_subflows_redacted_field_hidden(flows, run, h, payout, caplog, in_a_loop):
    caplog.set_level("INFO")

    @flows.app.task(name="shop.refuse", shared=False)
    def refuse(account):
        raise ValueError(f"{account} is closed")

    flows.handlers.enable_flows(allow=[payout])
    flows.handlers.enable_celery(allow=["shop.*"])
    task = "{type: celery/task, task: shop.refuse, args: ['${out.iban}']}"
    if in_a_loop:
        task = "{type: each, list: ['${out.iban}'], iteratee: TASK}".replace("TASK", task.replace("out.iban", "item"))
    job = run(f"tasks: [{{type: subflow, pipelineId: Payout, inputs: {{amount: 5}}, output: out}}, {task}]")
    again = h.speedrun(flows.restart(job.id).id)
    assert "[redacted] is closed" in job.reason
    assert "[redacted] is closed" in again.reason
    shown = [(each.masked(), each.masked_history(flows.history(each.id))) for each in flows.runs()]
    assert "DE02" not in f"{shown} {caplog.text}"


@pytest.fixture
def calls(flows):
    seen = []

    @flows.app.task(name="shop.add", shared=False, rate_limit="100/s")
    def add(a, b):
        seen.append((a, b))
        if len(seen) == 1:
            raise ConnectionError
        return a + b

    flows.handlers.enable_celery(allow=["shop.*"])
    return seen


CALLS_ADD = "tasks: [{type: celery/task, task: shop.add, args: [1], kwargs: {b: '${b}'}, node: sums, output: out}]"


def test_a_celery_task_is_retried_on_its_queue_and_gives_its_result(flows, run, calls):
    job = run(CALLS_ADD + OUT, b=2)
    assert (job.result, calls) == ({"out": 3}, [(1, 2), (1, 2)])
    assert [each.queue for each in flows.runs()] == ["sums", "celery"]


@pytest.mark.parametrize(
    ("task", "result"),
    [
        ("type: map, list: [1], iteratee: CALL", [3]),
        ("type: parallel, tasks: [CALL]", [3]),
        ("type: fork, branches: [[CALL, {type: core/var, value: 4}]]", [4]),
    ],
)
def test_a_branch_may_begin_with_a_celery_task(run, calls, task, result):
    task = task.replace("CALL", "{type: celery/task, task: shop.add, args: [1, 2]}")
    assert (run(f"tasks: [{{{task}, output: out}}]" + OUT).result, calls) == ({"out": result}, [(1, 2), (1, 2)])


def test_the_allow_list_is_checked_again_when_the_task_runs(flows, start, h, calls):
    job = start(CALLS_ADD, b=2)
    flows.handlers.celery_tasks = ("mail.*",)
    assert "not in enable_celery's allow list" in h.speedrun(job.id).reason
    assert calls == []
