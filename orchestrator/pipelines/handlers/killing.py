"""A program that kills a script and all that it started, unless it is told in time that the script has ended.

A killed worker can end nothing, but its end of this program's standard input closes. It imports only the standard
library, and exits with 1 if it has killed.
"""

import contextlib
import glob
import os
import select
import signal
import sys


def kill_session(leader: int) -> None:
    """Kill the leader's process group and, where there is a /proc, the other groups of its session."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)
    # `timeout` and `set -m` move a command to a group of its own.
    for name in glob.glob("[0-9]*", root_dir="/proc"):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if os.getsid(int(name)) == leader:
                os.killpg(os.getpgid(int(name)), signal.SIGKILL)


if __name__ == "__main__":
    readable, _, _ = select.select([0], [], [], float(sys.argv[2]))
    if not (readable and os.read(0, 1)):
        kill_session(int(sys.argv[1]))
        sys.exit(1)
