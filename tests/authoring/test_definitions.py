"""A wrong definition fails at import, and says what to write instead."""

import dataclasses
import functools
from contextlib import nullcontext
from datetime import timedelta

import pytest
from pydantic import BaseModel, Field, SecretStr, ValidationError

from orchestrator import Event, Flow, Limit, Retry, Signal, step
from orchestrator.errors import DefinitionError, UnknownFlow


def body(self, ctx):
    pass


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"timout": 3}, "no option 'timout'. Did you mean 'timeout'"),
        ({"timeout": 0}, "timeout must be above 0"),
        ({"timeout": "30s"}, "number of seconds or a timedelta"),
        ({"delay": -1}, "delay must be at least 0"),
        ({"delay": float("nan")}, "delay must be at least 0"),
        ({"delay": lambda: 1}, r"function of \(flow\) or \(flow, now\)"),
        ({"retry": 3}, "retry must be a Retry"),
        ({"recovery": "pouse"}, "Did you mean 'pause'"),
        ({"recovery": "pause", "retry": Retry(max_retries=2)}, "at most once"),
        ({"on_deadline": "only"}, "no deadline"),
        ({"deadline": 1, "on_deadline": "onyl"}, "Did you mean 'only'"),
        ({"deadline": 1, "on_deadline": "only"}, "branch=True"),
        ({"skip_if": True}, "function of the flow"),
        ({"wait_for": []}, "signal names"),
        ({"wait_for": 7}, "signal names"),
        ({"wait_for": ["go", Event("go")]}, "two different ways"),
        ({"queue": ""}, "queue must be text"),
        ({"limit": 3}, "limit must be a Limit"),
        ({"was": "only"}, "another step has that name"),
        ({"branch": True}, "no step to begin with"),
        ({"atomic": True}, "[Dd]jango"),
    ],
)
def test_a_wrong_step_option_is_named(flows, options, message):
    with pytest.raises(DefinitionError, match=message):

        @flows.register
        class Wrong(Flow):
            only = step(**options)(body)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Retry(max_retries=-1), "max_retries"),
        (lambda: Retry(backoff=0.5), "backoff"),
        (lambda: Retry(then="abort"), "then must be one of"),
        (lambda: Retry(on=ValueError()), "exception classes"),
        (lambda: Limit(), "needs a concurrency"),
        (lambda: Limit(rate="fast"), "10/s"),
        (lambda: Limit(concurrency=1, key="tenant"), "function of the flow"),
        (lambda: Event("paid", key="id"), "function of the flow"),
        (lambda: Signal(""), "name of a Signal"),
        (lambda: step(30), "options by name"),
    ],
)
def test_a_wrong_option_value_is_named(make, message):
    with pytest.raises(DefinitionError, match=message):
        make()


def test_a_mistyped_class_keyword_suggests_the_right_one():
    with pytest.raises(DefinitionError, match="Did you mean 'version'"):

        class Wrong(Flow, verison=2):
            pass


def test_a_mistyped_hook_suggests_the_right_one():
    with pytest.raises(AttributeError, match="Did you mean 'on_enter'"):
        step(body).on_entre  # noqa: B018


def test_a_step_must_take_the_context(flows):
    class Wrong(Flow):
        @step
        def only(self): ...

    with pytest.raises(DefinitionError, match=r"Wrong.only must take \(self, ctx\)"):
        flows.register(Wrong)


def test_a_generator_is_not_a_step(flows):
    class Wrong(Flow):
        @step
        def only(self, ctx):
            yield

    with pytest.raises(DefinitionError, match="generator"):
        flows.register(Wrong)


def test_no_name_is_used_twice(flows):
    class TwoSteps(Flow):
        @step
        def pay(self, ctx): ...
        @step
        def pay(self, ctx): ...  # noqa: F811

    class FieldAndStep(Flow):
        pay: int = 0

        @step
        def pay(self, ctx): ...  # noqa: F811

    class HookHidesStep(Flow):
        @step
        def pay(self, ctx): ...
        @pay.on_exit
        def pay(self, ctx): ...

    for cls in (TwoSteps, FieldAndStep, HookHidesStep):
        with pytest.raises(DefinitionError, match="'pay' twice"):
            flows.register(cls)


def test_a_step_has_one_hook_of_each_kind(flows):
    class Wrong(Flow):
        @step
        def pay(self, ctx): ...
        @pay.guard
        def first(self, ctx): ...
        @pay.guard
        def second(self, ctx): ...

    with pytest.raises(DefinitionError, match="two guard hooks, first and second"):
        flows.register(Wrong)


