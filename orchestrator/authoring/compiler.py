"""Checks a `Flow` class and turns it into a `Definition`."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from orchestrator import validation
from orchestrator.authoring.bounds import Bounds
from orchestrator.authoring.definition import PIPELINE, Code, Definition, Hook, StepSpec, Timing
from orchestrator.authoring.flow import Flow
from orchestrator.authoring.options import Event, Limit, Retry, Signal
from orchestrator.authoring.result_types import ResultType
from orchestrator.authoring.state import FlowCodec, refuse_unsaved_fields
from orchestrator.authoring.steps import Mark, Step
from orchestrator.durations import seconds
from orchestrator.errors import DefinitionError, nearest
from orchestrator.redaction import is_marked_whole, marked_names
from orchestrator.validation import one_of, whole

FINALIZE = "finalize"
HANDLER_RESULTS = ("goto", "pause", "finish", "fail", "cancel")
_RESERVED = (FINALIZE, "cancel_if", "upgrade")


def compile_flow(cls: type[Flow], bounds: Callable[[], Bounds]) -> Definition:
    if not (isinstance(cls, type) and issubclass(cls, Flow)) or cls is Flow:
        raise DefinitionError(f"Only a subclass of Flow can be registered, not {cls!r}.")
    options = cls.__flow_options__
    name = validation.name(options["name"], f"The name of {cls.__name__}", DefinitionError)
    if name.startswith(PIPELINE):
        raise DefinitionError(f"Names that begin with {PIPELINE!r} are for pipelines. Give {cls.__name__} another.")
    retry = _instance(options.get("retry", Retry()), Retry, f"{name}'s retry")
    steps, marks = _members(cls, name)
    hooks = _hooks(cls, name, steps, marks)
    refuse_unsaved_fields(cls)
    sequence = [step for step in steps if not steps[step].options.get("branch")]
    if not sequence:
        raise DefinitionError(f"{name} has no step to begin with. Mark a method with @step.")
    specs: dict[str, StepSpec] = {}
    following = None
    for step in reversed(steps):
        specs[step] = _spec(f"{name}.{step}", steps[step], following, retry, hooks.get(step, []))
        following = following if specs[step].branch else step
    specs = dict(reversed(specs.items()))
    _check_links(name, steps, specs)
    _check_last_steps(name, specs, cls.__flow_result__)
    handlers = _handlers(cls, name, marks, retry, specs)
    listeners = [*specs.values(), *handlers.values()]
    if finalize := getattr(cls, FINALIZE, None):
        any_error = Retry(retry.max_retries, retry.delay, retry.backoff, retry.max_delay, retry.jitter)
        body = _method(finalize, f"{name}.{FINALIZE}")
        specs[FINALIZE] = StepSpec(FINALIZE, body, retry=any_error, results=("done", "stay", "reattempt", "pause"))
    upgrade = getattr(cls, "upgrade", None)
    if upgrade and not accepts(upgrade, 2):
        raise DefinitionError(f"{name}.upgrade must be a @classmethod that takes (cls, version, state).")
    cancel_if, queue = getattr(cls, "cancel_if", None), options.get("queue")
    version = whole(options["version"], 1, f"{name}'s version")
    return Definition(
        name=name,
        version=version,
        steps=specs,
        first=sequence[0],
        codec=FlowCodec(cls, version, bounds),
        queue=None if queue is None else validation.name(queue, f"{name}'s queue", DefinitionError),
        express=_instance(options["express"], bool, f"{name}'s express") if "express" in options else None,
        needs_hero=_instance(options.get("needs_hero", True), bool, f"{name}'s needs_hero"),
        upgrades=upgrade is not None,
        cancel_if=cancel_if and _method(cancel_if, f"{name}.cancel_if"),
        finalizer=FINALIZE if finalize else None,
        redacted=_redacted_names(cls, listeners),
        handlers=handlers,
        source=cls,
    )


def refuse_conflicting_limits(definitions: Iterable[Definition]) -> None:
    seen: dict[str | None, Limit] = {}
    for limit in (spec.limit for definition in definitions for spec in definition.steps.values() if spec.limit):
        first = seen.setdefault(limit.name, limit)
        if (first.concurrency, first.starts, first.period) != (limit.concurrency, limit.starts, limit.period):
            raise DefinitionError(
                f"Two limits are named {limit.name!r} but have different numbers. Define one and use it in each step."
            )


def _members(cls: type[Flow], flow: str) -> tuple[dict[str, Step], dict[str, list[Mark]]]:
    """The steps in order, a base class's first, and the marks of each hook and handler."""
    steps: dict[str, Step] = {}
    marks: dict[str, list[Mark]] = {}
    clashes = [name for name in _RESERVED if name in cls.model_fields]
    for base in reversed(cls.__mro__):
        clashes += vars(base).get("__clashes__", ())
        for name, member in vars(base).items():
            if isinstance(member, Step):
                steps[name] = member
                if hasattr(member.function, "hook_of"):
                    clashes.append(name)
            elif inspect.isfunction(member) and hasattr(member, "hook_of"):
                marks[name] = member.hook_of
            elif name in steps:
                raise DefinitionError(f"{flow}.{name} overrides a step, so it needs @step too.")
            elif hidden := _hidden_decorator(member):
                raise DefinitionError(f"{flow}.{name} would never run: a decorator hides it. Put @{hidden} first.")
    # Pydantic takes a method for the default of the field with its name.
    clashes += [name for name, field in cls.model_fields.items() if isinstance(field.default, Step)]
    clashes += [name for name, field in cls.model_fields.items() if hasattr(field.default, "hook_of")]
    clashes += [name for name in (*steps, *marks) if name in cls.model_fields or name in _RESERVED]
    clashes += [name for name in marks if name in steps]
    if clashes:
        raise DefinitionError(
            f"{flow} uses the name {clashes[0]!r} twice. Each field, step, hook and handler needs a name of its own, "
            f"other than {', '.join(_RESERVED)}."
        )
    return steps, marks


