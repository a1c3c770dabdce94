"""The `flow_harness` fixture. Every pytest run imports this, so it imports the engine only when used."""

from __future__ import annotations

import contextlib
import pkgutil
from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from orchestrator.facade import Orchestrator
    from orchestrator.testing import Harness


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini("orchestrator", "The Orchestrator that flow_harness drives, as module:name.")


@pytest.fixture
def flow_harness(request: pytest.FixtureRequest) -> Iterator[Harness]:
    """A running `Harness` for the Orchestrator of the test: its `flows` fixture, its module's, or the configured one.

    A `flow_database` fixture, if there is one, gives the harness its database.
    """
    from orchestrator.testing import Harness

    database = None
    with contextlib.suppress(pytest.FixtureLookupError):
        database = request.getfixturevalue("flow_database")
    flows = _orchestrator(request)
    for fixture in flows.engine.integration.pytest_fixtures:
        request.getfixturevalue(fixture)
    with Harness(flows, database) as harness:
        yield harness


def _orchestrator(request: pytest.FixtureRequest) -> Orchestrator:
    from orchestrator.facade import Orchestrator

    candidates = [value for value in vars(request.module).values() if type(value) is Orchestrator]
    if not isinstance(getattr(request.module, "flows", None), Orchestrator):
        with contextlib.suppress(pytest.FixtureLookupError):
            candidates = [request.getfixturevalue("flows")]
    if not candidates and (name := request.config.getini("orchestrator")):
        candidates = [pkgutil.resolve_name(name)]
    if len(set(candidates)) != 1 or not isinstance(candidates[0], Orchestrator):
        pytest.fail(
            "flow_harness needs to know one Orchestrator. Import it into the test module, define a `flows` fixture, "
            "or set `orchestrator = module:name` in pytest's configuration.",
            pytrace=False,
        )
    return candidates[0]
