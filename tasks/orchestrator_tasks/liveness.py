"""Makes a worker reconnect when its broker stops answering on connections that stay open, as behind a stuck proxy.

By itself Celery waits on such a connection for minutes, or for ever.
"""

from __future__ import annotations

import contextlib
import logging
import socket
from collections.abc import Callable
from typing import Any
from uuid import uuid4

from amqp.exceptions import ResourceLocked
from celery import Celery
from celery.worker.consumer import Control

log = logging.getLogger("orchestrator.worker")

_CHECK_EVERY = 3.0
_TIMEOUT = 5.0  # several of Celery's own calls may each wait this long before the check gets its turn
_LONGEST_RETRY_INTERVAL = 15  # half of Kombu's


def set_redis_timeouts(app: Celery) -> None:
    """Give this process's connections to Redis the socket timeouts that the application has not set."""
    if app.connection_for_read().transport.driver_type == "redis":
        defaults = {"socket_timeout": _TIMEOUT, "socket_connect_timeout": _TIMEOUT}
        app.conf.broker_transport_options = options = defaults | app.conf.broker_transport_options
        app.conf.broker_transport_options.update(options)  # a setting under a namespace outranks that assignment


def set_amqp_timeout(connection: Any, seconds: float) -> None:
    """Limit each read and write of an open connection. Kombu's own options do nothing under TLS or gevent."""
    if sock := _amqp_socket(connection):
        sock.settimeout(seconds)


def _amqp_socket(connection: Any) -> socket.socket | None:
    if connection is None or connection.transport.driver_type != "amqp" or not connection.connected:
        return None
    return getattr(connection.connection, "sock", None)


def ping_amqp(channel: Any) -> None:
    """Make one round trip, on a channel that consumes nothing. It needs no permission and changes nothing."""
    channel.basic_qos(0, 0, False)


def limit_waits(consumer: Any) -> None:
    """Put a timeout on each connection that this consumer opens, and shorten its longest pause between attempts."""
    ensure_connected = consumer.ensure_connected

    def connect(connection: Any) -> Any:
        ensure_connection = connection.ensure_connection

        def retry_sooner(errback: Any = None, max_retries: int | None = None, *args: Any, **options: Any) -> Any:
            # Twice the attempts at half the interval: the worker gives up no sooner than it would have.
            options.setdefault("interval_max", _LONGEST_RETRY_INTERVAL)
            return ensure_connection(errback, max_retries and 2 * max_retries, *args, **options)

        connection.ensure_connection = retry_sooner
        try:
            connected = ensure_connected(connection)
        finally:
            del connection.ensure_connection
        set_amqp_timeout(connected, _TIMEOUT)
        return connected

    consumer.ensure_connected = connect


def send_events_unconfirmed(consumer: Any) -> None:
    """Keep the consumer's loop from waiting for RabbitMQ to confirm an event, which under gevent may never end."""
    connection_for_write = consumer.connection_for_write

    def connect(*args: Any, **options: Any) -> Any:
        connection = connection_for_write(*args, **options)
        if _amqp_socket(connection):
            connection.connection.confirm_publish = False
            connection.transport_options = {**connection.transport_options, "confirm_publish": False}  # if it reopens
        return connection

    consumer.connection_for_write = connect


def _send_events_once(dispatcher: Any) -> None:
    """Celery retries its heartbeat event without end, on the loop that has to run the check."""
    if dispatcher is None:
        return
    send = dispatcher.send

    def send_once(*args: Any, **fields: Any) -> Any:
        return send(*args, **{**fields, "retry": False})

    dispatcher.send = send_once


def survive_locked_mailbox(consumer: Any) -> None:
    """Let remote control listen on a queue of another name when RabbitMQ still holds the usual one.

    The queue is exclusive to a connection, which lasts until its heartbeats time out if a proxy hides its end.
    Celery would exit.
    """
    control = next((step for step in consumer.steps if isinstance(step, Control)), None)
    if control is None:  # remote control is turned off
        return
    node = control.box.node
    listen = node.listen

    def listen_again(*args: Any, **options: Any) -> Any:
        try:
            return listen(*args, **options)
        except ResourceLocked:
            name, node.hostname = node.hostname, f"{node.hostname}.{uuid4().hex[:8]}"
            try:
                return listen(*args, **options)
            finally:
                node.hostname = name

    node.listen = listen_again


