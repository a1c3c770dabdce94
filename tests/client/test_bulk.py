"""`flows.bulk` and `flows.count`."""

from types import SimpleNamespace

import pytest

from orchestrator import Flow, Retry, step
from orchestrator.client import bulk_actions
from orchestrator.errors import InvalidInput


@pytest.fixture
def shop(flows):
    """An order's `charge` does what its `fault` says until the shop is `fixed`; then it waits to be shipped."""

    class Shop:
        fixed, charged = False, []

        @flows.register
        class Order(Flow, retry=Retry(max_retries=0)):
            fault: str | None = None

            @step
            def charge(self, ctx):
                if self.fault == "spawn":
                    return ctx.spawn([Shop.Order(fault="fail")], on_error="collect")
                if self.fault == "fail" and not Shop.fixed:
                    return ctx.fail()
                if self.fault and not Shop.fixed:
                    raise {"key": KeyError, "net": ConnectionError}[self.fault]
                Shop.charged.append(ctx.run_id)

            @step(wait_for="shipped")
            def ship(self, ctx): ...

        def start(self, harness, *faults):
            runs = [flows.start(self.Order(fault=fault)).id for fault in faults]
            harness.drain()
            Shop.fixed, Shop.charged = True, []
            return runs

    return Shop()


def places(flows, runs):
    return [f"{run.status} {run.step}" for run in map(flows.get, runs)]


def test_count_groups_runs_with_the_largest_group_first(flows, each, shop):
    shop.start(each, "net", "key", "net", None, None, None)

    assert flows.count(["step", "error"]) == [
        {"step": "ship", "error": None, "count": 3},
        {"step": "charge", "error": "ConnectionError", "count": 2},
        {"step": "charge", "error": "KeyError", "count": 1},
    ]
    assert flows.count(status="paused") == [{"count": 3}]


def test_resume_takes_the_matching_paused_runs_oldest_first(flows, each, shop):
    runs = shop.start(each, "net", "key", "net", None)
    told = []
    report = flows.bulk("resume", error=ConnectionError, by="ops", progress=lambda *counts: told.append(counts))
    each.drain()

    assert report.matched == report.done == shop.charged == [runs[0], runs[2]]
    assert told == [(1, 2), (2, 2)]
    assert places(flows, runs) == ["waiting ship", "paused charge", "waiting ship", "waiting ship"]
    assert [entry.by for entry in flows.history(runs[0]) if entry.outcome == "resumed"] == ["ops"]


@pytest.mark.parametrize(
    ("action", "options", "after"),
    [
        ("pause", {}, ["paused charge", "paused ship", "failed charge"]),
        ("cancel", {}, ["cancelled charge", "cancelled ship", "failed charge"]),
        ("skip", {}, ["waiting ship", "waiting ship", "failed charge"]),
        ("skip", {"step": "ship"}, ["paused charge", "finished ship", "failed charge"]),
        ("resume", {"to_step": "ship"}, ["waiting ship", "waiting ship", "failed charge"]),
    ],
)
def test_each_action_takes_the_runs_that_it_makes_sense_for(flows, h, shop, action, options, after):
    runs = shop.start(h, "net", None, "fail")
    report = flows.bulk(action, flow="Order", **options)
    h.drain()

    assert (places(flows, runs), report.refused, shop.charged) == (after, {}, [])


@pytest.mark.parametrize("action", ["resume", "pause", "skip", "cancel", "restart"])
def test_a_dry_run_names_the_same_runs_and_changes_nothing(flows, h, shop, action):
    shop.start(h, "net", None, "fail")
    before = flows.runs()
    rehearsal = flows.bulk(action, flow="Order", dry_run=True)

    assert (flows.runs(), rehearsal.done) == (before, [])
    assert rehearsal.matched == flows.bulk(action, flow="Order").done != []


def test_since_keeps_to_runs_that_changed_lately(flows, each, shop):
    old, new = shop.start(each, None, None)
    flows.pause(old)
    each.advance(7200)
    flows.pause(new)

    assert flows.bulk("resume", since=3600).done == [new]


