import threading

import pytest

from orchestrator.runtime.polling import Poller, Waiter
from orchestrator_stores.db.database import Database


@pytest.mark.parametrize("files", [{}, {"flows.db": b""}], ids=["no file", "no tables"])
def test_a_poll_creates_no_database_since_it_can_outlast_a_command_that_forbids_that(tmp_path, files):
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    woken = threading.Event()
    poller = Poller(Database(f"sqlite:///{tmp_path}/flows.db"))
    with poller.subscribed(Waiter("01900000-0000-7000-8000-000000000000", woken.set)):
        assert woken.wait(30)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == files
