"""The requests and replies of `/api/v1/runs`, as the OpenAPI document describes them."""

from typing import Annotated, Any

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field

from orchestrator.async_calls import OnDuplicate
from orchestrator.client import asking
from orchestrator.maintenance.repair import LISTED_RUNS
from orchestrator.snapshots import Run
from orchestrator_stores.enums import Status

Visit = Annotated[int, Field(ge=1, lt=2**31)]
Seconds = Annotated[float, Field(ge=0, strict=True)]

LONGEST_ASK = 60


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)


class Start(Body):
    flow: str
    """A Python flow's name, or `pipeline:<id>`."""
    state: dict[str, Any] = {}
    """The flow's fields, or the pipeline's inputs."""
    key: str | int | None = None
    hero: tuple[str, str | int] | None = None
    on_duplicate: OnDuplicate = "reject"
    dedupe: str | int | None = None
    """A second start of this flow with the same value returns the first run, even after that has ended."""
    context: dict[str, Any] | None = None
    delay: Seconds | None = None
    """In seconds."""
    debounce: Seconds | None = None
    """Starts with one hero or key make one run, which begins once they have stopped for this many seconds."""
    max_wait: Seconds | None = None
    """A debounced run begins at most this many seconds after its first start."""
    queue: str | None = None
    priority: Annotated[int, Field(ge=0, le=255)] | None = None
    fair_key: str | int | None = None
    """Runs that wait on one queue take turns by this key, such as a tenant."""


class Signalling(Body):
    name: str
    payload: Any = None
    dedupe: str | int | None = None
    visit: Visit | None = None


class Asking(Body):
    name: str
    payload: Any = None
    dedupe: str | int | None = None
    """Asking again with the same value sends nothing, and gives the same answer."""
    timeout: Annotated[Seconds, Field(le=LONGEST_ASK)] = asking.TIMEOUT
    """In seconds."""


class Publishing(Body):
    name: str
    payload: Any = None
    key: str | int | None = None
    dedupe: str | int | None = None


class Pausing(Body):
    reason: str | None = None


class Cancelling(Pausing):
    force: bool = False


class AtStep(Body):
    step: str | None = None


class Skipping(Body):
    visit: Visit | None = None


class Patching(Body):
    changes: dict[str, Any]
    """Fields of the flow, and their new values."""


class Waking(Body):
    """At least one filter is needed."""

    flow: str | None = None
    step: str | None = None
    error: str | None = None
    key: str | int | None = None
    hero: tuple[str, str | int] | None = None
    parent: str | None = None
    since: AwareDatetime | None = None
    dry_run: bool = False


class Erasing(Body):
    """Name the runs either by `id`, or by `hero` or `key`."""

    id: str | None = None
    hero: tuple[str, str | int] | None = None
    key: str | int | None = None
    dry_run: bool = False
    force: bool = False
    """Erase live runs too, without their hooks or compensations."""


class Repairing(Body):
    """`limit` shortens the lists of single runs, and null lists them all. `causes` always counts every run."""

    dry_run: bool = False
    limit: Annotated[int, Field(ge=0, lt=2**31)] | None = LISTED_RUNS


class Sent(BaseModel):
    """`accepted` is false for a `dedupe` that has been sent before."""

    accepted: bool


class Answer(BaseModel):
    """`reply` is null if the handler or step gave none."""

    reply: Any


class Woken(BaseModel):
    """Unless it was a dry run, each id of `matched` is in `done`, or in `refused` with the reason."""

    dry_run: bool
    matched: list[str]
    done: list[str]
    refused: dict[str, str]


class Erased(BaseModel):
    dry_run: bool
    runs: int


class Runs(BaseModel):
    """`next` is the `after` of the next page, if there may be one."""

    runs: list[Run]
    next: str | None


class Search(Body):
    flow: str | None = None
    status: list[Status] = []
    step: str | None = None
    error: str | None = None
    key: str | None = None
    parent: str | None = None
    hero_type: str | None = None
    hero_id: str | None = None
    since: AwareDatetime | None = None
    limit: int = Field(100, ge=1, le=1000)
    after: str | None = None