def _hooks(
    cls: type[Flow], flow: str, steps: dict[str, Step], marks: dict[str, list[Mark]]
) -> dict[str, list[tuple[str, Hook]]]:
    """Each step's hooks, with their kinds."""
    hooks: dict[str, list[tuple[str, Hook]]] = {}
    for name, attached in marks.items():
        for step, kind, options in attached:
            if step is None:
                continue
            if step.name not in steps:
                raise DefinitionError(f"{flow}.{name} is a hook of {step.name!r}, which is not a step of {flow}.")
            hook = Hook(name, _method(getattr(cls, name), f"{flow}.{name}"), **options)
            hooks.setdefault(step.name, []).append((kind, hook))
    return hooks


def _handlers(
    cls: type[Flow], flow: str, marks: dict[str, list[Mark]], retry: Retry, specs: dict[str, StepSpec]
) -> dict[str, StepSpec]:
    """The handlers, by the name of each signal and event that they take."""
    waiting = {wait.name: step for step, spec in specs.items() for wait in spec.waits}
    handlers: dict[str, StepSpec] = {}
    for name, attached in marks.items():
        for given in (mark.options for mark in attached if mark.step is None):
            where, method = f"{flow}.{name}", getattr(cls, name)
            spec = StepSpec(
                name=validation.name(name, f"The name of {where}", DefinitionError),
                body=_method(method, where),
                timeout=_timeout(given.get("timeout"), where),
                retry=_instance(given.get("retry", retry), Retry, f"{where}'s retry"),
                waits=_waits(given["sources"], where),
                atomic=_atomic(given.get("atomic", False), method, where),
                results=HANDLER_RESULTS,
            )
            for source in spec.waits:
                if source.name in waiting:
                    raise DefinitionError(
                        f"{where} handles {source.name!r}, and {waiting[source.name]} waits for it. A name is for a "
                        "handler or for wait_for, never both: let the handler go to a step, or use two names."
                    )
                if _differ(next(wait for wait in spec.waits if wait.name == source.name), source):
                    raise DefinitionError(f"{where} handles {source.name!r} in two different ways. Keep one.")
                if handlers.setdefault(source.name, spec) is not spec:
                    both = f"{handlers[source.name].name} and {name}"
                    raise DefinitionError(f"{flow} has two handlers for {source.name!r}, {both}. Keep one.")
    return handlers


