"""`serve` and `dev`: the HTTP API and the console, without a worker and with one."""

from __future__ import annotations

import contextlib
import logging
import os
import signal
import socket
from collections.abc import Callable
from typing import Any

import click
import uvicorn

from orchestrator.cli.application import current_flows
from orchestrator.cli.failures import Exit, Failure
from orchestrator.cli.output import remark
from orchestrator.errors import DatabaseUnavailable
from orchestrator.facade import Orchestrator
from orchestrator.web import Loopback, create_app
from orchestrator.web.access import is_loopback

_TOKEN = "ORCHESTRATOR_TOKEN"


def _options(command: Callable[..., Any]) -> Callable[..., Any]:
    for option in (
        click.option("--root-path", default="", metavar="/PREFIX", help="The prefix that a proxy takes off the path."),
        click.option("--read-only", is_flag=True, help="Refuse every request that would change something."),
        click.option("--port", type=click.IntRange(0, 65535), default=18020, show_default=True),
        click.option("--host", default="127.0.0.1", show_default=True, help=f"Beyond loopback, it needs {_TOKEN}."),
    ):
        command = option(command)
    return command


@click.command()
@_options
def serve(**options: Any) -> None:
    """Serve the HTTP API and the console. Workers run separately."""
    flows = current_flows()
    _serve(flows, contextlib.nullcontext(), **options)


@click.command()
@_options
@click.option("-c", "--concurrency", type=click.IntRange(1), default=4, show_default=True, help="Worker threads.")
def dev(concurrency: int, **options: Any) -> None:
    """Serve the HTTP API and the console with a worker in the same process, for development."""
    flows = current_flows(create=True)
    _serve(flows, flows.worker(concurrency), **options)


def _serve(
    flows: Orchestrator,
    worker: contextlib.AbstractContextManager[None],
    host: str,
    port: int,
    read_only: bool,
    root_path: str,
) -> None:
    token = os.environ.get(_TOKEN, "").strip()
    if not token and not is_loopback(host):
        raise Failure(
            f"Other machines could reach {host!r}, and whoever reaches this server can start and cancel runs. Set "
            f"{_TOKEN}, for example to the output of `openssl rand -hex 24`."
        )
    app = create_app(flows, auth=token or Loopback(), read_only=read_only)
    try:
        flows.engine.database.check_schema()
    except DatabaseUnavailable as error:
        remark(f"{error}. Requests get 503 until it is back.")
    # A query may hold a job's inputs, so requests are not logged.
    config = uvicorn.Config(
        app, log_config=None, access_log=False, root_path=root_path.rstrip("/"), timeout_graceful_shutdown=10
    )
    listener = _listen(host, port)
    _log_to_stderr()
    # uvicorn raises the signal again once it has stopped, which must leave the worker time to end its steps.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), listener, worker:
        if not flows.engine.environment.reaches_workers:
            remark("This application has no broker, so no worker can hear of its runs. `orchestrator dev` has one.")
        name = f"[{host}]" if ":" in host else host
        remark(f"Serving on http://{name}:{listener.getsockname()[1]} with {flows.engine.database}")
        uvicorn.Server(config).run([listener])


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise Failure(f"Cannot listen on {host}:{port}: {cause}. Check --host and --port.", Exit.UNAVAILABLE) from None
    # Connections inherit it. Without it a reply's body would wait for the client to acknowledge its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _log_to_stderr() -> None:
    logging.basicConfig(format="[%(asctime)s: %(levelname)s] %(message)s")
    logging.getLogger("orchestrator").setLevel(logging.INFO)
