import pytest

from orchestrator import Orchestrator
from orchestrator.testing import Harness
from tests.web.console import shop
from tests.web.console.reader import Reader


@pytest.fixture
def flows():
    return shop.register(Orchestrator())


@pytest.fixture
def harness(flows):
    with Harness(flows) as running:
        yield running


@pytest.fixture
def console(flows, harness):
    with Reader(flows) as reader:
        yield reader
