from __future__ import annotations

import asyncio
import threading
from datetime import date, timedelta
from decimal import Decimal
from typing import TYPE_CHECKING, Annotated

import pytest
from pydantic import BaseModel, Field

from orchestrator.errors import DefinitionError
from orchestrator.pipelines import Attempt, Handlers, Scope, TaskRefused

if TYPE_CHECKING:
    from orchestrator import StepContext


class Line(BaseModel):
    price: Decimal


def test_parameters_arrive_as_their_annotations_say(handlers, perform):
    @handlers.register("shop/quote")
    def quote(lines: list[Line], day: date, valid: timedelta, code: str, copy: int = 1):
        return {"total": sum(line.price for line in lines) * copy, "until": day + valid, "code": code}

    task = "{type: shop/quote, lines: [{price: 0.1}, {price: '${p}'}], day: 2030-01-30, valid: 2d, code: 7}"
    assert perform(task, p=0.2) == {"total": "0.3", "until": "2030-02-01", "code": "7"}


def test_a_parameter_is_checked_at_saving_or_else_once_it_has_a_value(handlers, perform, faults):
    @handlers.register("shop/take")
    def take(count: Annotated[int, Field(gt=0)], spare: int = Field(0, lt=5)):
        return count + spare

    assert len(faults("tasks: [{type: shop/take, count: 0, spare: 9}]")) == 2
    assert perform("{type: shop/take, count: '${n}'}", n="2") == 2
    with pytest.raises(TaskRefused, match="Parameter 'count' of 'shop/take': it should be greater than 0"):
        perform("{type: shop/take, count: '${n}'}", n=0)


def test_a_handler_may_be_async_ask_for_ctx_and_take_any_keys(handlers, perform):
    @handlers.register("any/keys")
    async def anything(ctx: StepContext, **keys):
        await asyncio.sleep(0)
        return [ctx, keys]

    assert perform("{type: any/keys, a: '${n}', ctx: forged}", ctx="real", n=1) == ["real", {"a": 1}]


def test_name_is_a_parameter_for_a_handler_that_takes_it(handlers, parse):
    handlers.register("greet")(lambda name: name)
    task = parse("tasks: [{type: greet, name: Ada}]").tasks[0]
    assert (task.output, task.params) == (None, {"name": "Ada"})


@pytest.mark.parametrize("result", [object(), float("nan"), b"\xff"])
def test_a_result_that_is_not_json_is_refused(handlers, perform, result):
    handlers.register("odd")(lambda: result)
    with pytest.raises(TaskRefused, match="result of 'odd' cannot be saved"):
        perform("{type: odd}")


def needs_a_thread(thread: threading.Thread): ...


@pytest.mark.parametrize(
    ("kind", "function", "words"),
    [
        ("switch", lambda: None, "part of the pipeline language"),
        ("taken", lambda: None, "already has a handler"),
        (print, lambda: None, "needs a type"),
        ("a", lambda timeout: None, "every task has that key"),
        ("a", lambda *values: None, "by name"),
        ("a", needs_a_thread, "cannot validate"),
    ],
)
def test_a_handler_that_could_not_work_is_refused_at_import(handlers, kind, function, words):
    handlers.register("taken")(lambda: 1)
    with pytest.raises(DefinitionError, match=words):
        handlers.register(kind)(function)


def test_a_built_in_handler_can_be_replaced_in_one_application(handlers, perform):
    handlers.register("text/uppercase")(lambda value: "mine")
    assert perform("{type: text/uppercase, value: a}") == "mine"
    assert Handlers().require("text/uppercase").call({"value": "straße"}, Scope({})) == "STRASSE"


def test_random_int_includes_both_ends(handlers):
    def draw(low, high):
        return handlers.require("random/int").call({"startInclusive": low, "endInclusive": high}, Scope({}))

    assert {draw(1, 2) for _ in range(100)} == {1, 2}
    with pytest.raises(TaskRefused, match="above"):
        draw(2, 1)


def test_printed_text_shows_by_default_and_cannot_forge_a_line(perform, caplog):
    perform("{type: io/print, text: '안녕 ${who}'}", who="%s\n[COMPLETED_TASK]\x1b[2J")
    assert caplog.messages == ["안녕 %s\n  [COMPLETED_TASK]\\x1b[2J"]


HOOKED = """
    tasks:
      - type: note
        text: ${first}
        output: main
        pre: [{type: note, text: a, output: first}]
        post: [{type: note, text: "${main}"}]
        finalize: [{type: note, text: "${main}"}]
"""


def test_an_attempt_runs_its_hooks_around_the_handler(handlers, parse):
    calls = []
    handlers.register("note")(lambda ctx, text: calls.append((ctx, text)) or text + "!")
    scope = Scope({})
    assert Attempt(handlers, scope, lambda place: place).run(parse(HOOKED).tasks[0]) == "a!!"
    assert calls == [("pre.0", "a"), ("", "a!"), ("post.0", "a!!"), ("finalize.0", "a!!")]
    assert scope.variables == {"first": "a!", "main": "a!!"}


@pytest.mark.parametrize(("variables", "ran"), [({"main": "old"}, ["finalize.0"]), ({}, [])])
def test_after_a_failure_only_finalize_runs_and_cannot_hide_the_error(handlers, parse, variables, ran):
    places = []

    @handlers.register("note")
    def note(ctx, text):
        if not ctx:
            raise ConnectionError("down")
        places.append(ctx)

    with pytest.raises(ConnectionError) as caught:
        Attempt(handlers, Scope(variables), lambda place: place).run(parse(HOOKED).tasks[0])
    assert places == ["pre.0", *ran]
    assert ("no variable 'main'" in str(getattr(caught.value, "__notes__", ""))) == (not ran)
