"""Carries samples from a pool's children to the worker's main process, which keeps the totals.

prometheus-client's own multiprocess mode must be switched on before its import, for the whole application, and
leaves files for every child that has ever lived. Here a child holds nothing, so nothing dies with it.
"""

from __future__ import annotations

import functools
import json
import os
import shutil
import socket
import tempfile
import threading
from collections.abc import Callable, Sequence

Sample = tuple[str, list[str], float]  # metric, label values, amount

# The environment reaches spawned children as well as forked ones.
_ADDRESS = "_ORCHESTRATOR_METRICS_RELAY_{}"
_WAIT_SECONDS = 1.0


class Receiver:
    """Hands `add` the samples of the children that this process starts from now on."""

    def __init__(self, add: Callable[[Sequence[Sample]], None]) -> None:
        self._add = add
        self._folder = tempfile.mkdtemp(prefix="orchestrator-")
        self._path = os.path.join(self._folder, "metrics")
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.socket.bind(self._path)
        os.environ[_ADDRESS.format(os.getpid())] = self._path
        self._thread = threading.Thread(target=self._receive, name="orchestrator-metrics", daemon=True)
        self._thread.start()

    def _receive(self) -> None:
        while samples := json.loads(self.socket.recv(65536)):
            self._add(samples)

    def close(self) -> None:
        del os.environ[_ADDRESS.format(os.getpid())]
        with _connect(self._path) as last:
            last.send(b"[]")
        self._thread.join(_WAIT_SECONDS)
        self.socket.close()
        shutil.rmtree(self._folder, ignore_errors=True)


def send_to_parent(samples: Sequence[Sample]) -> bool:
    """False in a process that is not a pool's child, and so counts for itself."""
    path = os.environ.get(_ADDRESS.format(os.getppid()))
    if path is not None:
        _kept_connection(path).send(json.dumps(samples).encode())
    return path is not None


def _connect(path: str) -> socket.socket:
    sender = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    sender.settimeout(_WAIT_SECONDS)
    sender.connect(path)
    return sender


_kept_connection = functools.cache(_connect)
