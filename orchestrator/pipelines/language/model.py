"""The pipeline language. `parse_pipeline` makes these models, and the JSON Schema is generated from them.

Values stay as they were written, expressions and all, until a `Scope` renders them.
"""

from __future__ import annotations

from collections.abc import Mapping
from datetime import timedelta
from functools import cache
from typing import Annotated, Any, ClassVar, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Discriminator,
    Field,
    PlainValidator,
    Tag,
    ValidationInfo,
    WithJsonSchema,
    model_validator,
)
from pydantic.alias_generators import to_camel
from pydantic.json_schema import SkipJsonSchema

from orchestrator import durations
from orchestrator.pipelines.expressions.evaluation import Scope
from orchestrator.pipelines.expressions.syntax import variables_in
from orchestrator.pipelines.language import fields
from orchestrator.pipelines.language.fields import Count, Duration, Fixed, Name, Text, evaluated, now_or_later
from orchestrator.pipelines.language.inputs import SPELLINGS, InputType, bind_inputs, input_type
from orchestrator.pipelines.values import as_text, same

STAGES = ("pre", "tasks", "post", "finalize")
_INPUT_TYPES = [spelling for name in SPELLINGS for spelling in (name, name.title(), name.upper())]


class Node(BaseModel):
    """A mapping in a pipeline's text."""

    model_config = ConfigDict(
        alias_generator=to_camel, extra="forbid", frozen=True, use_attribute_docstrings=True, defer_build=True
    )

    evaluates: ClassVar[tuple[str, ...]] = ()
    one_of: ClassVar[tuple[str, ...]] = ()

    @model_validator(mode="before")
    @classmethod
    def _inspect(cls, written: Any, info: ValidationInfo) -> Any:
        # The context notes faults instead of raising them, which would hide those of the members.
        return info.context(cls, written) if info.context and isinstance(written, dict) else written


@cache
def keys_of(model: type[Node]) -> tuple[str, ...]:
    """The keys that a mapping of this kind may have, as they are written."""
    return tuple(field.alias or name for name, field in model.model_fields.items() if name != "params")


class Input(Node):
    """A value that the caller gives when a job starts."""

    evaluates = ("default",)

    name: Name
    type: Annotated[InputType | None, PlainValidator(input_type), WithJsonSchema({"enum": _INPUT_TYPES})] = None
    label: Text | None = None
    required: bool = False
    secret: bool = False
    """Whether its value is masked in the console, the HTTP API, the command line, errors and logs."""
    default: Any = None


class Output(Node):
    """One entry of the job's result."""

    evaluates = ("value",)

    name: Fixed
    value: Any


class BaseTask(Node):
    """What every task has."""

    evaluates: ClassVar[tuple[str, ...]] = ("label",)

    type: str
    label: Text | None = None
    """What the history calls the task."""
    output: Name | None = None
    """The variable that gets the task's result."""


class InlineTask(BaseTask):
    """A handler in a task's `pre`, `post` or `finalize`. It runs within that task's attempt."""

    params: SkipJsonSchema[dict[str, Any]] = {}


class StepTask(BaseTask):
    """A task that is a checkpointed step."""

    timeout: Annotated[Duration, AfterValidator(fields.not_zero)] | None = None
    """The longest that one attempt, or a wait for a signal, may take."""
    retry: Count | None = None
    """How many times to try again. The default is the pipeline's."""
    retry_delay: Duration = Field(default_factory=lambda: timedelta(seconds=1))
    """The wait before the first retry: 1s unless given."""
    retry_delay_factor: Annotated[float, Field(ge=1, le=1000)] = 1
    """Each later wait is this many times the one before."""
    node: Fixed | None = None
    """The Celery queue."""
    pre: tuple[InlineTask, ...] = ()
    post: tuple[InlineTask, ...] = ()
    finalize: tuple[InlineTask, ...] = ()

    @property
    def calls(self) -> list[HandlerTask | InlineTask]:
        """The handlers that its step calls: its own, if it has one, and its hooks."""
        own = [self] if isinstance(self, HandlerTask) else []
        return [*own, *self.pre, *self.post, *self.finalize]


class HandlerTask(StepTask):
    """Calls a registered function. `params` holds the keys that are not task keys."""

    params: SkipJsonSchema[dict[str, Any]] = {}


