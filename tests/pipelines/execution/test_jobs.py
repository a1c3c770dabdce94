"""Pipelines on the engine: order, retries, hooks, waits, and what an operator can do to a job."""

import asyncio
import logging
from datetime import timedelta

import pytest

from orchestrator.errors import InvalidInput, NonRetryable, UnknownSignal
from orchestrator.pipelines import InvalidPipeline

STAGES = """
    pre: [{type: note, text: pre}]
    tasks: [%s]
    post: [{type: note, text: post}]
    finalize: [{type: note, text: finalize, output: last}]
    outputs: [{name: last, value: "${last}"}]
"""
HOOKS = "pre: [{type: note, text: in}], post: [{type: note, text: post}], finalize: [{type: note, text: out}]"


def test_stages_run_in_order_and_outputs_come_last(run, notes):
    job = run(STAGES % "{type: note, text: work}")
    assert notes == ["pre", "work", "post", "finalize"]
    assert (job.status, job.result) == ("finished", {"last": "finalize"})


def test_each_task_is_one_message_and_one_entry_with_its_label_and_output(flows, start, h):
    job = start(
        """
        tasks:
          - {type: text/uppercase, label: "Shout at ${who}", value: "${who}", output: who}
          - {type: switch, expression: "${who}", cases: [{key: OPS, tasks: [{type: core/var, value: [1]}]}]}
          - {type: core/pass}
        """,
        who="ops",
    )
    assert h.drain() == 4
    history = flows.history(job.id)
    assert [(entry.step, entry.output) for entry in history] == [
        ("1:text/uppercase", "OPS"),
        ("2:switch", None),
        ("3:core/var", [1]),
        ("4:core/pass", None),
    ]
    assert history[0].detail == "Shout at ops"
    assert len({entry.task_id for entry in history}) == 4
    assert flows.result(job.id) == {}
    assert flows.get(job.id).state == {"inputs": {"who": "ops"}, "variables": {"who": "OPS"}}


def test_an_error_is_retried_once_after_a_second_and_then_fails_the_job(start, flows, h, notes):
    job = start(STAGES % "{type: fail}")
    h.advance(0.9)
    assert notes == ["pre", "fail"]
    h.advance(0.1)
    assert notes == ["pre", "fail", "fail", "finalize"]
    job = flows.get(job.id)
    assert (job.status, job.step, job.result) == ("failed", "2:fail", None)
    assert "ConnectionError: the line is down" in job.reason


def test_retry_delays_grow_by_their_factor(run, h):
    began = h.now
    job = run("tasks: [{type: fail, times: 3, retry: 3, retryDelay: 10m, retryDelayFactor: 2}]")
    assert (job.status, h.now - began) == ("finished", timedelta(minutes=10 + 20 + 40))


def test_the_pipelines_retry_is_the_default_of_its_tasks(run, notes):
    assert run("retry: 0\ntasks: [{type: fail}]").status == "failed"
    assert notes == ["fail"]


@pytest.mark.parametrize(
    ("task", "cause"),
    [
        ("{type: refuse}", "NonRetryable: stolen card"),
        ("{type: slow, timeout: 5s}", "StepTimeout"),
        ("{type: hang, timeout: 50ms}", "StepTimeout"),
        ('{type: note, text: "${nmae}"}', "no variable 'nmae'. Did you mean 'name'?"),
        ('{type: random/int, endInclusive: "${name}"}', "endInclusive"),
        ('{type: time/sleep, millis: "${name}"}', "'millis'"),
        ("{type: time/sleep, duration: 1h, timeout: 5m}", "StepTimeout"),
        ('{type: map, list: "${name}", iteratee: {type: core/pass}}', "it must be a list"),
    ],
)
def test_some_errors_are_not_retried(flows, run, h, task, cause):
    @flows.handler("refuse")
    def refuse():
        raise NonRetryable("stolen card")

    @flows.handler("hang")
    async def hang():
        await asyncio.Event().wait()

    flows.handler("slow")(lambda: h.jump(6))
    job = run(f"tasks: [{task}]", name="x")
    assert job.status == "failed"
    assert cause in job.reason
    assert len([entry for entry in flows.history(job.id) if entry.error]) == 1


