"""What is owed, and what is kept, when a job is cancelled, fails or is restarted at an awkward moment."""

from datetime import timedelta

import pytest


@pytest.mark.parametrize("key", [1, 2])
@pytest.mark.parametrize("hook", ["pre", "post"])
def test_a_cancel_during_a_switchs_own_attempt_finalizes_it_once(flows, run, notes, key, hook):
    flows.handler("cancel")(lambda ctx: flows.cancel(ctx.run_id).id)
    job = run(f"""
        tasks:
          - type: switch
            expression: 1
            cases: [{{key: {key}, tasks: [{{type: core/pass}}]}}]
            {hook}: [{{type: cancel}}]
            finalize: [{{type: note, text: out}}]
        """)
    assert (job.status, notes) == ("cancelled", ["out"])


def test_a_switchs_failing_finalize_does_not_cost_those_around_it(run, notes):
    job = run("""
        retry: 0
        tasks:
          - type: switch
            expression: 1
            cases: []
            finalize: [{type: note, text: outer}]
            default:
              - type: switch
                expression: 1
                cases: [{key: 1, tasks: [{type: fail, output: receipt}]}]
                finalize: [{type: note, text: "${receipt}"}]
        finalize: [{type: note, text: job}]
        """)
    assert (job.status, job.step, notes) == ("failed", "3:fail", ["fail", "outer", "job"])


def test_a_restart_at_the_end_of_a_switch_still_has_its_result(flows, run, h):
    job = run("""
        retry: 0
        tasks:
          - {type: core/var, value: stale, output: out}
          - type: switch
            expression: 1
            cases: [{key: 1, tasks: [{type: core/var, value: fresh}]}]
            output: out
            post: [{type: fail, times: 1}]
        finalize: [{type: core/pass}]
        outputs: [{name: out, value: "${out}"}]
        """)
    assert h.speedrun(flows.restart(job.id).id).result == {"out": "fresh"}


def test_a_job_that_is_restarted_in_a_sleep_sleeps_for_the_rest_of_it(flows, start, h, notes):
    job = start("tasks: [{type: time/sleep, duration: 3d}, {type: note, text: charged}]")
    h.advance(timedelta(days=1))
    flows.cancel(job.id)
    h.drain()
    flows.restart(job.id)
    h.advance(timedelta(days=2, seconds=-1))
    assert notes == []
    h.advance(1)
    assert notes == ["charged"]


@pytest.mark.parametrize(
    "task",
    [
        "%s",
        "{type: each, list: [1], iteratee: %s}",
        "{type: each, list: [1], iteratee: {type: core/pass}, post: [%s]}",
        "{type: time/sleep, duration: 1m, post: [%s]}",
        "{type: switch, expression: 1, cases: [], default: [{type: core/pass}], post: [%s]}",
    ],
)
def test_a_restart_after_a_failed_finalize_does_not_repeat_the_last_task(flows, run, h, notes, task):
    job = run(f"retry: 0\ntasks: [{task % '{type: note, text: paid}'}]\nfinalize: [{{type: fail}}]")
    for _ in range(2):
        job = h.speedrun(flows.restart(job.id).id)
    assert notes == ["paid", "fail", "fail", "fail"]
    h.speedrun(flows.restart(job.id, step=job.step).id)
    assert notes[4:] == ["paid", "fail"]


@pytest.mark.parametrize(
    "task",
    [
        "{type: map, list: [1, 2], iteratee: {type: pay, item: '${item}'}, output: paid, post: [%s]}",
        "{type: parallel, tasks: [{type: pay, item: 1}, {type: pay, item: 2}], output: paid, post: [%s]}",
    ],
)
def test_a_restart_keeps_finished_branches_and_the_keys_of_the_rest(flows, run, h, notes, task):
    keys = []

    @flows.handler("pay")
    def pay(ctx, item: int):
        keys.append((item, ctx.idempotency_key))
        if len(keys) == 2:
            raise ConnectionError
        return item

    task %= "{type: note, text: '${paid}'}"
    job = run(f"retry: 0\ntasks: [{task}]\nfinalize: [{{type: each, list: [1], iteratee: {{type: core/pass}}}}]")
    assert job.status == "failed"
    assert h.speedrun(flows.restart(job.id).id).status == "finished"
    assert (notes, [item for item, _ in keys], len(set(keys))) == ([[1, 2]], [1, 2, 2], 2)
