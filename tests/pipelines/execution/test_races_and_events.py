"""`race` and `cancellable`."""

import json
import logging
import textwrap
from datetime import timedelta

import pytest

from orchestrator.display.graph import graph_of
from orchestrator.pipelines import jobs

OUT = 'outputs: [{name: out, value: "${out}"}]'
HOOKS = "pre: [{type: note, text: in}], post: [{type: note, text: post}], finalize: [{type: note, text: out}]"


def slow(name, duration):
    sleep = f"{{type: time/sleep, duration: {duration}, finalize: [{{type: note, text: {name} woke}}]}}"
    return f"[{sleep}, {{type: note, text: {name}}}]"


def race(*branches, more=""):
    return f"{{type: race, output: out, branches: [{', '.join(branches)}], {more}}}"


def cancellable(tasks, more=""):
    return f"{{type: cancellable, event: stop, output: out, tasks: {tasks}, {more}}}"


def pipeline(*tasks, more=""):
    return f"tasks: [{', '.join(tasks)}]\n{more}\n{OUT}"


def statuses(flows, job):
    return {task.step: task.status for task in jobs.job(flows.engine, job.id).tasks}


AFTER = "{type: note, text: after}"
KEYED = 'key: "${order}"'
BROKEN = "[{type: fail, retry: 0}]"
FINALIZE = "finalize: [{type: note, text: end}]"


def test_the_first_branch_wins_and_the_loser_is_cancelled_with_its_finalize(flows, h, start, notes):
    job = start(pipeline(race(slow("a", "1h"), slow("b", "1m"), more=HOOKS), more=FINALIZE))
    h.advance(timedelta(minutes=2))
    assert flows.get(job.id).result == {"out": "b"}
    assert (notes[:3], set(notes[3:-1]), notes[-1]) == (["in", "b woke", "b"], {"a woke", "post", "out"}, "end")
    assert statuses(flows, job) == {
        "1:race": "COMPLETED",
        "2:time/sleep": "CANCELLED",
        "4:time/sleep": "COMPLETED",
        "5:note": "COMPLETED",
        "6:note": "COMPLETED",
    }
    assert "Won by branch 2." in [entry.detail for entry in flows.history(job.id)]


def test_several_winners_are_listed_in_the_order_of_the_text_and_a_failure_only_loses(flows, run):
    job = run(pipeline(race(slow("a", "2m"), BROKEN, slow("b", "1m"), slow("c", "1h"), more="winners: 2")))
    assert job.result == {"out": ["a", "b"]}
    assert statuses(flows, job)["1:race"] == "COMPLETED"


@pytest.mark.parametrize(("more", "error"), [("winners: 2", "the line is down"), ("timeout: 1m", "DeadlineExceeded")])
def test_a_race_that_cannot_be_won_fails_the_job(flows, run, notes, more, error):
    job = run(pipeline(race(BROKEN, slow("a", "1h"), more=f"{more}, {HOOKS}"), AFTER))
    task = jobs.job(flows.engine, job.id).tasks[0]
    assert (job.status, task.status, error in task.error) == ("failed", "FAILED", True)
    assert (notes[-1], {"a", "post", "after"} & set(notes)) == ("out", set())


def test_a_signal_can_win_a_race(flows, h, start):
    job = start(pipeline(race("[{type: signal/wait, signal: verdict}]", slow("nobody", "2d"))))
    h.drain()
    flows.signal(job.id, "verdict", "yes")
    h.drain()
    assert flows.get(job.id).result == {"out": "yes"}


def test_the_job_ends_only_after_the_losers_but_its_tasks_do_not_wait(flows, h, start, notes):
    @flows.handler("hold")
    def hold(ctx):
        raise ConnectionError("not yet")

    loser = "[{type: time/sleep, duration: 1d, retryDelay: 1h, finalize: [{type: hold}]}]"
    job = start(f"tasks: [{race(loser, slow('b', '1m'))}, {AFTER}]")
    h.advance(timedelta(minutes=2))
    assert (jobs.job(flows.engine, job.id).status, statuses(flows, job)["5:note"]) == ("DELEGATING", "COMPLETED")
    assert h.speedrun(job.id).status == "finished"


def test_a_restart_keeps_the_winners_that_a_failed_race_had(flows, h, run, notes):
    late = "[{type: time/sleep, duration: 1m}, {type: fail, retry: 0, times: 1}]"
    job = run(pipeline(race("[{type: note, text: a}]", late, more="winners: 2")))
    assert job.status == "failed"
    assert h.speedrun(flows.restart(job.id).id).result == {"out": ["a", None]}
    assert notes == ["a", "fail", "fail"]


