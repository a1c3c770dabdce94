"""Finds the Orchestrator that a command is about."""

from __future__ import annotations

import functools
import importlib.util
import operator
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from types import ModuleType
from typing import Any

import click
from celery import Celery
from celery.app.utils import find_app

from orchestrator.cli.failures import Exit, Failure, missing_extra
from orchestrator.errors import ConfigurationError
from orchestrator.facade import Orchestrator

STAND_ALONE = "orchestrator.app"
_LIBRARIES = (sys.base_prefix + os.sep + "lib", sys.prefix + os.sep + "lib", str(Path(__file__).parent.parent), "<")


def pass_flows(command: Callable[..., Any]) -> Callable[..., Any]:
    """Hand a command its Orchestrator as its first argument. It will create no database.

    >>> @click.command()
    ... @pass_flows
    ... def count(flows: Orchestrator) -> None: ...
    """

    @functools.wraps(command)
    def with_flows(*arguments: Any, **options: Any) -> Any:
        return command(current_flows(), *arguments, **options)

    return with_flows


def named_flows() -> Orchestrator | None:
    """The Orchestrator that the group was given as its `obj`, or that -A of `orchestrator` or `celery` names."""
    root = click.get_current_context().find_root()
    if isinstance(root.obj, Orchestrator):
        return _with_modules(root.obj.app, root.obj.app.main)
    name = root.params.get("app")
    return _load(name) if name else None


def current_flows(*, create: bool = False) -> Orchestrator:
    """The named Orchestrator, or the stand-alone one, with the flows that its workers would import."""
    flows = named_flows() or _load(STAND_ALONE)
    database, context = flows.engine.database, click.get_current_context()
    context.call_on_close(functools.partial(setattr, database, "create", database.create))
    context.call_on_close(database.close)
    database.create = create
    return flows


def _load(name: str) -> Orchestrator:
    with importing(name):
        app = _find(name)
    return _with_modules(app, name)


def _with_modules(app: Celery, name: str) -> Orchestrator:
    with importing(name):
        app.loader.import_default_modules()
    flows = getattr(app, "flows", None)
    if not isinstance(flows, Orchestrator):
        raise Failure(f"{name} has no Orchestrator. Add `flows = Orchestrator(app, DATABASE_URL)` to it.")
    return flows


def import_file(path: Path) -> ModuleType:
    """Under the name that the project's own imports give it, so that its flows are defined once."""
    path, here = path.absolute(), Path.cwd()
    root = path.parent
    while (root / "__init__.py").is_file():
        root = root.parent
    folders = [here, root]
    if root.is_relative_to(here) and root.name != "src" and all(map(str.isidentifier, root.relative_to(here).parts)):
        root = here
    sys.path[:0] = [str(folder) for folder in dict.fromkeys(folders) if str(folder) not in sys.path]
    name = ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
    if _leads_to(name, path):
        return importlib.import_module(name)
    # Its name is taken, as that of email.py is, or is none that Python can import.
    spec = importlib.util.spec_from_file_location(f"flow_file_{abs(hash(path)):x}", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _leads_to(name: str, path: Path) -> bool:
    try:
        spec = importlib.util.find_spec(name)
    except (ModuleNotFoundError, ValueError):
        return False
    return spec is not None and spec.origin is not None and Path(spec.origin).resolve() == path.resolve()


def _find(name: str) -> Celery:
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    location, _, attribute = name.partition(":")
    if location.endswith(".py") and Path(location).is_file():
        location = import_file(Path(location)).__name__
    try:
        if attribute:
            found = operator.attrgetter(attribute)(importlib.import_module(location))
        else:
            found = find_app(location, imp=importlib.import_module)
    except ModuleNotFoundError as error:
        if not f"{location}.".startswith(f"{error.name}."):
            raise
        raise Failure(f"There is no module {location!r}. Run this in your project's folder, or check -A.") from None
    except AttributeError:
        if location not in sys.modules:
            raise
        found = None
    if isinstance(found, Orchestrator):
        return found.app
    if isinstance(found, Celery):
        return found
    # In embedded mode there is no Celery application to find, and `app` may be a web framework's.
    if not attribute and location in sys.modules and (held := orchestrators_in(sys.modules[location])):
        if len(held) > 1:
            raise Failure(f"{location} has several Orchestrators. Name one, as in -A {location}:flows.")
        return held[0].app
    raise Failure(f"{name} is no Celery application or Orchestrator, and holds none. Give -A MODULE:NAME.")


def orchestrators_in(module: ModuleType) -> list[Orchestrator]:
    # Not `isinstance`, which would evaluate a lazy proxy such as Flask's `request`.
    return list(dict.fromkeys(value for value in vars(module).values() if issubclass(type(value), Orchestrator)))


@contextmanager
def importing(name: object) -> Iterator[None]:
    """Around users' imports: what they print stays out of stdout, and an error names its place in their code."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except (Failure, ConfigurationError):
        raise
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not _in_library(frame.filename)]
        place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
        place = "" if isinstance(error, SyntaxError) else place
        failure = Failure(f"Cannot import {name}: {type(error).__name__}: {error}{place}", Exit.USAGE)
        raise missing_extra(error) or failure from error


def _in_library(filename: str) -> bool:
    return filename.startswith(_LIBRARIES)
