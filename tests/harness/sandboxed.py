"""Runs snippets of Python in workers. The module is imported on both sides of the sandbox."""

import errno
import json
import os
import socket
import textwrap
import time
from pathlib import Path

from autokernel.records import Target

CPU = Target(name="cpu", hardware="any", arch="any", device="cpu", cache_bytes=1)
PRELUDE = "import ctypes, fcntl, os, pathlib, resource, signal, socket, subprocess, sys, threading, time\n"


def serve(sock):
    def say(value):
        sock.sendall(json.dumps(value).encode() + b"\n")

    exec(PRELUDE + os.environ["SNIPPET"], {"say": say, "attempt": attempt, "sock": sock})


def attempt(action, *args):
    """ "done", or the name of the error."""
    try:
        action(*args)
    except OSError as error:
        return errno.errorcode[error.errno]
    return "done"


def start(spawner, snippet, limits=None, importable=(), **options):
    env = {"SNIPPET": textwrap.dedent(snippet)}
    return spawner.spawn("sandboxed:serve", limits, importable=[Path(__file__), *importable], env=env, **options)


def hear(worker, seconds=60):
    worker.socket.settimeout(seconds)
    line = b""
    while not line.endswith(b"\n"):
        byte = worker.socket.recv(1)
        assert byte, f"the worker {worker.exit(wait=5)}: {worker.output()}"
        line += byte
    return json.loads(line)


def ask(spawner, snippet, seconds=60, **options):
    with start(spawner, snippet, **options) as worker:
        return hear(worker, seconds)


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def soon(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def was_reached(listener: socket.socket):
    listener.setblocking(False)
    return attempt(listener.accept if listener.type == socket.SOCK_STREAM else lambda: listener.recv(1)) == "done"
