"""Becomes `sitecustomize` in every Python process of a test's Ray cluster.

It stops any process that turns to an address outside this machine, and kills the first
that opens a file whose name begins with "fatal".
"""

import os
import signal
import sys
from pathlib import Path

NOTES = Path(os.environ["RAY_WATCH_NOTES"])
LOOPBACK = {"127.0.0.1", "::1", "localhost"}


def host_in(event, args):
    if event in ("socket.getaddrinfo", "socket.gethostbyname"):
        return args[0]
    if event in ("socket.connect", "socket.bind", "socket.sendto") and isinstance(args[1], tuple):
        return args[1][0]
    return None


def watch(event, args):
    if (host := host_in(event, args)) and host not in LOOPBACK:
        (NOTES / f"outside {event} {host}").touch()
        raise PermissionError(f"{host} is not loopback")
    if event == "open" and Path(str(args[0])).name.startswith("fatal"):
        is_input = str(args[0]).endswith(".npy")
        if is_input and not any(NOTES.glob("killed *")):
            (NOTES / f"killed {os.getpid()}").touch()
            os.kill(os.getpid(), signal.SIGKILL)


sys.addaudithook(watch)
