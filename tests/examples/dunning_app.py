"""What the workers load: examples/dunning.py, with a provider that records each call, declines, fails and crashes."""

import functools
import os
import random
import signal
import time

import sqlalchemy as sa
from celery import Celery, current_task

from examples import dunning
from orchestrator import Orchestrator
from orchestrator.worker import executor

app = Celery("dunning")
flows = Orchestrator(app, os.environ["ORCHESTRATOR_DATABASE"])
flows.register(dunning.Dunning)

RECORD = sa.text("""
    INSERT INTO charges VALUES (:invoice, :task, :key, :token, EXISTS (SELECT FROM stops WHERE invoice = :invoice))
    RETURNING (SELECT count(*) FROM charges WHERE invoice = :invoice)
""")


@functools.cache
def ledger():
    return sa.create_engine(flows.engine.database.url, isolation_level="AUTOCOMMIT")


def charge_card(card, cents, *, invoice, idempotency_key):
    call = {"invoice": invoice, "task": current_task.request.id, "key": idempotency_key, "token": card.token}
    time.sleep(0.01)  # the request is on its way, and a payment may overtake it
    with ledger().connect() as connection:
        earlier_calls = connection.scalar(RECORD, call)
    luck = random.Random(f"{os.environ['SEED']} {invoice} {earlier_calls}").random()
    if luck < 0.03:
        os.kill(os.getpid(), signal.SIGKILL)
    if luck < 0.08:
        raise ConnectionError("The provider's answer was lost.")
    return False


dunning.charge_card = charge_card

if os.environ.get("WITHOUT_THE_CHECK"):
    assert executor._Execution._handler_goes_first
    executor._Execution._handler_goes_first = lambda *arguments: False
