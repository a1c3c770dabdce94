"""A job on prefork workers, Redis and PostgreSQL."""

from collections import Counter

import pytest
from celery import Celery

from orchestrator import Orchestrator, RunCancelled
from orchestrator.pipelines import jobs
from tests.rig import eventually

NESTED = """
tasks:
  - {type: note, text: first, output: first}
  - type: switch
    expression: ${first}
    cases:
      - key: first
        tasks:
          - type: map
            list: [a, b]
            output: both
            iteratee:
              type: switch
              expression: 1
              cases:
                - key: 1
                  tasks:
                    - {type: note, text: "${item}1", output: one}
                    - {type: note, text: "${item}2", hang: true, output: two}
                    - {type: note, text: "${one}+${two}"}
          - {type: note, text: last}
outputs: [{name: both, value: "${both}"}]
"""


def test_a_job_goes_on_from_its_nested_task_after_a_kill_and_an_edit(make_setup, redis_server, postgres_url, tmp_path):
    flows = Orchestrator(Celery(broker=redis_server.url, set_as_current=False), postgres_url)
    flows.handler("note")(lambda text, hang=False: None)
    flows.migrate()
    flows.pipelines.save("nested", NESTED)
    job = flows.pipelines.start("nested")
    log = tmp_path / "calls"
    log.touch()

    def calls():
        return Counter(line.split()[0] for line in log.read_text().splitlines())

    setup = make_setup("tests.system.pipelines_app", redis_server, postgres_url, env={"NOTES": str(tmp_path)})
    worker = setup.start_worker(concurrency=3)
    eventually(lambda: calls()["a2"] and calls()["b2"])
    worker.kill()
    flows.pipelines.save("nested", "tasks: [{type: note, text: edited}]")
    (tmp_path / "released").touch()
    setup.start_worker()

    assert flows.result(job.id, timeout=120) == {"both": ["a1+a2", "b1+b2"]}
    assert calls() == {"first": 1, "a1": 1, "b1": 1, "a2": 2, "b2": 2, "a1+a2": 1, "b1+b2": 1, "last": 1}
    assert len(set(log.read_text().splitlines())) == 8, "a task that ran again kept its idempotency key"
    flows.result(flows.pipelines.start("nested").id, timeout=120)
    assert calls()["edited"] == 1
    flows.engine.database.close()


RACING = """
tasks:
  - type: race
    output: first
    branches:
      - [{type: time/sleep, duration: 1h}]
      - [{type: note, text: quick}]
  - type: cancellable
    event: stop
    key: early
    then: continue
    tasks: [{type: note, text: never}]
  - type: cancellable
    event: stop
    key: ${first}
    tasks:
      - type: time/sleep
        duration: 1h
        pre: [{type: note, text: asleep}]
        finalize: [{type: note, text: woken}]
finalize: [{type: note, text: end}]
"""


def test_a_race_is_won_and_events_cancel_tasks(make_setup, redis_server, postgres_url, tmp_path):
    flows = Orchestrator(Celery(broker=redis_server.url, set_as_current=False), postgres_url)
    flows.handler("note")(lambda text, hang=False: None)
    flows.migrate()
    flows.pipelines.save("racing", RACING)
    job = flows.pipelines.start("racing")
    flows.publish("stop", key="early")
    log = tmp_path / "calls"
    log.touch()

    make_setup("tests.system.pipelines_app", redis_server, postgres_url, env={"NOTES": str(tmp_path)}).start_worker()
    eventually(lambda: "asleep" in log.read_text())
    flows.publish("stop", key="quick")
    with pytest.raises(RunCancelled, match="The event 'stop'"):
        flows.result(job.id, timeout=120)

    assert [line.split()[0] for line in log.read_text().splitlines()] == ["quick", "asleep", "woken", "end"]
    own = [task.status for task in jobs.job(flows.engine, job.id).tasks if task.run_id == job.id]
    assert own == ["COMPLETED", "CANCELLED", "CANCELLED", "COMPLETED"]
    flows.engine.database.close()