def test_a_failing_output_fails_the_job_and_leaves_its_tasks_done(flows, run):
    job = run('tasks: [{type: core/pass}]\noutputs: [{name: a, value: "${absent}"}]')
    assert (job.status, job.step) == ("failed", "outputs")
    assert flows.history(job.id)[0].outcome == "done"


def test_a_tasks_hooks_run_with_each_attempt(run, notes):
    run(f"tasks: [{{type: fail, times: 1, {HOOKS}}}]")
    assert notes == ["in", "fail", "out", "in", "fail", "post", "out"]


def test_each_hook_has_an_idempotency_key_of_its_own_that_outlasts_a_crash(flows, start, h):
    keys = []
    flows.handler("key")(lambda ctx: keys.append((ctx.idempotency_key, ctx.run_id)))
    hook = "[{type: key}, {type: key}]"
    job = start(f"tasks: [{{type: key, pre: {hook}, post: {hook}, finalize: {hook}}}, {{type: key, pre: {hook}}}]")
    h.crash_next_step()
    assert h.speedrun(job.id).status == "finished"
    assert keys[:7] == keys[7:14]
    assert len(set(keys)) == 10
    assert {run_id for _, run_id in keys} == {job.id}


def test_finalize_runs_after_a_cancel(flows, start, h, notes):
    job = start(STAGES % f"{{type: time/sleep, duration: 1d, {HOOKS}}}")
    h.drain()
    flows.cancel(job.id)
    assert h.speedrun(job.id).status == "cancelled"
    assert notes == ["pre", "in", "out", "finalize"]


def test_finalize_may_wait_and_spawn_after_a_failure(run, notes):
    job = run("""
        retry: 0
        tasks: [{type: fail}]
        finalize:
          - {type: time/sleep, duration: 1h}
          - {type: map, list: [1], iteratee: {type: note, text: "${item}"}, output: all}
          - {type: note, text: "${all}"}
        """)
    assert (job.status, job.step, notes) == ("failed", "1:fail", ["fail", 1, [1]])


def test_a_failure_in_finalize_fails_a_job_that_had_gone_well(run):
    assert run("tasks: [{type: core/pass}]\nfinalize: [{type: fail}]").status == "failed"


def test_a_sleep_holds_no_message_and_ends_on_time(flows, start, h, notes):
    job = start(f'tasks: [{{type: time/sleep, duration: "${{hours}}h", timeout: 3h, {HOOKS}}}]', hours=2)
    h.advance(7100)
    assert (h.messages, notes) == ([], ["in"])
    h.jump(timedelta(days=1))
    h.drain()
    assert (flows.get(job.id).status, notes) == ("finished", ["in", "post", "out"])


WAIT = f"""
    tasks: [{{type: signal/wait, signal: approval, timeout: 2d, output: verdict, {HOOKS}}}]
    outputs: [{{name: ok, value: "${{verdict.ok}}"}}]
"""


@pytest.mark.parametrize("early", [False, True])
def test_a_wait_gives_the_signals_payload(flows, start, h, notes, early):
    job = start(WAIT)
    if not early:
        assert h.speedrun(job.id).waiting_for == ["approval"]
    with pytest.raises(UnknownSignal, match="Did you mean 'approval'"):
        flows.signal(job.id, "aproval")
    flows.signal(job.id, "approval", {"ok": True})
    assert h.speedrun(job.id).result == {"ok": True}
    assert notes == ["in", "post", "out"]


def test_a_wait_past_its_timeout_fails_the_job(flows, start, h, notes):
    job = start(WAIT)
    h.advance(timedelta(days=2))
    assert (flows.get(job.id).error_type, notes) == ("DeadlineExceeded", ["in", "out"])


def test_a_wait_that_no_signal_could_reach_is_refused(flows):
    text = "tasks: [{type: core/pass}]\nfinalize:\n- type: switch\n  expression: 1\n  cases: []\n  default:\n"
    with pytest.raises(InvalidPipeline, match="line 7: A job that is ending takes no signals"):
        flows.pipelines.validate(text + "  - {type: signal/wait, signal: go}")


