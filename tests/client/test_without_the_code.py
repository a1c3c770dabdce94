"""A process that has only what workers have stored about their flows."""

import json
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from typing import Annotated, Literal
from uuid import UUID, uuid4
from zoneinfo import ZoneInfo

import pytest
from celery import Celery
from click.testing import CliRunner
from pydantic import AfterValidator, BaseModel, Field

from orchestrator import Event, Flow, Orchestrator, Redacted, Signal, on, step
from orchestrator.cli import main
from orchestrator.display.graph import graph_of
from orchestrator.errors import InvalidInput, StateError, UnknownFlow, UnknownSignal
from orchestrator.maintenance.describing import Describer
from orchestrator.runtime import described_flows, erasure
from tests.web.console.reader import Reader

PARIS = datetime(2030, 3, 30, 12, tzinfo=ZoneInfo("Europe/Paris"))


class Card(BaseModel):
    kind: Literal["card"] = "card"
    number: Annotated[str, Redacted]


class Cash(BaseModel):
    kind: Literal["cash"] = "cash"
    amount: Decimal


class Verdict(BaseModel):
    ok: bool
    signed_on: date | None = Field(None, alias="signedOn")


class Doc(Flow):
    title: Annotated[str, AfterValidator(str.title)]
    pages: int = Field(1, gt=0)
    due: datetime | None = None
    ref: UUID | None = None
    paid_by: Card | Cash | None = None
    raw: bytes = b""

    @step(wait_for=[Signal("approval", Verdict), Event("signed", Verdict, key=lambda flow: flow.title)])
    def review(self, ctx):
        if not ctx.signal.payload.ok:
            return ctx.goto("reject")
        return None

    @step(delay=lambda flow: 0)
    def file(self, ctx):
        return ctx.finish([self.title, self.pages, self.due and str(self.due.tzinfo), self.raw.hex()])

    @step(branch=True)
    def reject(self, ctx):
        return ctx.fail("No.")

    @on(Signal("recount", int))
    def recount(self, ctx):
        self.pages = ctx.signal.payload


def beside(flows):
    """Another process on the harness's database and queue, as a context manager."""
    other = Orchestrator(Celery(broker="memory://", set_as_current=False), "sqlite:///unused.db")
    return other, other.engine.use(flows.engine.environment, flows.engine.database)


@pytest.fixture
def web(app, flows, h, monkeypatch):
    monkeypatch.setattr(described_flows, "_TRUSTED_FOR", 0)
    app.conf.task_routes = {"Doc.review": {"queue": "desk"}}
    flows.register(Doc)
    Describer(flows.engine).store()
    other, using = beside(flows)
    with using:
        yield other


def test_it_starts_signals_and_reads_a_run(web, h):
    state = {"title": "terms", "due": PARIS, "ref": uuid4(), "paid_by": Cash(amount=Decimal("1.10")), "raw": b"\xff"}
    run = web.start("Doc", state=state)
    assert (run.queue, web.start("Doc", state={"title": ""}, queue="mine").queue) == ("desk", "mine")
    web.signal(run.id, "approval", Verdict(ok=True, signedOn=date(2030, 1, 1)))
    h.drain()
    assert web.result(run.id) == ["Terms", 1, "Europe/Paris", "ff"]
    assert web.engine.registry.find(run) is None


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({}, "title: Field required."),
        ({"title": "a", "pagse": 1}, "pagse: Extra inputs are not permitted. Did you mean 'pages'?"),
        ({"title": "a", "pages": "private"}, "pages: Input should be a valid integer."),
        ({"title": "a", "pages": 0}, "pages: Input should be greater than 0."),
        ({"title": "a", "due": "2030-02-30T09:00Z"}, "due: Input should be a valid date-time."),
        ({"title": "a", "ref": "private"}, "ref: Input should be a valid uuid."),
        ({"title": "a", "paid_by": {"kind": "cash"}}, "paid_by.amount: Field required."),
    ],
)
def test_a_wrong_state_is_refused_at_the_call(web, state, message):
    with pytest.raises(StateError) as raised:
        web.start("Doc", state=state)
    assert str(raised.value) == f"The state of Doc is not valid. {message}"
    assert web.runs() == []


def test_wrong_names_and_payloads_are_refused(web, h):
    with pytest.raises(UnknownFlow, match="Did you mean 'Doc'"):
        web.start("Docs")
    with pytest.raises(StateError, match="cannot be saved as JSON"):
        web.start("Doc", state={"title": object()})
    run = web.start("Doc", state={"title": "a"})
    with pytest.raises(UnknownSignal, match="Did you mean 'approval'"):
        web.signal(run.id, "aproval")
    with pytest.raises(StateError, match="ok: Field required"):
        web.signal(run.id, "approval", {})

    web.publish("signed", {"ok": True, "signedOn": "2030-01-01"}, key="A")
    h.drain()
    assert web.get(run.id).status == "finished"