def _hidden_decorator(member: object, depth: int = 8) -> str | None:
    """The decorator of a step or hook that another has been put around, with or without `functools.wraps`."""
    if isinstance(member, Step):
        return "step"
    if inspect.isfunction(member) and hasattr(member, "hook_of"):
        return str(member.hook_of[0].decorator)
    inner = [member.__wrapped__] if isinstance(member, staticmethod | classmethod) else []
    inner += [inspect.getattr_static(member, "__wrapped__", None)]
    if inspect.isfunction(member):
        for cell in member.__closure__ or ():
            with contextlib.suppress(ValueError):  # a variable that has no value yet
                inner.append(cell.cell_contents)
    found = (_hidden_decorator(each, depth - 1) for each in inner if depth and callable(each))
    return next(filter(None, found), None)


def _spec(where: str, step: Step, following: str | None, retry: Retry, attached: list[tuple[str, Hook]]) -> StepSpec:
    given: dict[str, Any] = {name: value for name, value in step.options.items() if value is not None}
    hooks: dict[str, Hook] = {}
    for kind, hook in attached:
        if kind != "after" and hooks.setdefault(kind, hook) is not hook:
            raise DefinitionError(f"{where} has two {kind} hooks, {hooks[kind].name} and {hook.name}. Keep one.")
    one_of(given.get("recovery", "rerun"), ("rerun", "pause"), f"{where}'s recovery")
    at_most_once = given.get("recovery") == "pause"
    retry = _instance(given.get("retry", retry), Retry, f"{where}'s retry")
    if at_most_once and "retry" in given and (retry.max_retries or retry.then != "pause"):
        raise DefinitionError(f'{where} has recovery="pause", so it runs at most once. Remove its retry.')
    if "on_deadline" in given and "deadline" not in given:
        raise DefinitionError(f"{where} has on_deadline but no deadline.")
    if "skip_if" in given and not _is_plain_function(given["skip_if"], 1):
        raise DefinitionError(f"{where}'s skip_if must be a plain function of the flow: skip_if=lambda flow: ...")
    target = given.get("on_deadline")
    return StepSpec(
        name=validation.name(step.name, f"The name of {where}", DefinitionError),
        body=_method(step.function, where),
        next=following,
        delay=_timing(given.get("delay", 0), f"{where}'s delay"),
        timeout=_timeout(given.get("timeout"), where),
        retry=retry,
        queue=validation.name(given["queue"], f"{where}'s queue", DefinitionError) if "queue" in given else None,
        skip_if=given.get("skip_if"),
        waits=_waits(given["wait_for"], where) if "wait_for" in given else (),
        deadline=_timing(given["deadline"], f"{where}'s deadline") if "deadline" in given else None,
        on_deadline=target.name if isinstance(target, Step) else target,
        branch=_instance(given.get("branch", False), bool, f"{where}'s branch"),
        at_most_once=at_most_once,
        limit=_instance(given["limit"], Limit, f"{where}'s limit") if "limit" in given else None,
        atomic=_atomic(given.get("atomic", False), step.function, where),
        was=[validation.name(name, f"{where}'s was", DefinitionError) for name in _several(given.get("was", ()))],
        hooks=hooks,
        reminders=sorted((hook for kind, hook in attached if kind == "after"), key=lambda hook: hook.after),
    )