def test_a_finalize_that_a_failure_would_skip_is_refused(flows):
    text = "tasks: [{type: core/pass}]\nfinalize:\n- type: switch\n  expression: 1\n  cases: []\n"
    text += "  default: [{type: core/pass}]\n"
    assert flows.pipelines.validate(text + "  post: [{type: core/pass}]").finalize[0].post
    with pytest.raises(InvalidPipeline, match="line 7: A switch in the pipeline's 'finalize'"):
        flows.pipelines.validate(text + "  finalize: [{type: core/pass}]")


def test_a_handler_may_poll_pause_and_fail_through_its_context(flows, run, h):
    @flows.handler("poll")
    def poll(ctx):
        ctx.step_no += 1
        return {1: lambda: ctx.stay(60), 2: lambda: ctx.pause("look at it")}.get(ctx.step_no, lambda: "ready")()

    flows.handler("decline")(lambda ctx, why: ctx.fail(why))
    job = run('tasks: [{type: poll, output: found}, {type: decline, why: "${found}"}]')
    assert (job.status, job.reason) == ("paused", "look at it")
    flows.resume(job.id)
    job = h.speedrun(job.id)
    assert (job.status, job.reason) == ("failed", "ready")


@pytest.mark.parametrize("task", ["{type: jump}", "{type: core/pass, pre: [{type: decline}]}"])
def test_a_result_that_a_pipeline_cannot_obey_fails_the_task(flows, run, task):
    flows.handler("jump")(lambda ctx: ctx.finish())
    flows.handler("decline")(lambda ctx: ctx.fail())
    job = run(f"tasks: [{task}]")
    assert job.status == "failed"
    assert "A handler returns its value" in job.reason


def test_a_failed_job_restarts_at_its_task_with_its_variables_and_key(flows, run, h, notes):
    job = run("""
        tasks: [{type: note, text: once, output: a}, {type: fail, times: 2}]
        outputs: [{name: a, value: "${a}"}]
        """)
    assert h.speedrun(flows.restart(job.id).id).result == {"a": "once"}
    assert notes == ["once", "fail", "fail", "fail"]


def test_skipping_the_last_task_still_gives_a_result_of_outputs(flows, start, h):
    job = start("tasks: [{type: signal/wait, signal: go}]", secret=1)
    h.drain()
    flows.skip(job.id)
    assert h.speedrun(job.id).result == {}


def test_node_is_the_queue_of_its_task_alone(start, h):
    start("tasks: [{type: core/pass, node: gpu}, {type: core/pass}]")
    queues = [h.messages[0].queue]
    h.tick()
    assert [*queues, h.messages[0].queue] == ["gpu", "celery"]


def test_a_wrong_input_is_refused_by_name_and_starts_nothing(flows, start):
    with pytest.raises(InvalidInput, match=r"Input 'count'.*\nInput 'who': it is required"):
        start("inputs: [{name: count, type: int}, {name: who, required: true}]\ntasks: [{type: core/pass}]", count="x")
    assert flows.runs() == []


def test_the_log_tells_each_job_and_task(run, caplog):
    caplog.set_level(logging.INFO, "orchestrator.pipelines.jobs")
    job = run("""
        retry: 0
        tasks:
          - {type: each, list: [1], iteratee: {type: core/pass}, output: nothing}
          - {type: parallel, tasks: [{type: fail}]}
        finalize: [{type: time/sleep, millis: 5}]
        """)
    lines = [record.getMessage() for record in caplog.records if record.name == "orchestrator.pipelines.jobs"]
    assert [(line.split()[0], line.partition("step=")[2]) for line in lines] == [
        ("[REGISTER_JOB]", ""),
        ("[STARTED_JOB]", ""),
        ("[STARTED_TASK]", "1:each"),
        ("[STARTED_TASK]", "2:core/pass"),
        ("[COMPLETED_TASK]", "2:core/pass"),
        ("[COMPLETED_TASK]", "1:each"),
        ("[STARTED_TASK]", "3:parallel"),
        ("[STARTED_TASK]", "4:fail"),
        ("[FAILED_TASK]", "4:fail"),
        ("[FAILED_TASK]", "3:parallel"),
        ("[STARTED_TASK]", "5:time/sleep"),
        ("[COMPLETED_TASK]", "5:time/sleep"),
        ("[FAILED_JOB]", ""),
    ]
    assert lines[0] == f"[REGISTER_JOB] workflowId=job jobId={job.id}"