class Branch(Node):
    """What a `switch` may choose: `tasks` to run or, where there are none, a `value` to give."""

    evaluates: ClassVar[tuple[str, ...]] = ("value",)
    one_of = ("tasks", "value")

    tasks: tuple[Task, ...] = ()
    value: Any = None


class Case(Branch):
    """The branch that is taken when the expression equals `key`."""

    evaluates = ("key", "value")

    key: Any


def _default_form(written: Any) -> str:
    if not isinstance(written, list | tuple):
        return "<branch>"
    first = written[0] if written else None
    is_branch = isinstance(first, dict) and "type" not in first and ("tasks" in first or "value" in first)
    return "<branches>" if is_branch else "<tasks>"


class Switch(StepTask):
    """Takes the first case whose key equals `expression`, or else `default`."""

    evaluates = ("label", "expression")

    type: Literal["switch"]
    expression: Any
    cases: tuple[Case, ...]
    default: (
        Annotated[
            Annotated[Branch, Tag("<branch>")]
            | Annotated[tuple[Branch], Tag("<branches>")]
            | Annotated[tuple[Task, ...], Tag("<tasks>")],
            Discriminator(_default_form),
        ]
        | None
    ) = None

    @property
    def branches(self) -> tuple[Branch, ...]:
        """The cases, then the default if there is one, in whichever form it was written."""
        default = self.default
        if not default:
            return self.cases
        if isinstance(default, Branch):
            return (*self.cases, default)
        first = default[0]
        return (*self.cases, first if isinstance(first, Branch) else Branch.model_construct(tasks=default))

    def choose(self, scope: Scope) -> int | None:
        """The index in `branches` of the one to take, if any."""
        value = scope.render(self.expression)
        for index, case in enumerate(self.cases):
            if same(value, scope.render(case.key)):
                return index
        return len(self.cases) if self.default else None


class Each(StepTask):
    """Runs `iteratee` for every item, in parallel. `map` also gives the results, in order."""

    evaluates = ("label", "list")

    type: Literal["each", "map"]
    items: Annotated[Any, *now_or_later(fields.a_list, {"type": "array"})] = Field(alias="list")
    iteratee: Task
    item_var: Name = "item"
    item_index: Name = "itemIndex"
    limit: Annotated[int, Field(ge=1, le=1_000_000), fields.WHOLE] | None = None
    """How many items may be in progress at once."""

    def bindings(self, scope: Scope) -> list[dict[str, Any]]:
        """For each item, the variables that its iteratee gets on top of the job's."""
        items = evaluated("list", fields.a_list, self.items, scope)
        return [{self.item_var: item, self.item_index: index} for index, item in enumerate(items)]


class Parallel(StepTask):
    """Runs its tasks at the same time."""

    type: Literal["parallel"]
    tasks: Tasks


class Fork(StepTask):
    """Runs its branches at the same time, and the tasks of each in order."""

    type: Literal["fork"]
    branches: Annotated[tuple[Tasks, ...], *fields.NOT_EMPTY]


class Race(StepTask):
    """Runs its branches at the same time, until the first has finished. The others are then cancelled."""

    type: Literal["race"]
    branches: Annotated[tuple[Tasks, ...], *fields.NOT_EMPTY]
    winners: Annotated[int, Field(ge=1, le=1_000_000), fields.WHOLE] | None = None
    """How many must finish. If this is given, the result is a list."""


class Cancellable(StepTask):
    """Runs its tasks in order, and cancels them if the event is published."""

    evaluates = ("label", "key")

    type: Literal["cancellable"]
    event: Fixed
    key: Annotated[Text, *fields.NOT_BLANK] | None = None
    """Only an event that is published with this key counts."""
    then: Literal["cancel", "continue"] = "cancel"
    """Whether the event cancels the job too, or the job goes on with the next task."""
    tasks: Tasks

    def event_key(self, scope: Scope) -> str | None:
        """The key to listen for, if it has one."""
        return None if self.key is None else evaluated("key", fields.event_key, self.key, scope)


class Subflow(StepTask):
    """Runs another pipeline, or a Python flow that the application has allowed, and gives its outputs."""

    evaluates = ("label", "pipelineId", "inputs")

    type: Literal["subflow"]
    pipeline_id: Annotated[Text, *fields.NOT_BLANK]
    inputs: Annotated[Any, *now_or_later(fields.named_values, {"type": ["object", "array"]})] = {}

    def target(self, scope: Scope) -> tuple[str, dict[str, Any]]:
        """The id of what to run, and its inputs."""
        inputs = evaluated("inputs", fields.named_values, self.inputs, scope)
        return as_text(scope.render(self.pipeline_id)), inputs


