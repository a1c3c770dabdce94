import pytest

from orchestrator import Flow, Orchestrator, Retry, step
from orchestrator.errors import InvalidInput
from orchestrator.runtime import delivery
from orchestrator.testing import Harness
from tests import rig
from tests.system import shop
from tests.system.deployment import QUICK

# Sweepers that never get round to anything, so that only `repair` can help.
ASLEEP = {**QUICK, "sweep_interval": 3600}


def said(findings):
    return {finding.run_id: (finding.action, finding.why) for finding in findings}


def rows(site):
    return site.query("SELECT id, status, fence, revision, sends FROM orchestrator_runs ORDER BY id")


def test_repair_explains_what_it_would_do_and_then_does_it(make_site, redis_server, postgres_url, monkeypatch):
    site = make_site(redis_server, postgres_url, settings=ASLEEP)
    worker = site.start_worker()
    signalled, subscribed = site.start(shop.Invoice()), site.start(shop.Invoice())
    for run in (signalled, subscribed):
        site.wait_for(run, "waiting")
    crashed = site.start(shop.Order(gate="go"))
    site.wait_for_step(crashed, "charge")
    worker.kill()
    flushed, sleeping = site.start(shop.Order()), site.start(shop.Order(), delay=3600)
    redis_server.flush()
    with monkeypatch.context() as dying:  # the sender dies between its commit and the delivery
        dying.setattr(delivery, "deliver", lambda *_, **__: None)
        dying.setattr(delivery, "broadcast", lambda *_, **__: None)
        with site.flows.engine.database.transaction() as connection:
            site.flows.signal(signalled, "paid", session=connection)
        site.flows.publish("settled", key="batch")
    site.open("go")
    site.outlast_the_lease()
    before = rows(site)

    planned = site.flows.repair(dry_run=True)

    assert (rows(site), redis_server.client.llen("celery")) == (before, 0)
    plan = said(planned.repaired)
    expected = {flushed: "resend", crashed: "recover", signalled: "deliver", subscribed: "deliver"}
    assert {run: action for run, (action, _) in plan.items()} == expected
    assert "its message may be lost" in plan[flushed][1]
    assert "worker1@localhost stopped renewing its lease" in plan[crashed][1]
    assert all("No worker consumes" in said(planned.unfixable)[run][1] for run in (flushed, crashed))

    done = site.flows.repair()
    site.start_worker()

    assert {run: action for run, (action, _) in said(done.repaired).items()} == expected
    for run in (flushed, crashed):
        site.assert_completes_once(run)
    for run in (signalled, subscribed):
        site.wait_for(run)
    assert site.began(sleeping) == []
    assert site.flows.repair().causes == []


def test_repair_does_no_harm_to_runs_that_are_doing_well(site):
    site.start_worker()
    running = site.start(shop.Order(gate="go"))
    site.wait_for_step(running, "charge")
    others = [site.start(shop.Order()) for _ in range(20)]

    for _ in range(10):
        assert running not in said(site.flows.repair().repaired)
    site.open("go")

    for run in (running, *others):
        site.assert_completes_once(run)
        assert site.began(run) == ["reserve", "charge", "ship"]


def test_what_needs_a_person_is_in_the_reason_and_in_the_report(make_site, redis_server, postgres_url):
    site = make_site(redis_server, postgres_url, settings={**QUICK, "unknown_code_patience": 1, "long_step": 1})
    site.start_worker(env={"SHOP_OLD_CODE": "1"})
    unconsumed, unknown = site.start(shop.Hold(), queue="reports"), site.start(shop.Novelty())
    parent, hanging = site.start(shop.Family()), site.start(shop.Hold(gate="go"))
    stored = {
        unconsumed: "celery worker -Q reports",
        unknown: "It resumes when a worker with that code starts",
        parent: "is paused",
        hanging: "has been running on worker1@localhost",
    }
    for run, words in stored.items():
        query = "SELECT id FROM orchestrator_runs WHERE id = :id AND strpos(reason, :words) > 0"
        rig.eventually(lambda: site.query(query, id=run, words=words), interval=0.2, message=words)  # noqa: B023

    report = said(site.flows.repair().unfixable)

    (child,) = site.flows.runs(parent=parent)
    assert report.keys() == {unconsumed, unknown, child.id, hanging}
    assert all(stored[run] in report[run][1] for run in (unconsumed, unknown, hanging))
    assert parent in report[child.id][1] and "insufficient funds" in report[child.id][1]

    site.open("go")
    site.start_worker(queues=["celery", "reports"])
    site.workers[0].stop()
    assert [site.wait_for(run).reason for run in (unconsumed, hanging)] == [None, None]
    site.wait_for(unknown)


def test_repair_says_so_when_the_broker_takes_no_message(site, redis_server):
    run = site.start(shop.Order())
    redis_server.kill()

    report = site.flows.repair()

    assert report.repaired == []
    assert any(finding.run_id == run and "broker did not take" in finding.why for finding in report.unfixable)


@pytest.mark.parametrize("damage", ["state = '[]'", "memo = '[1]'", "flow = 'Gone'"])
def test_one_bad_row_stops_neither_a_sweep_nor_repair(site, redis_server, damage):
    bad_due, bad_running, good = (site.start(shop.Order()) for _ in range(3))
    redis_server.flush()
    lost = "status = 'running', worker = 'gone', task_id = id, claimed_at = now() - interval '1 h', resend_at = NULL"
    site.query(f"UPDATE orchestrator_runs SET {lost} WHERE id <> :id", id=bad_due)
    site.query(f"UPDATE orchestrator_runs SET {damage} WHERE id <> :id", id=good)

    assert said(site.flows.repair().repaired)[good][0] == "recover"
    redis_server.flush()
    site.start_worker()

    site.assert_completes_once(good)
    for run in (bad_due, bad_running) if damage.startswith(("state", "flow")) else ():
        assert site.flows.cancel(run, force=True).status == "cancelled"


class Stumble(Flow):
    kind: str

    @step(retry=Retry(max_retries=0))
    def load(self, ctx):
        raise {"key": KeyError, "value": ValueError}[self.kind](ctx.run_id)


class Batch(Flow):
    kinds: list[str]

    @step
    def split(self, ctx):
        return ctx.spawn([Stumble(kind=kind) for kind in self.kinds])


def test_paused_children_are_counted_by_their_error_whatever_the_limit():
    flows = Orchestrator()
    for flow in (Stumble, Batch):
        flows.register(flow)
    with Harness(flows) as h:
        flows.start_many([Batch(kinds=["value", "key", "key"])] * 2)
        h.drain()
        whole, short = flows.repair(), flows.repair(limit=0)
        with pytest.raises(InvalidInput, match="limit"):
            flows.repair(limit=-1)

    assert [(cause.runs, "KeyError" in cause.why) for cause in whole.causes] == [(4, True), (2, False)]
    assert (short.causes, short.unfixable_runs) == (whole.causes, 6)
    assert (len(whole.unfixable), short.unfixable) == (6, [])
