from datetime import timedelta

import pytest

from orchestrator.pipelines import Scope, TaskRefused


@pytest.fixture
def task(parse):
    return lambda text: parse(f"tasks: [{text}]").tasks[0]


def test_task_keys_are_told_from_parameters(task):
    parsed = task("{type: core/var, value: 1, name: a, timeout: 5M, retry: 3, retryDelay: 2s, node: slow}")
    assert (parsed.params, parsed.output, parsed.node) == ({"value": 1}, "a", "slow")
    assert (parsed.timeout, parsed.retry, parsed.retry_delay.seconds) == (timedelta(minutes=5), 3, 2)
    assert task("{type: core/pass, name: a, output: b}").output == "b"


def test_the_default_is_one_retry_after_a_second(parse):
    pipeline = parse("tasks: [{type: core/pass}]")
    assert (pipeline.retry, pipeline.tasks[0].retry, pipeline.tasks[0].retry_delay.seconds) == (1, None, 1)


@pytest.mark.parametrize(
    ("value", "index"),
    [("1", 0), (1.0, 0), ("no", 1), (True, 2), ("true", 2), (2, 3), (False, 1), (0, None)],
)
def test_a_switch_takes_the_first_key_that_matches(task, value, index):
    cases = ", ".join(f"{{key: {key}, value: x}}" for key in ("1", "no", "true", "'2'", "1"))
    assert task(f"{{type: switch, expression: '${{v}}', cases: [{cases}]}}").choose(Scope({"v": value})) == index


@pytest.mark.parametrize(
    ("default", "types", "value"),
    [
        ("[{tasks: [{type: core/pass}]}]", ["core/pass"], None),
        ("{tasks: [{type: core/pass}]}", ["core/pass"], None),
        ("[{type: core/var, value: 1}, {type: core/pass}]", ["core/var", "core/pass"], None),
        ("[{type: parallel, tasks: [{type: core/pass}]}]", ["parallel"], None),
        ("{value: x}", [], "x"),
        ("[{value: x}]", [], "x"),
    ],
)
def test_each_form_of_default_is_the_last_branch(task, default, types, value):
    switch = task(f"{{type: switch, expression: b, cases: [{{key: a, value: 1}}], default: {default}}}")
    branch = switch.branches[switch.choose(Scope({}))]
    assert ([each.type for each in branch.tasks], branch.value) == (types, value)


def test_each_binds_the_item_and_its_index(task):
    each = task("{type: map, list: '${xs}', itemVar: 품목, iteratee: {type: core/pass}}")
    assert each.bindings(Scope({"xs": ["a", "b"]})) == [
        {"품목": "a", "itemIndex": 0},
        {"품목": "b", "itemIndex": 1},
    ]
    with pytest.raises(TaskRefused, match="'list': it must be a list, not text"):
        each.bindings(Scope({"xs": "ab"}))


@pytest.mark.parametrize("inputs", ["{a: '${n}'}", "[{a: '${n}'}]", "[{name: a, value: '${n}'}]", "'${{a: n}}'"])
def test_a_subflow_gets_its_inputs_from_any_form(task, inputs):
    subflow = task(f"{{type: subflow, pipelineId: 'ship-${{n}}', inputs: {inputs}}}")
    assert subflow.target(Scope({"n": 1})) == ("ship-1", {"a": 1})


@pytest.mark.parametrize("length", ["millis: 2000", "millis: '${n * 1000}'", "duration: '${n}s'"])
def test_a_sleep_knows_its_length(task, length):
    assert task(f"{{type: time/sleep, {length}}}").length(Scope({"n": 2})) == timedelta(seconds=2)


def test_a_celery_task_evaluates_its_arguments(task, handlers):
    handlers.enable_celery(["add"])
    call = task("{type: celery/task, task: add, args: ['${n}'], kwargs: {name: a, value: '${n}'}}")
    assert call.arguments(Scope({"n": 2})) == ([2], {"name": "a", "value": 2})


def test_the_result_is_the_outputs_by_name(parse):
    pipeline = parse("tasks: [{type: core/pass}]\noutputs: [{name: a, value: '${n}'}, {name: b, value: }]")
    assert pipeline.result(Scope({"n": 2})) == {"a": 2, "b": None}