def test_a_wrong_event_is_refused(web):
    with pytest.raises(StateError, match="ok: Input should be a valid boolean"):
        web.publish("signed", {"ok": "perhaps"}, key="A")
    with pytest.raises(InvalidInput, match="without key="):
        web.publish("signed", {"ok": True})


def test_it_reaches_handlers_and_patches_a_state(web, h):
    run = web.start("Doc", state={"title": "a"})
    h.drain()
    assert web.get(run.id).state["pages"] == 1
    with pytest.raises(StateError, match="valid integer"):
        web.signal(run.id, "recount", "many")
    with pytest.raises(StateError, match="due: Input should be a valid date-time"):
        web.patch(run.id, {"due": "soon"})
    web.patch(run.id, {"due": PARIS})
    web.signal(run.id, "recount", 5)
    web.signal(run.id, "approval", {"ok": True})
    h.drain()
    assert web.result(run.id)[1:3] == [5, "Europe/Paris"]


def test_it_restarts_and_resumes_at_a_step_and_masks(web, h):
    run = web.start("Doc", state={"title": "a", "paid_by": {"number": "4242-4242"}})
    assert "4242-4242" not in run.masked().model_dump_json()
    web.signal(run.id, "approval", {"ok": False})
    h.drain()
    again = web.restart(run.id, "review")
    h.drain()
    web.pause(again.id)
    web.resume(again.id, "file")
    h.drain()
    assert web.result(again.id)[0] == "A"
    assert "4242-4242" not in web.get(again.id).masked().model_dump_json()


def test_it_follows_a_deploy_and_its_rollback(flows, web, h):
    newer, using = beside(flows)

    @newer.register
    class Doc2(Doc, name="Doc", version=2): ...

    with using:
        Describer(newer.engine).store()
    versions = []
    for _ in range(4):
        h.jump(15)
        Describer(flows.engine).store()
        versions.append(web.engine.registry.named("Doc").version)
    assert versions == [2, 2, 2, 1]


def test_a_type_without_a_schema_leaves_the_other_fields_checked(flows, web):
    @flows.register
    class Odd(Flow):
        kind: type[int] | None = None
        size: int = 0

        @step
        def work(self, ctx): ...

    Describer(flows.engine).store()
    with pytest.raises(StateError, match="size: Input should be a valid integer"):
        web.start("Odd", state={"size": []})


def test_it_lists_the_schedules_that_workers_have(flows, web, h):
    times = {
        "paris": {"cron": "0 9 * * *", "timezone": "Europe/Paris"},
        "offset": {"cron": "0 9 * * *", "timezone": timezone(timedelta(hours=2))},
        "hourly": {"every": 3600},
        "once": {"at": datetime(2031, 1, 1, tzinfo=UTC)},
    }
    for name, when in sorted(times.items()):
        flows.schedule(lambda: Doc(title="a"), name=name, **when)
    h.drain()
    Describer(flows.engine).store()
    assert web.dump()["schedules"] == flows.dump()["schedules"]
    assert web.dump()["flows"] == flows.dump()["flows"]

    del flows.engine.schedules["paris"]
    h.jump(60)
    Describer(flows.engine).store()
    assert [each["name"] for each in web.dump()["schedules"]] == ["hourly", "offset", "once"]


def test_the_command_line_and_the_console_need_no_code(flows, web, h):
    def cli(*arguments):
        done = CliRunner().invoke(main, arguments, obj=web, catch_exceptions=False)
        assert done.exit_code == 0, done.output
        return done.stdout

    assert graph_of(web.engine.registry.named("Doc")) == graph_of(flows.engine.registry.named("Doc"))
    assert "waits for approval or signed" in cli("graph", "Doc")
    run_id = json.loads(cli("start", "Doc", "title=12", "pages=2", "--json"))["id"]
    h.drain()
    with Reader(web) as console:
        assert 'name="field.ok"' in console.read(f"/runs/{run_id}")
        assert "reject" in console.read("/flows/Doc")
    cli("signal", run_id, "approval", "ok=true")
    h.drain()
    assert web.result(run_id)[:2] == ["12", 2]


def test_the_events_of_an_erased_run_wait_for_a_worker_if_another_run_may_be_owed_them(flows, web, h, rows):
    run = web.start("Doc", state={"title": "a"})
    web.start("Doc", state={"title": "b"})
    web.publish("signed", {"ok": True}, key="A")
    h.drain()
    assert (web.erase(run.id), rows("events")) == (1, 1)
    assert erasure.complete_abandoned(flows.engine)
    assert rows("events") == 0


def test_a_field_that_was_marked_after_the_run_began_is_masked(flows, h):
    def deploy(kind):
        flows.engine.registry.flows.pop("Payout", None)

        @flows.register
        class Payout(Flow):
            iban: kind

            @step
            def pay(self, ctx): ...

        return Payout

    run = flows.start(deploy(str)(iban="DE02120300"))
    deploy(Annotated[str, Redacted])
    Describer(flows.engine).store()
    other, in_use = beside(flows)
    with in_use:
        assert other.get(run.id).masked().state == other.runs()[0].masked().state == {"iban": "[redacted]"}