class _RedisLink:
    """A socket beside the consumer's, which is always in the middle of a BRPOP. Nothing retries on it."""

    def __init__(self, connection: Any) -> None:
        self._connection = connection
        pool = connection.default_channel.pool
        self._own = pool.connection_class(**pool.connection_kwargs)

    def ping(self) -> None:
        from redis import exceptions

        try:
            self._own.send_command("PING")
            self._own.read_response()
        except exceptions.TimeoutError:
            raise
        except exceptions.RedisError:
            pass  # an error is an answer too, and Celery sees for itself when its connection is closed

    def drop(self) -> None:
        for channel in list(self._connection.transport.channels):
            channel.async_pool.disconnect()
            channel.pool.disconnect()

    def close(self) -> None:
        self._own.disconnect()


class _AmqpLink:
    """A channel on the consumer's own connection."""

    def __init__(self, connection: Any) -> None:
        self._connection = connection
        self._channel = connection.channel()

    def ping(self) -> None:
        ping_amqp(self._channel)

    def drop(self) -> None:
        _shut_down_amqp(self._connection)

    def close(self) -> None:
        """The channel ends with its connection."""


def _shut_down_amqp(connection: Any) -> None:
    if sock := _amqp_socket(connection):
        with contextlib.suppress(OSError):
            sock.shutdown(socket.SHUT_RDWR)


class BrokerCheck:
    """Asks the broker for an answer every few seconds, from the consumer's own loop, until `stop`."""

    def __init__(self, consumer: Any, link: _RedisLink | _AmqpLink, on_silence: Callable[[], None]) -> None:
        self._consumer, self._link, self._on_silence = consumer, link, on_silence
        self._errors = consumer.connection.connection_errors
        self._requested = self._stopped = False
        link.ping()  # now, so that its socket is as old as the consumer's
        self._timer = consumer.timer.call_repeatedly(_CHECK_EVERY, self._check if consumer.hub else self._request)

    @classmethod
    def start(cls, consumer: Any, on_silence: Callable[[], None]) -> BrokerCheck | None:
        """None for a broker other than Redis and RabbitMQ."""
        connection = consumer.connection
        if connection.transport.driver_type == "redis":
            _send_events_once(consumer.event_dispatcher)
            return cls(consumer, _RedisLink(connection), on_silence)
        if connection.transport.driver_type == "amqp":
            return cls(consumer, _AmqpLink(connection), on_silence)
        return None

    def stop(self) -> None:
        self._stopped = True
        self._timer.cancel()
        self._link.close()

    def _request(self) -> None:
        # Without an event loop the timer has a thread of its own. It asks once, however long the consumer is busy.
        if not (self._stopped or self._requested):
            self._requested = True
            self._consumer.call_soon(self._check)

    def _check(self) -> None:
        self._requested = False
        if self._stopped:
            return
        try:
            self._link.ping()
        except self._errors as error:
            log.warning("The broker does not answer, so the worker will connect again: %r", error)
            self._drop_connections()
            if self._consumer.hub:
                self._on_silence()
                raise
            # Without an event loop Celery would only log the error. Its next read finds the connection closed.

    def _drop_connections(self) -> None:
        """Close sockets without the handshakes for which Celery would wait."""
        self._link.drop()
        if events := self._consumer.event_dispatcher:
            _shut_down_amqp(events.connection)
        # Celery greets other workers and answers `inspect` on the application's pooled connections.
        pool = self._consumer.app.pool
        with contextlib.suppress(pool.LimitExceeded), contextlib.ExitStack() as idle:
            for _ in range(pool.limit or 1):
                idle.enter_context(pool.acquire(block=False)).collect(socket_timeout=0.1)