def _check_links(flow: str, steps: dict[str, Step], specs: dict[str, StepSpec]) -> None:
    taken = set(specs)
    awaited: dict[str, Signal | Event] = {}
    for name, spec in specs.items():
        target = spec.on_deadline
        if target is not None and target not in steps:
            raise DefinitionError(f"{flow}.{name}'s on_deadline names no step: {target!r}.{nearest(target, steps)}")
        if target is not None and "branch" not in steps[target].options:
            raise DefinitionError(
                f"{flow}.{target} is the on_deadline of {name}. Give it branch=True if only the deadline leads "
                "there, or branch=False if the flow also passes through it."
            )
        for former in spec.was:
            if former in taken:
                raise DefinitionError(f"{flow}.{name} says that it was {former!r}, but another step has that name.")
            taken.add(former)
        for wait in spec.waits:
            if _differ(awaited.setdefault(wait.name, wait), wait):
                raise DefinitionError(
                    f"{flow} waits for {wait.name!r} in two different ways. Declare it once and use it in each step."
                )


def _check_last_steps(flow: str, specs: dict[str, StepSpec], result: ResultType | None) -> None:
    if result is None or result.allows_none:
        return
    for name, spec in specs.items():
        if spec.next is None and spec.retry.then == "skip":
            raise DefinitionError(
                f'{flow}.{name} has then="skip" and no step after it, so a run could finish without its '
                f"{result.name}. Add a step that gives ctx.finish one."
            )


def _differ(first: Signal | Event, other: Signal | Event) -> bool:
    """True if these two of one name cannot both be meant. Events may differ in their keys and models."""
    return type(first) is not type(other) or (isinstance(other, Signal) and first != other)


def _timeout(value: Any, where: str) -> float | None:
    return None if value is None else seconds(value, f"{where}'s timeout", DefinitionError, positive=True)


def _atomic(value: Any, function: Any, where: str) -> bool:
    if _instance(value, bool, f"{where}'s atomic") and inspect.iscoroutinefunction(function):
        raise DefinitionError(f"{where} cannot be both atomic and async: Django has no async transactions.")
    return bool(value)


def _several(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple | set | frozenset) else [value]


def _waits(value: Any, where: str) -> list[Signal | Event]:
    waits = [Signal(item) if isinstance(item, str) else item for item in _several(value)]
    if not waits or not all(isinstance(wait, Signal | Event) for wait in waits):
        raise DefinitionError(f"{where}'s wait_for takes signal names, Signal(...) or Event(...), not {value!r}.")
    return waits


def _timing(value: Any, what: str) -> Timing:
    if not callable(value):
        return seconds(value, what, DefinitionError)
    if _is_plain_function(value, 1):
        return lambda state, now: value(state)
    if not _is_plain_function(value, 2):
        raise DefinitionError(f"{what} must be a duration, or a plain function of (flow) or (flow, now).")
    timing: Timing = value
    return timing


def _method(function: Any, where: str) -> Code:
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise DefinitionError(f"{where} is a generator, so its body would never run. Use return, not yield.")
    if not accepts(function, 2):
        raise DefinitionError(f"{where} must take (self, ctx).")
    code: Code = function
    return code


def _is_plain_function(function: Any, count: int) -> bool:
    return accepts(function, count) and not inspect.iscoroutinefunction(function)


def accepts(function: Any, count: int) -> bool:
    try:
        inspect.signature(function).bind(*[None] * count)
    except TypeError:
        return False
    except ValueError:  # a built-in without a signature
        return True
    return True


def _instance(value: Any, kind: type, what: str) -> Any:
    if not isinstance(value, kind):
        raise DefinitionError(f"{what} must be a {kind.__name__}, not {value!r}.")
    return value


def _redacted_names(cls: type[Flow], listeners: Sequence[StepSpec]) -> frozenset[str]:
    """Those of the marked fields, and of the signals and events whose payload is marked as a whole."""
    waits = [wait for spec in listeners for wait in spec.waits]
    result = cls.__flow_result__.kind if cls.__flow_result__ else None
    of_fields = marked_names([cls, result, *(wait.model for wait in waits)])
    return frozenset({*of_fields, *(wait.name for wait in waits if is_marked_whole(wait.model))})