class Login(BaseModel):
    password: SecretStr


@dataclasses.dataclass
class Account:
    token: "SecretStr"


@pytest.mark.parametrize("kind", [SecretStr, SecretStr | None, list[Login], dict[str, Login | None], Account])
def test_a_secret_field_is_refused_at_any_depth(flows, kind):
    class Wrong(Flow):
        held: kind
        only = step(body)

    with pytest.raises(DefinitionError, match=r"Wrong\.held holds a secret"):
        flows.register(Wrong)


def test_an_excluded_field_is_refused(flows):
    class Wrong(Flow):
        cache: int = Field(0, exclude=True)
        only = step(body)

    with pytest.raises(DefinitionError, match=r"Wrong\.cache has an excluded field"):
        flows.register(Wrong)


def test_two_flows_cannot_share_a_name(flows):
    class One(Flow, name="orders"):
        only = step(body)

    class Other(Flow, name="orders"):
        only = step(body)

    flows.register(flows.register(One))
    with pytest.raises(DefinitionError, match="Two flows are named 'orders'"):
        flows.register(Other)


def test_an_unknown_constructor_argument_is_an_error():
    class Checkout(Flow):
        order_id: int = 0

    with pytest.raises(ValidationError, match="order"):
        Checkout(order=1)


def test_starting_an_unknown_flow_names_the_remedy(flows, h):
    @flows.register
    class Checkout(Flow):
        only = step(body)

    class Unregistered(Checkout):
        pass

    with pytest.raises(UnknownFlow, match="Did you mean 'Checkout'"):
        flows.start("Chekout")
    with pytest.raises(UnknownFlow, match=r"@flows\.register"):
        flows.start(Unregistered())


def test_a_base_class_runs_first_and_an_override_keeps_its_place(flows, h, calls):
    class Base(Flow, queue="base"):
        @step
        def first(self, ctx):
            calls.append("base first")

        @step
        def second(self, ctx):
            calls.append("second")

    @flows.register
    class Derived(Base):
        @step(delay=timedelta(seconds=1))
        def third(self, ctx):
            calls.append("third")

        @step
        def first(self, ctx):
            calls.append("derived first")

    run = h.speedrun(flows.start(Derived()).id)
    assert calls == ["derived first", "second", "third"]
    assert (run.flow, run.queue) == ("Derived", "base")


def test_overriding_a_step_with_a_plain_method_is_refused(flows):
    class Base(Flow):
        only = step(body)

    class Derived(Base):
        def only(self, ctx): ...

    with pytest.raises(DefinitionError, match="needs @step too"):
        flows.register(Derived)


GATEWAY = Limit(concurrency=3)


def test_a_shared_limit_is_named_for_its_variable_whichever_step_comes_first():
    class Paying(Flow):
        shared = step(limit=GATEWAY)(body)
        own = step(limit=Limit(concurrency=1))(body)

    assert GATEWAY.name == f"{__name__}.GATEWAY"
    assert Paying.own.options["limit"].name.endswith("Paying.own")


def test_limits_of_one_name_must_agree(flows):
    class Paying(Flow):
        charge = step(limit=Limit(concurrency=3, name="bank"))(body)
        refund = step(limit=Limit(concurrency=4, name="bank"))(body)

    with pytest.raises(DefinitionError, match="Two limits are named 'bank'"):
        flows.register(Paying)


def bare(method):
    return lambda self, ctx: method(self, ctx)


def wrapping(method):
    return functools.wraps(method)(bare(method))


@pytest.mark.parametrize("decorator", [bare, wrapping, lambda method: bare(bare(method)), staticmethod])
def test_a_step_under_another_decorator_is_not_left_out_in_silence(flows, decorator):
    class Hidden(Flow):
        @step
        def reserve(self, ctx): ...

        @decorator
        @step
        def charge(self, ctx): ...

    with pytest.raises(DefinitionError, match=r"Hidden\.charge .* Put @step first"):
        flows.register(Hidden)


@pytest.mark.parametrize(("decorator", "refused"), [(bare, True), (functools.cache, True), (wrapping, False)])
def test_nor_is_a_hook(flows, decorator, refused):
    class Hidden(Flow):
        @step
        @bare
        def charge(self, ctx): ...

        @decorator
        @charge.compensate
        def refund(self, ctx): ...

    with pytest.raises(DefinitionError, match=r"Put @charge\.compensate first") if refused else nullcontext():
        flows.register(Hidden)
        assert flows.engine.registry.named("Hidden").compensable == ["charge"]