def test_without_its_event_a_cancellable_task_gives_its_last_result(flows, h, start, notes):
    job = start(
        pipeline(cancellable(slow("a", "1h"), f"{KEYED}, {HOOKS}"), "{type: time/sleep, duration: 1d}"), order=7
    )
    h.drain()
    flows.publish("stop", key=8)
    flows.publish("stop")
    h.advance(timedelta(hours=2))
    flows.publish("stop", key=7)
    assert h.speedrun(job.id).result == {"out": {"cancelled": False, "result": "a", "payload": None}}
    assert notes == ["in", "a woke", "a", "post", "out"]
    assert set(statuses(flows, job).values()) == {"COMPLETED"}


@pytest.mark.parametrize("key", [7, None])
def test_the_event_cancels_the_task_and_the_job(flows, h, start, notes, key):
    task = cancellable(slow("a", "1h"), f"{KEYED}, {HOOKS}" if key else HOOKS)
    job = start(pipeline(task, AFTER, more='finalize: [{type: note, text: "${out.payload}"}]'), order=7)
    h.drain()
    flows.publish("stop", "why", key=key)
    h.drain()
    job = flows.get(job.id)
    assert (job.status, job.reason) == ("cancelled", "The event 'stop' cancelled the task 1:cancellable.")
    assert notes == ["in", "a woke", "out", "why"]
    assert statuses(flows, job) == {"1:cancellable": "CANCELLED", "2:time/sleep": "CANCELLED", "5:note": "COMPLETED"}


@pytest.mark.parametrize(("after", "more"), [([AFTER], ""), ([], ""), ([], FINALIZE)])
def test_with_continue_the_job_goes_on(flows, h, start, notes, caplog, after, more):
    caplog.set_level(logging.INFO, "orchestrator.pipelines.jobs")
    job = start(pipeline(cancellable(slow("a", "1h"), f"then: continue, {KEYED}, {HOOKS}"), *after, more=more), order=7)
    h.drain()
    flows.publish("stop", "why", key=7)
    h.drain()
    assert flows.get(job.id).result == {"out": {"cancelled": True, "result": None, "payload": "why"}}
    assert notes == ["in", "a woke", "out", *["after"] * len(after), *["end"] * bool(more)]
    assert statuses(flows, job)["1:cancellable"] == "CANCELLED"
    told = [line.split()[0] for line in caplog.messages if "step=1:cancellable" in line]
    assert told == ["[STARTED_TASK]", "[CANCELLED_TASK]"]


@pytest.mark.parametrize("hands_off", [False, True])
def test_a_keyed_event_from_earlier_in_the_job_starts_none_of_the_tasks(flows, h, start, monkeypatch, hands_off):
    monkeypatch.setattr(flows.engine.environment, "hands_off", lambda express: hands_off)
    monkeypatch.setattr("orchestrator.worker.handoff.BUDGET", 60)
    job = start(pipeline("{type: time/sleep, duration: 9d}", cancellable(f"[{AFTER}]", KEYED)), order=7)
    h.drain()
    flows.publish("stop", key=7)
    assert h.speedrun(job.id).status == "cancelled"
    assert "spawned" not in [entry.outcome for entry in flows.history(job.id)]
    assert statuses(flows, job) == {"1:time/sleep": "COMPLETED", "2:cancellable": "CANCELLED"}


def test_an_event_without_a_key_counts_only_during_the_task(flows, h, start):
    nap = "{type: time/sleep, duration: 1h}"
    job = start(pipeline(nap, cancellable(slow("a", "1m")), "{type: signal/wait, signal: go, timeout: 1h}"))
    for _ in range(2):
        h.advance(timedelta(minutes=40))
        flows.publish("stop")
    flows.signal(job.id, "go")
    assert h.speedrun(job.id).result["out"]["result"] == "a"
    assert set(statuses(flows, job).values()) == {"COMPLETED"}


@pytest.mark.parametrize("ticks", range(14))
def test_a_keyed_event_is_never_lost_between_two_tasks_that_have_it(flows, h, start, notes, ticks):
    job = start(pipeline(cancellable(f"[{AFTER}]", KEYED), cancellable(slow("b", "1h"), KEYED)), order=7)
    for _ in range(ticks):
        h.tick()
    flows.publish("stop", key=7)
    assert (h.speedrun(job.id).status, "b" in notes) == ("cancelled", False)


@pytest.mark.parametrize("then", ["cancel", "continue"])
def test_an_event_that_comes_as_the_task_ends(flows, h, start, notes, then):
    @flows.handler("slow_post")
    def slow_post(ctx):
        if ctx.attempt == 1:
            raise ConnectionError("not yet")

    hook = "retryDelay: 1h, post: [{type: slow_post}]"
    first = cancellable("[{type: core/pass}]", f"key: 7, then: {then}, {hook}")
    job = start(pipeline(first, cancellable(slow("b", "1h"), "key: 8")))
    h.drain()
    flows.publish("stop", key=7)
    job = h.speedrun(job.id)
    assert job.status == {"cancel": "cancelled", "continue": "finished"}[then]
    assert ("b" in notes) == (then == "continue")