def test_a_run_that_stops_matching_on_the_way_is_left_alone(flows, h, shop):
    first, second = shop.start(h, "net", "net")

    def meanwhile(done, total):
        if done == 1:
            flows.resume(second)
            h.drain()

    report = flows.bulk("cancel", error="ConnectionError", progress=meanwhile)

    assert report.done == [first]
    assert "no longer matches" in report.refused[second]
    assert places(flows, [second]) == ["waiting ship"]


def test_a_refusal_does_not_stop_the_rest(flows, h, shop):
    ended, live = shop.start(h, "fail", None)
    report = flows.bulk("cancel", status=["failed", "waiting"], reason="recalled")

    assert (report.done, list(report.refused)) == ([live], [ended])
    assert flows.get(live).reason == "recalled"


def test_restart_takes_each_failed_run_once_and_children_only_when_asked(flows, each, shop):
    failed, parent = shop.start(each, "fail", "spawn")

    assert flows.bulk("restart", flow="Order").done == [failed]
    assert flows.bulk("restart", flow="Order").matched == []
    assert flows.bulk("restart", parent=parent).done == [flows.runs(parent=parent)[0].id]
    each.drain()
    assert len(shop.charged) == 2


def test_two_restarts_at_once_restart_no_run_twice(flows, each, shop):
    first, second = shop.start(each, "fail", "fail")
    report = flows.bulk("restart", flow="Order", progress=lambda *_: flows.bulk("restart", flow="Order"))
    each.drain()

    assert (report.done, list(report.refused)) == ([first], [second])
    assert len(shop.charged) == 2


def test_more_runs_than_a_page_are_all_matched(flows, h, shop):
    runs = flows.start_many([shop.Order()] * 1001, delay=3600)

    assert flows.bulk("cancel", flow="Order", dry_run=True).matched == sorted(run.id for run in runs)


def test_the_rate_spaces_runs_evenly_and_a_stall_is_not_made_up_for(flows, h, shop, monkeypatch):
    shop.start(h, *["net"] * 5)
    clock, times = [0.0], []
    monkeypatch.setattr(bulk_actions, "time", SimpleNamespace(monotonic=lambda: sum(clock), sleep=clock.append))

    def note(done, total):
        times.append(sum(clock))
        clock.append(10 if done == 2 else 0)

    flows.bulk("resume", flow="Order", rate=4, progress=note)

    assert times == [0, 0.25, 10.25, 10.5, 10.75]


@pytest.mark.parametrize(
    ("action", "options", "complaint"),
    [
        ("cancel", {}, "with a filter"),
        ("cancel", {"flow": None, "status": []}, "with a filter"),
        ("cancel", {"flow": ""}, "flow must be text"),
        ("cancel", {"flwo": "Order"}, "'flow'"),
        ("cancle", {"flow": "Order"}, "'cancel'"),
        ("cancel", {"flow": "Order", "rate": 0}, "above 0"),
        ("pause", {"flow": "Order", "force": True}, "force goes with cancel"),
        ("skip", {"flow": "Order", "to_step": "ship"}, "resume or restart"),
    ],
)
def test_a_wrong_request_touches_nothing(flows, h, shop, action, options, complaint):
    runs = shop.start(h, None)

    with pytest.raises(InvalidInput, match=complaint):
        flows.bulk(action, **options)
    assert places(flows, runs) == ["waiting ship"]


def test_a_bulk_resume_does_not_undo_a_later_pause(flows, h):
    wired = []

    @flows.register
    class Wire(Flow):
        @step(recovery="pause")
        def send(self, ctx):
            wired.append(ctx.run_id)
            raise ConnectionError

    first, second = (flows.start(Wire()).id for _ in range(2))
    h.drain()

    def someone_else_resumes(done, total):
        if done == 1:
            flows.resume(second)
            h.drain()

    report = flows.bulk("resume", flow=Wire, progress=someone_else_resumes)
    h.drain()
    assert (report.done, list(report.refused), wired.count(second)) == ([first], [second], 2)
