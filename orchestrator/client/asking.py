"""Sends a signal and waits for its reply."""

from __future__ import annotations

import json
from functools import partial
from typing import Any

from orchestrator import redaction
from orchestrator.authoring.hidden_values import Secrets
from orchestrator.authoring.options import Signal
from orchestrator.client import reading, signalling, waiting
from orchestrator.client.signalling import Sent
from orchestrator.durations import Duration
from orchestrator.errors import InvalidInput, Rejected, StaleSignal
from orchestrator.runtime.current import step_of
from orchestrator.runtime.engine import Engine
from orchestrator_stores.messages import inbox

TIMEOUT = 30.0
_SETTLED = ("used", "rejected", "unused")


def ask(
    engine: Engine, run_id: Any, name: str | Signal, payload: Any, timeout: Duration | None, dedupe: Any, by: object
) -> Any:
    patience = reading.patience(timeout)
    sent = _send(engine, run_id, name, payload, dedupe, by)
    answer = waiting.until(engine, sent.run_id, partial(_if_settled, engine, sent), patience, drives=True)
    if answer is None:
        raise _timed_out(engine, sent, dedupe)
    return _reply_in(answer)


async def aask(
    engine: Engine, run_id: Any, name: str | Signal, payload: Any, timeout: Duration | None, dedupe: Any, by: object
) -> Any:
    patience = reading.patience(timeout)
    sent = await engine.integration.call_async(lambda _: _send(engine, run_id, name, payload, dedupe, by), None)
    answer = await waiting.auntil(engine, sent.run_id, partial(_if_settled, engine, sent), patience, drives=True)
    if answer is None:
        raise await waiting.aread(engine, partial(_timed_out, engine, sent, dedupe))
    return _reply_in(answer)


def masked(engine: Engine, run_id: Any, reply: Any) -> Any:
    """A reply as people may see it."""
    run = reading.load(engine, run_id)
    definition = engine.registry.find_or_described(run)
    secrets = Secrets(run, definition.redacted if definition else ())
    return redaction.mask(reply, secrets.names, secrets.texts())


def _send(engine: Engine, run_id: Any, name: str | Signal, payload: Any, dedupe: Any, by: object) -> Sent:
    run_id, step = reading.run_id_of(run_id), step_of(engine)
    if step is not None and step.run.id == run_id:
        raise InvalidInput(f"{step.where} asks its own run, which cannot answer until this attempt ends. Use signal.")
    reading.refuse_uncommitted(engine, run_id)
    return signalling.send(engine, run_id, name, payload, dedupe, by=by, asked=True)


def _if_settled(engine: Engine, sent: Sent) -> inbox.Answer | None:
    with engine.database.connect() as connection:
        answer = inbox.answer(connection, sent.message_id, sent.token)
    if answer is None:
        raise reading.not_found(sent.run_id)
    return answer if answer.state in _SETTLED else None


def _timed_out(engine: Engine, sent: Sent, dedupe: Any) -> TimeoutError:
    again = "the same dedupe would wait for it again"
    if dedupe is None:
        again = "it has no dedupe, so asking again would send a second"
    return TimeoutError(f"No reply yet. The signal is kept, and {again}. {reading.timed_out(engine, sent.run_id)}")


def _reply_in(answer: inbox.Answer) -> Any:
    if answer.state == "unused":
        raise StaleSignal(f"Run {answer.run_id} ended, or left its step, before it took the signal.")
    reply = json.loads(answer.reply or "null")
    if answer.state == "rejected":
        raise Rejected(reply)
    return reply