def test_each_branch_listens_for_its_own_key(flows, h, start):
    task = cancellable(slow("a", "1h"), 'key: "${item}", then: continue')
    job = start(pipeline(f"{{type: map, list: [1, 2], output: out, iteratee: {task}}}"))
    h.drain()
    flows.publish("stop", key=2)
    assert [each["cancelled"] for each in h.speedrun(job.id).result["out"]] == [False, True]


def test_in_a_branch_the_event_cancels_that_branch(flows, h, start):
    job = start(pipeline(f"{{type: parallel, tasks: [{cancellable(slow('a', '1h'), 'key: 7')}]}}"))
    h.drain()
    flows.publish("stop", key=7)
    job = h.speedrun(job.id)
    assert (job.status, "The event 'stop' cancelled" in job.reason) == ("failed", True)


def test_a_failure_inside_fails_the_job_and_its_restart_still_listens(flows, h, run, notes):
    tasks = "[{type: fail, retry: 0, times: 1}, {type: time/sleep, duration: 1h}]"
    job = run(pipeline(cancellable(tasks, KEYED), more=FINALIZE), order=7)
    assert (job.status, statuses(flows, job)["1:cancellable"]) == ("failed", "FAILED")
    again = flows.restart(job.id)
    h.drain()
    flows.publish("stop", key=7)
    assert h.speedrun(again.id).status == "cancelled"


def test_a_restart_after_the_event_goes_on_with_the_tasks(flows, h, start):
    job = start(pipeline(cancellable(slow("a", "1h"), KEYED)), order=7)
    h.drain()
    flows.publish("stop", key=7)
    h.drain()
    assert h.speedrun(flows.restart(job.id).id).result == {"out": {"cancelled": False, "result": "a", "payload": None}}


@pytest.mark.parametrize("order", [None, "", [7], 1.5, True])
def test_a_key_that_no_event_can_have_fails_the_task(run, notes, order):
    job = run(pipeline(cancellable(f"[{AFTER}]", KEYED)), order=order)
    assert (job.status, "'key': it must" in job.reason, notes) == ("failed", True, [])


@pytest.mark.parametrize("key", ["1.10", "007", "0x1F", "+4930123456"])
def test_a_key_stays_as_it_is_written(flows, h, start, key):
    job = start(pipeline(cancellable(slow("a", "1h"), f"key: {key}")))
    h.drain()
    flows.publish("stop", key=key)
    assert h.speedrun(job.id).status == "cancelled"


def test_a_secret_input_is_masked_as_a_key_too(flows, h, start):
    text = pipeline(cancellable(slow("a", "1h"), KEYED), more="inputs: [{name: order, secret: true}]")
    job = start(text, order="DE89370400440532")
    h.drain()
    assert "DE89370400440532" not in json.dumps(flows.get(job.id).masked().state)


def test_the_graph_names_the_event(flows, start):
    start(pipeline(cancellable(f"[{AFTER}]"), race(f"[{AFTER}]")))
    titles = [node.title for node in graph_of(flows.pipelines.seed("job", {}).definition).nodes.values()]
    assert {"cancellable (cancelled by stop)", "race"} <= set(titles)


def test_faults_are_marked_with_their_remedies(faults):
    text = """
        tasks:
          - type: race
            winners: 3
            branches: [[{type: core/pass}], [{type: signal/wait, signal: stop}]]
          - {type: race, winners: "${n}", branches: []}
          - {type: cancellable, event: stop, key: 1, then: skip, tasks: [{type: core/pass}]}
          - {type: cancellable, event: stop, tasks: [{type: core/pass}]}
          - {type: cancellable, event: other, key: , tasks: [{type: core/pass}]}
          - {type: cancellable, event: "${e}", key: "${secret('s')}"}
        finalize:
          - {type: cancellable, event: late, tasks: [{type: core/pass}]}
    """
    expected = [
        (3, "Lower it, or add a branch"),
        (4, "an event on line 6"),
        (5, "must not be empty"),
        (5, "cannot hold an expression"),
        (6, "'cancel' or 'continue'"),
        (7, "Give a key to both or to neither"),
        (8, "'key' is empty"),
        (9, "cannot hold an expression"),
        (9, "A secret cannot be used here"),
        (9, "'tasks' is missing"),
        (11, "takes no events"),
    ]
    found = faults(text)
    assert [each for each in expected if not any(f.line == each[0] and each[1] in f.message for f in found)] == []
    assert len(found) == len(expected)


def test_variables_stay_inside_both(flows):
    text = """\
        tasks:
          - {type: race, branches: [[{type: core/var, value: 1, output: a}, {type: io/print, text: "${a}"}]]}
          - {type: cancellable, event: e, key: "${a}", tasks: [{type: core/var, value: 1, output: b}]}
          - {type: io/print, text: "${b}"}
    """
    assert [warning.line for warning in flows.pipelines.check(textwrap.dedent(text)).warnings] == [3, 4]
