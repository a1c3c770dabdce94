"""Secret inputs, the worker's secrets and written credentials reach handlers, and nothing that people see."""

import logging
from decimal import Decimal

import pytest

from orchestrator.errors import InvalidInput
from orchestrator.pipelines.language.inputs import WrittenNumber


@pytest.fixture
def shown(flows, caplog):
    caplog.set_level(logging.INFO)

    def everything():
        runs = flows.runs()
        return caplog.text + str([(run.masked(), run.masked_history(flows.history(run.id))) for run in runs])

    return everything


def test_a_secret_input_is_masked_in_the_job_its_branches_and_its_subflows(flows, run, notes, shown):
    flows.pipelines.save("inner", "tasks: [{type: note, text: '${given}'}, {type: io/print, text: '${given}'}]")
    job = run(
        """
        inputs: [{name: pin, secret: true}]
        tasks:
          - {type: core/var, label: "Using ${pin}", value: "Pin ${pin}", output: copy}
          - type: each
            list: ["${copy}"]
            iteratee: {type: subflow, pipelineId: inner, inputs: {given: "${item}"}}
        """,
        pin="hunter2",
    )
    assert (job.status, notes) == ("finished", ["Pin hunter2"])
    assert "hunter2" not in shown()


def test_a_rerun_keeps_an_input_masked_that_is_no_longer_marked(flows, run, h, notes, shown):
    tasks = "tasks: [{type: note, text: '${pin}'}]"
    job = run("inputs: [{name: pin, secret: true}]\n" + tasks, pin="hunter2")
    flows.pipelines.save("job", tasks)
    h.speedrun(flows.pipelines.rerun(job.id).id)
    assert (notes, "hunter2" in shown()) == (["hunter2", "hunter2"], False)


@pytest.mark.parametrize("pin", ["hunter2", b"hunter2", Decimal("1234.5"), WrittenNumber("1234.5")])
def test_a_wrong_secret_input_is_not_quoted(start, pin):
    with pytest.raises(InvalidInput, match="Input 'pin': its value is not a whole number"):
        start("inputs: [{name: pin, type: integer, secret: true}]\ntasks: [{type: core/pass}]", pin=pin)


def test_a_written_credential_is_masked_wherever_the_job_repeats_it(run, notes, shown):
    run("""
        inputs: [{name: password, default: hunter2}]
        tasks:
          - {type: note, label: "As https://me:hunter4@shop.test", text: {apiKey: hunter3}, output: copy}
          - {type: io/print, text: "${copy} ${password}"}
    """)
    assert (notes, "hunter" in shown()) == ([{"apiKey": "hunter3"}], False)


def test_a_secret_comes_from_the_application_and_is_masked_in_errors(flows, run, shown):
    flows.handlers.use_secrets({"shop": "hunter2"})

    @flows.handler("sign-in")
    def sign_in(key: str):
        raise PermissionError(f"{key} has {len(key)} characters")

    job = run("""tasks: [{type: sign-in, key: "${secret('shop')}"}]""")
    assert "[redacted] has 7 characters" in job.reason
    assert "hunter2" not in shown() + str(flows.history(job.id))


def test_a_missing_secret_names_its_variable(run):
    assert "Set ORCHESTRATOR_SECRET_SHOP" in run("""tasks: [{type: note, text: "${secret('shop')}"}]""").reason


@pytest.mark.parametrize(
    ("task", "words"),
    [
        ("""{type: core/var, value: "${secret('a')}"}""", "saved in the database"),
        ("""{type: subflow, pipelineId: b, inputs: {c: "${secret('a')}"}}""", "saved in the database"),
        ("""{type: core/pass, label: "${secret('a')}"}""", "saved in the database"),
        ("""{type: io/print, text: "${secret(which)}"}""", "name in quotes"),
    ],
)
def test_a_secret_that_would_be_saved_or_chosen_by_a_caller_is_a_fault(faults, task, words):
    (fault,) = faults(f"tasks: [{task}]")
    assert words in fault.message
