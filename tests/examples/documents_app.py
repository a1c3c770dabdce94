"""What the workers load: examples/documents.py, with providers that leave notes and a model that can crash or fail."""

import os
import signal
import time
from pathlib import Path

from examples import documents

app = documents.app
NOTES = Path(os.environ["NOTES"])
summary_tokens = documents.summary_tokens


def wait_for_note(name):
    while not (NOTES / name).exists():
        time.sleep(0.002)


class Job(documents.Job):
    """The notes are named after the scan's first word."""

    def __init__(self, provider, scan):
        self.name = f"{scan.split()[0]}-{provider}"
        (NOTES / f"{self.name}-began").touch()
        wait_for_note(f"{scan.split()[0]}-thorough-began")  # so that there is always a call to stop
        super().__init__(provider, scan)

    def abort(self):
        (NOTES / f"{self.name}-aborted").touch()
        super().abort()


def interrupted_once(text):
    """For a text that begins with "Crash" or "Error", the first call gives two tokens, and does so at a note."""
    name = text.split()[0]
    if name in ("Crash", "Error") and not (NOTES / name).exists():
        yield from ["Wrong", " start"]
        wait_for_note(name)
        if name == "Error":
            raise ConnectionError("The model hung up.")
        os.kill(os.getpid(), signal.SIGKILL)
    yield from summary_tokens(text)


documents.Job = Job
documents.summary_tokens = interrupted_once
