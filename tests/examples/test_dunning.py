"""examples/dunning.py: under the harness, and on real workers at random timings. SEED=n plays other timings."""

import os
import subprocess
import sys
from datetime import date, timedelta

import pytest
import sqlalchemy as sa
from celery import Celery

from examples import dunning
from examples.dunning import NEW_CARD, PAID, UNSUBSCRIBED, Card, Dunning
from orchestrator import Orchestrator, Rejected
from orchestrator.runtime.current import outside_steps
from tests.examples.dunning_timings import ALLOWED, AT_ONCE, FAULTS, QUICK_RECOVERY, REACHED, Timings

FULL = os.environ.get("FULL") == "1"
SEED = os.environ.get("SEED", "1")
DAY = timedelta(days=1)
DECLINED = Card(token="tok_declined", last4="0002", expires=date(2099, 1, 31))
GOOD = Card(token="tok_good", last4="4242", expires=date(2099, 1, 31))
EXPIRED = Card(token="tok_expired", last4="4242", expires=date(2020, 1, 31))


@pytest.fixture
def charges(monkeypatch):
    made, charge_card = [], dunning.charge_card

    def record(card, cents, **options):
        made.append((card.last4, options["idempotency_key"]))
        return charge_card(card, cents, **options)

    monkeypatch.setattr(dunning, "charge_card", record)
    return made


@pytest.fixture
def run(flows, h):
    flows.register(Dunning)
    return flows.start(Dunning(subscription=7, invoice=1042, cents=900, card=DECLINED))


def test_three_declines_leave_the_invoice_unpaid(flows, h, run, charges):
    for made, days in enumerate((1, 3, 7)):
        h.advance(days * DAY - timedelta(seconds=1))
        assert len(charges) == made
        h.advance(1)
    assert (flows.get(run.id).result, len(set(charges))) == ("unpaid", 3)


@pytest.mark.parametrize(("event", "key", "status"), [(PAID, 1042, "finished"), (UNSUBSCRIBED, 7, "cancelled")])
def test_an_event_ends_the_run_in_its_wait(flows, h, run, charges, event, key, status):
    h.advance(2 * DAY)
    flows.publish(event, key=key)
    h.drain()
    assert (flows.get(run.id).status, len(charges)) == (status, 1)


def test_a_new_card_is_charged_when_the_old_one_would_have_been(flows, h, run, charges):
    h.advance(DAY - timedelta(seconds=1))
    assert flows.ask(run.id, NEW_CARD, GOOD) == {"last4": "4242"}
    assert charges == []
    h.advance(1)
    assert flows.get(run.id).result == "charged"


def test_a_charge_that_is_retried_keeps_its_card(flows, h, run, monkeypatch):
    sent = []

    def lose_the_first_answer(card, cents, *, invoice, idempotency_key):
        sent.append((card.last4, idempotency_key))
        if len(sent) == 1:
            raise ConnectionError
        return card == GOOD

    monkeypatch.setattr(dunning, "charge_card", lose_the_first_answer)
    h.advance(DAY)
    flows.ask(run.id, NEW_CARD, GOOD)
    h.advance(4 * DAY)
    assert [last4 for last4, _ in sent] == ["0002", "0002", "4242"]
    assert sent[0][1] == sent[1][1] != sent[2][1]


@pytest.mark.parametrize(
    ("event", "pays", "status", "result"),
    [
        (PAID, False, "finished", "paid"),
        (UNSUBSCRIBED, False, "cancelled", None),
        (PAID, True, "finished", "charged"),
        (UNSUBSCRIBED, True, "finished", "charged"),
    ],
)
def test_what_comes_during_the_last_charge_counts_unless_that_pays(flows, h, monkeypatch, event, pays, status, result):
    def overtaken(card, cents, **options):
        with outside_steps():
            flows.signal(run.id, NEW_CARD, GOOD, dedupe="late")
            flows.publish(event, key=7)
        return pays

    monkeypatch.setattr(dunning, "charge_card", overtaken)
    flows.register(Dunning)
    run = flows.start(Dunning(subscription=7, invoice=7, cents=900, card=DECLINED, waits=[DAY]))
    h.advance(DAY)
    assert (flows.get(run.id).status, flows.get(run.id).result) == (status, result)
    with pytest.raises(Rejected, match="No further charge"):
        flows.ask(run.id, NEW_CARD, GOOD, dedupe="late")


def test_the_script_prints_what_the_page_shows():
    done = subprocess.run([sys.executable, dunning.__file__], capture_output=True, text=True, check=True)
    assert done.stdout.splitlines() == [
        "This card has expired.",
        "We will charge the card that ends in 4242.",
        "The next charge has moved: False",
        "Result: paid",
    ]


@pytest.fixture
def deploy(make_setup, redis_server, postgres_url):
    with Celery("dunning", broker=redis_server.url, set_as_current=False) as app:
        flows = Orchestrator(app, postgres_url)
        flows.register(Dunning)
        flows.migrate()
        database = sa.create_engine(flows.engine.database.url, pool_size=AT_ONCE)

        def start(**env):
            env = {**QUICK_RECOVERY, "SEED": SEED, **env}
            setup = make_setup("tests.examples.dunning_app", redis_server, postgres_url, env=env)
            return Timings(flows, database, setup.start_workers(2, concurrency=2), SEED)

        yield start
        database.dispose()
        flows.engine.database.close()


@pytest.mark.full_size
def test_on_real_workers_no_attempt_claimed_after_a_payment_or_cancellation_charges(deploy):
    timings, runs = deploy(), 1000 if FULL else 60
    timings.play(runs)
    faults, reached = timings.count(FAULTS), timings.count(REACHED)
    print(f"\n{runs} runs, seed {SEED}:", faults, reached, timings.count(ALLOWED), dict(timings.kills), sep="\n")
    assert faults == dict.fromkeys(FAULTS, 0)
    assert all(reached.values()), reached
    assert reached["payments"] + reached["cancellations"] == runs

    # The same workers take a card, or reject it, and the wait goes on.
    flows = timings.flows
    run = flows.start(Dunning(subscription=runs, invoice=runs, cents=900, card=DECLINED), key=runs)
    assert flows.ask(run.id, NEW_CARD, GOOD) == {"last4": "4242"}
    with pytest.raises(Rejected, match="has expired"):
        flows.ask(run.id, NEW_CARD, EXPIRED)
    assert (flows.get(run.id).state["card"]["token"], flows.get(run.id).due_at) == ("tok_good", run.due_at)


@pytest.mark.full_size
@pytest.mark.skipif(not FULL, reason="needs FULL=1")
def test_the_same_timings_catch_workers_that_do_not_look_for_messages_after_the_claim(deploy):
    timings = deploy(WITHOUT_THE_CHECK="1")
    timings.play(60)
    faults = timings.count(FAULTS)
    print("\n60 runs without the check:", faults)
    assert faults["charges by an attempt claimed after the stop"] > 0
