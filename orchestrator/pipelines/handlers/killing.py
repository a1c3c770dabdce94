"""Kills a script and all that it started. It also runs as a program, so it imports only the standard library."""

import contextlib
import os
import signal
import sys


def kill_session(leader: int) -> None:
    """Kill the leader's process group and, where there is a /proc, the other groups of its session."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)
    # `timeout` and `set -m` move a command to a group of its own.
    for name in os.listdir("/proc") if os.path.isdir("/proc") else ():
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if name.isdigit() and os.getsid(int(name)) == leader:
                os.killpg(os.getpgid(int(name)), signal.SIGKILL)


if __name__ == "__main__":
    kill_session(int(sys.argv[1]))