class SignalWait(StepTask):
    """Waits for a signal, for at most `timeout`, and gives its payload."""

    type: Literal["signal/wait"]
    signal: Fixed


class Sleep(StepTask):
    """Waits without holding a worker."""

    evaluates = ("label", "millis", "duration")
    one_of = ("millis", "duration")

    type: Literal["time/sleep"]
    millis: Annotated[Any, *now_or_later(fields.milliseconds, {"type": "number", "minimum": 0})] = None
    duration: Annotated[Any, *now_or_later(durations.parse, fields.DURATION_SCHEMA)] = None

    def length(self, scope: Scope) -> timedelta:
        """How long to wait."""
        if self.millis is not None:
            return evaluated("millis", fields.milliseconds, self.millis, scope)
        return evaluated("duration", durations.parse, self.duration, scope)


class CeleryTask(StepTask):
    """Runs one of the Celery tasks that the application has allowed, and gives its result."""

    evaluates = ("label", "args", "kwargs")

    type: Literal["celery/task"]
    task: Fixed
    args: Annotated[Any, *now_or_later(fields.a_list, {"type": "array"})] = []
    kwargs: Annotated[Any, *now_or_later(fields.named_values, {"type": "object"})] = {}

    def arguments(self, scope: Scope) -> tuple[list[Any], dict[str, Any]]:
        """The task's `args` and `kwargs`."""
        args = evaluated("args", fields.a_list, self.args, scope)
        return args, evaluated("kwargs", fields.named_values, self.kwargs, scope)


ENGINE_TASKS: dict[str, type[StepTask]] = {
    "switch": Switch,
    "each": Each,
    "map": Each,
    "parallel": Parallel,
    "fork": Fork,
    "race": Race,
    "cancellable": Cancellable,
    "subflow": Subflow,
    "signal/wait": SignalWait,
    "time/sleep": Sleep,
    "celery/task": CeleryTask,
}


def _task_form(written: Any) -> str:
    kind = written.get("type") if isinstance(written, dict) else None
    return f"<{ENGINE_TASKS.get(str(kind), HandlerTask).__name__}>"


Task = Annotated[
    Annotated[HandlerTask, Tag("<HandlerTask>")]
    | Annotated[Switch, Tag("<Switch>")]
    | Annotated[Each, Tag("<Each>")]
    | Annotated[Parallel, Tag("<Parallel>")]
    | Annotated[Fork, Tag("<Fork>")]
    | Annotated[Race, Tag("<Race>")]
    | Annotated[Cancellable, Tag("<Cancellable>")]
    | Annotated[Subflow, Tag("<Subflow>")]
    | Annotated[SignalWait, Tag("<SignalWait>")]
    | Annotated[Sleep, Tag("<Sleep>")]
    | Annotated[CeleryTask, Tag("<CeleryTask>")],
    Discriminator(_task_form),
]
Tasks = Annotated[tuple[Task, ...], *fields.NOT_EMPTY]


class Pipeline(Node):
    """A flow written in YAML: `pre`, `tasks`, `post` after success, and `finalize` after any ending."""

    label: Text | None = None
    inputs: tuple[Input, ...] = ()
    pre: tuple[Task, ...] = ()
    tasks: Tasks
    post: tuple[Task, ...] = ()
    finalize: tuple[Task, ...] = ()
    outputs: tuple[Output, ...] = ()
    retry: Count = 1
    """How many times to try a failed task again, unless the task says otherwise."""

    def bind(self, given: Mapping[str, Any], scope: Scope | None = None) -> dict[str, Any]:
        """A job's first variables, or `InvalidInput` naming each input that is missing or wrong."""
        scope = scope or Scope({})
        bind_inputs(self.inputs, given, scope, lambda: variables_in(self))
        return dict(scope.variables)

    def result(self, scope: Scope) -> dict[str, Any]:
        """The outputs, by name."""
        return dict(scope.render({output.name: output.value for output in self.outputs}))


# Now rather than on first use, when a second thread could see the model half built.
Pipeline.model_rebuild()
