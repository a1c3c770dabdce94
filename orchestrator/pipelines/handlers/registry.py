"""The types of task that one application offers to its pipelines."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from os import PathLike
from typing import Any, TypeVar

from orchestrator.errors import DefinitionError, nearest
from orchestrator.pipelines.errors import TaskRefused, UnknownHandler
from orchestrator.pipelines.handlers.base import Handler
from orchestrator.pipelines.handlers.builtin import BUILT_IN
from orchestrator.pipelines.handlers.shell import Shell
from orchestrator.pipelines.language.model import ENGINE_TASKS
from orchestrator.pipelines.secrets import Lookup, from_environment
from orchestrator.pipelines.values import shown
from orchestrator_stores.errors import ConfigurationError

F = TypeVar("F", bound=Callable[..., Any])

_SWITCHES = {
    "celery/task": "enable_celery(allow=[...])",
    "http/request": "enable_http(allow=[...])",
    "shell/bash": "enable_shell()",
}


class Handlers:
    """The built-in handlers, and those that the application registers or enables.

    >>> handlers = Handlers()
    >>> @handlers.register("text/repeat")
    ... def repeat(value: str, times: int = 2) -> str:
    ...     return value * times
    """

    def __init__(self) -> None:
        self._handlers = {kind: Handler(kind, function) for kind, function in BUILT_IN.items()}
        self.celery_tasks: tuple[str, ...] = ()
        self.flows: tuple[str, ...] = ()
        self.find_secret: Lookup = from_environment

    def __iter__(self) -> Iterator[Handler]:
        return iter(self._handlers.values())

    @property
    def taking_name(self) -> list[str]:
        """The types for which `name` is a parameter, and not Piper's word for `output`."""
        return [handler.type for handler in self if "name" in handler.parameters]

    def register(self, kind: str) -> Callable[[F], F]:
        """Decorate the function that carries out tasks of this type. It may replace a built-in handler."""
        if not isinstance(kind, str) or not re.fullmatch(r"\S+", kind):
            raise DefinitionError('A handler needs a type without spaces, as in @flows.handler("mail/send").')
        if kind in ENGINE_TASKS:
            raise DefinitionError(f"{kind!r} is a part of the pipeline language. Choose another type.")

        def decorate(function: F) -> F:
            taken = self._handlers.get(kind)
            if taken and taken.function not in (function, BUILT_IN.get(kind)):
                raise DefinitionError(f"The type {kind!r} already has a handler. Choose another type.")
            self._handlers[kind] = Handler(kind, function)
            return function

        return decorate

    def enable_celery(self, allow: Iterable[str]) -> None:
        """Offer `celery/task` for these task names or patterns, as in `allow=["shop.mail.*"]`."""
        self.celery_tasks += _allow_list(allow)

    def enable_flows(self, allow: Iterable[str | type]) -> None:
        """Let `subflow` start these Python flows, given as classes or by name, as in `allow=[Refund]`."""
        entries = [allow] if isinstance(allow, str | type) else allow
        self.flows += _allow_list(getattr(entry, "__flow_options__", {}).get("name", entry) for entry in entries)

    def enable_http(
        self,
        allow: Iterable[str],
        *,
        timeout: float = 30,
        proxy: str | None = None,
        ca_file: str | PathLike[str] | None = None,
    ) -> None:
        """Offer `http/request` for these addresses, as in `allow=["https://api.example.com/v1"]`.

        `ca_file` is a PEM file of certificate authorities to trust beside the public ones.
        """
        # httpx is slow to import, and most applications never enable it.
        from orchestrator.pipelines.handlers.http import Http

        self.register("http/request")(Http(_allow_list(allow), timeout, proxy, ca_file).request)

    def enable_shell(self, *, timeout: float = 3600, env: Mapping[str, str] | None = None) -> None:
        """Offer `shell/bash`. Whoever can save a pipeline can then run any command as the worker's user."""
        self.register("shell/bash")(Shell(timeout, env or {}).bash)

    def use_secrets(self, secrets: Mapping[str, str] | Lookup) -> None:
        """Take `secret('name')` from a mapping, or from a function of the name, instead of from the environment.

        >>> flows.handlers.use_secrets({"shop_key": settings.SHOP_KEY})
        """
        if not isinstance(secrets, Mapping) and not callable(secrets):
            raise ConfigurationError("use_secrets takes a mapping of names to texts, or a function of the name.")
        self.find_secret = secrets.get if isinstance(secrets, Mapping) else secrets

    def get(self, kind: str) -> Handler | None:
        """The handler of this type, if there is one."""
        return self._handlers.get(kind)

    def require(self, kind: str) -> Handler:
        """The handler of this type, or `UnknownHandler`."""
        if handler := self._handlers.get(kind):
            return handler
        raise UnknownHandler(self.why_unknown(kind))

    def why_unknown(self, kind: str) -> str:
        """What to tell someone who used a type that is not offered."""
        if kind in _SWITCHES:
            return f"{kind!r} is off until the application calls flows.handlers.{_SWITCHES[kind]}."
        hint = _nearest_type(kind, {*self._handlers, *ENGINE_TASKS, *_SWITCHES})
        return f"Unknown task type {shown(kind)}.{hint or ' Register it with @flows.handler.'}"

    def check_celery_task(self, name: str) -> None:
        """Raise `TaskRefused` unless pipelines may run the Celery task of this name."""
        # Celery's own tasks and the engine's run whatever their arguments name, so no pattern covers them.
        by_pattern = not name.startswith(("celery.", "orchestrator."))
        if not any(name == entry or (by_pattern and fnmatchcase(name, entry)) for entry in self.celery_tasks):
            hint = nearest(name, self.celery_tasks)
            raise TaskRefused(f"The Celery task {shown(name)} is not in enable_celery's allow list.{hint}")


def _nearest_type(kind: str, types: set[str]) -> str:
    """A suggestion only where the part after the slash is alike, since a shared `io/` says nothing."""
    action = kind.rpartition("/")[2]
    alike = [other for other in sorted(types) if nearest(action, [other.rpartition("/")[2]])]
    respelt = [
        other for other in types if kind in (other.rpartition("/")[2], *(other.replace("/", mark) for mark in ".:-_"))
    ]
    return f" Did you mean {min(respelt)!r}?" if respelt else nearest(kind, alike)


def _allow_list(allow: Iterable[str]) -> tuple[str, ...]:
    entries = (allow,) if isinstance(allow, str) else tuple(allow)
    if not entries or not all(isinstance(entry, str) and entry for entry in entries):
        raise ConfigurationError("allow= needs a list of one or more names, as text.")
    return entries
