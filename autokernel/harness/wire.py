"""What the judge and a worker say to each other.

Requests are pickled, since the worker trusts the judge. Replies are JSON or packed integers, checked on arrival: the
judge runs nothing that a worker sends.
"""

from __future__ import annotations

import socket
import struct
import time
from dataclasses import dataclass

from autokernel.graphs.load import Arguments
from autokernel.harness.tensors import Layout, Slot
from autokernel.records import KernelFacts, Record, Status

MAX_REPLY_BYTES = 1 << 20
GO = b"go"  # starts a prepared batch of timed calls
DONE = b"\0"  # starts the answer to that, in which nanoseconds and the outputs' addresses follow as 64-bit integers
_HEADER = struct.Struct("<Q")


class Rejected(Exception):
    """The candidate has failed, and this is the verdict."""

    def __init__(self, status: Status, reason: str, stage: str | None = None) -> None:
        super().__init__(status, reason, stage)
        self.status = status
        self.reason = reason
        self.stage = stage


class Reply(Record):
    """A worker's answer to one request. Nothing in it can make a verdict better than the tensors themselves do."""

    failure: Status | None = None
    reason: str = ""
    structure: str = ""
    outputs: tuple[Layout, ...] = ()
    aliased: bool = False  # an output shares memory with an input or a weight
    kernels: tuple[KernelFacts, ...] = ()
    warnings: tuple[str, ...] = ()
    variants: int = 1
    peak_memory: int | None = None  # on a GPU
    nanoseconds: tuple[int, ...] = ()  # of each repeated call, by the worker's own clock


@dataclass(frozen=True)
class Call:
    """The arguments of one call, with slots in place of tensors."""

    arguments: Arguments
    slots: tuple[Slot, ...]


@dataclass(frozen=True)
class Piece:
    """A run of bytes within one of the tensors that a worker holds."""

    tensor: int
    start: int
    count: int


@dataclass(frozen=True)
class Turn:
    """A batch of calls to be timed."""

    key: str
    calls: tuple[Call, ...]
    seed: int
    in_place: bool  # compute on the arena itself, which is filled only once the worker stands still
    warm_up: bool  # first make the calls untimed, on the values of the turn before
    graphs: bool  # replay each call as a CUDA graph
    remix: int | None = None  # derive the inputs from those of the turn before, with this seed


def send(sock: socket.socket, payload: bytes) -> None:
    sock.sendall(_HEADER.pack(len(payload)) + payload)


def receive(sock: socket.socket, limit: int | None = None, deadline: float | None = None) -> bytes:
    """Raises EOFError when the other end has gone, TimeoutError at the deadline and ValueError past the limit."""
    (length,) = _HEADER.unpack(_exactly(sock, _HEADER.size, deadline))
    if limit is not None and length > limit:
        raise ValueError(f"a message of {length} bytes")
    return _exactly(sock, length, deadline)


def _exactly(sock: socket.socket, count: int, deadline: float | None) -> bytes:
    data = bytearray()
    while len(data) < count:
        if deadline is not None:
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError
            sock.settimeout(left)
        if not (part := sock.recv(min(count - len(data), 1 << 20))):
            raise EOFError
        data += part
    return bytes(data)
