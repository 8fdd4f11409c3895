"""The judge's handle on a worker. The worker runs only while the judge waits for it, and is stopped in between."""

from __future__ import annotations

import errno
import secrets
import struct
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Concatenate, ParamSpec

import cloudpickle
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from autokernel.backends import Mode
from autokernel.errors import MachineError
from autokernel.graphs.load import Arguments, LoadedTask
from autokernel.harness import pretrained, wire
from autokernel.harness.sandbox import Spawner
from autokernel.harness.statistics import Lap
from autokernel.harness.tensors import Arena, Layout, Slot, aligned, lay_out, raw_bytes, read_memory
from autokernel.harness.wire import Call, Piece, Rejected, Reply, Turn
from autokernel.harness.worker import Server
from autokernel.records import Precision, Status, Target

P = ParamSpec("P")
_START_SECONDS = 600.0
_OUTPUT_SHOWN = 3000


@dataclass(frozen=True)
class Site:
    """What all of a harness's workers have in common."""

    spawner: Spawner
    target: Target
    precision: Precision
    pids: set[int] = field(default_factory=set)  # of the live ones
    compile_mode: str | None = None
    inductor_options: dict[str, Any] = field(default_factory=dict)
    readable: tuple[Path, ...] = ()


@dataclass
class Budget:
    """The time left for a candidate's work. Only time in which one of its workers runs is taken from it."""

    total: float
    spent: float = 0.0
    reserved: float = 0.0

    @property
    def left(self) -> float:
        return self.total - self.spent - self.reserved

    @contextmanager
    def share(self, fraction: float) -> Iterator[None]:
        """Let a block use only part of what is left."""
        self.reserved = (1 - fraction) * self.left
        try:
            yield
        finally:
            self.reserved = 0.0


class Remote:
    """Any failure of the worker, from an exception to a crash, is raised as `Rejected`."""

    def __init__(
        self,
        site: Site,
        budget: Budget,
        mode: Mode = Mode.NATIVE,
        *,
        confined: bool = True,
        warm: bool = False,
        readable: Iterable[Path] = (),
        importable: Iterable[Path] = (),
    ) -> None:
        self.budget = Budget(_START_SECONDS)  # starting is not the candidate's work
        self.site = site
        self.arena = Arena.create()
        self.addresses: tuple[int, ...] = ()  # of the outputs of the last timed batch
        self.peak_device_memory: int | None = None
        self._free = 0  # where the arena's unused part starts
        self.closed = False
        try:
            self.worker = site.spawner.spawn(
                "autokernel.harness.worker:serve",
                confined=confined,
                warm=warm,
                readable=[*readable, *site.readable],
                importable=importable,
                fds=[self.arena.fd],
            )
        except BaseException:
            self.arena.close()
            raise
        site.pids.add(self.worker.pid)
        try:
            self.ask(Server.start, site.target, mode, site.precision, self.arena.fd, pretrained.cache())
        except Rejected as failure:
            self.close()
            raise MachineError(f"A worker could not start: {failure.reason}", "Run `autokernel doctor`.") from None
        self.budget = budget
        # Reading a stopped worker's memory needs the right to trace it, which some containers withhold.
        self.readable = site.target.gpu is None and self._can_peek()

    def __enter__(self) -> Remote:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self.site.pids.discard(self.worker.pid)
            self.worker.kill()
            self.arena.close()

    def peak_memory(self) -> int:
        """In bytes: of tensors on a GPU, or of the whole process on a CPU."""
        return self.peak_device_memory or self.worker.peak_memory()

    def ask(self, method: Callable[Concatenate[Server, P], Reply | None], *args: P.args, **kwargs: P.kwargs) -> Reply:
        request = cloudpickle.dumps((method, args, kwargs))
        with self._running() as deadline:
            wire.send(self.worker.socket, request)
            answer = wire.receive(self.worker.socket, wire.MAX_REPLY_BYTES, deadline)
        return self._read(answer)

    def build(self, key: str, name: str, init: Arguments, seed: int, weights: Mapping[str, Tensor]) -> None:
        slots = lay_out(list(weights.values()))
        self.write(slots, list(weights.values()))
        self.ask(Server.build, key, name, init, seed, dict(zip(weights, slots, strict=True)))

    def call(
        self,
        key: str,
        inputs: Arguments,
        seed: int = 0,
        variant: int | None = None,
        outputs: Sequence[Layout] = (),
        guarded: bool = False,
    ) -> Reply:
        (call,) = as_calls([inputs])
        self.write(call.slots, inputs.tensors())
        return self.ask(Server.call, key, call, seed, variant, [layout.nbytes for layout in outputs], guarded)

    def release(self, keys: Sequence[str] = ()) -> None:
        """Free these instances, and the pages of all inputs and outputs."""
        self.ask(Server.drop, keys)
        self.arena.release()

    def write(self, slots: Sequence[Slot], tensors: Sequence[Tensor]) -> None:
        real = [(slot, tensor) for slot, tensor in zip(slots, tensors, strict=True) if not tensor.is_meta]
        self.make_room([slot for slot, _ in real])
        for slot, tensor in real:
            self.arena.raw(slot).copy_(raw_bytes(tensor))

    def make_room(self, slots: Sequence[Slot]) -> None:
        self._free = aligned(slots[-1].end) if slots else 0
        self.arena.reserve(self._free)

    def export(self, group: str, pieces: Sequence[Piece]) -> list[Tensor]:
        """Bytes of tensors that the worker holds. They stay valid until the next request."""
        starts = [self._free]
        for piece in pieces:
            starts.append(aligned(starts[-1] + piece.count))
        self.arena.reserve(starts.pop())
        self.ask(Server.export, group, pieces, starts)
        return [self.arena.window(start, piece.count) for start, piece in zip(starts, pieces, strict=True)]

    def fetch(self, group: str, layouts: Sequence[Layout]) -> list[Tensor]:
        raws = self.export(group, whole(layouts))
        return [layout.view(raw) for layout, raw in zip(layouts, raws, strict=True)]

    def time(self, turn: Turn, tensors: Sequence[Tensor], wait: float = 0.0) -> Lap:
        """Run a timed batch. In place, the inputs appear and the outputs are fixed while the worker stands still."""
        slots = [slot for call in turn.calls for slot in call.slots]
        self.make_room(slots)
        if not turn.in_place and turn.remix is None:
            self.write(slots, tensors)
        self.peak_device_memory = self.ask(Server.prepare, turn).peak_memory
        if turn.in_place:
            self.write(slots, tensors)
        if wait:
            time.sleep(wait)
        start = time.perf_counter()
        with self._running() as deadline:
            wire.send(self.worker.socket, wire.GO)
            answer = wire.receive(self.worker.socket, wire.MAX_REPLY_BYTES, deadline)
            wall = time.perf_counter() - start
        if not answer.startswith(wire.DONE) or len(answer) % 8 != 1 or len(answer) == 1:
            self._read(answer)
            raise _forged()
        nanoseconds, *addresses = struct.unpack(f"<{len(answer) // 8}Q", answer[1:])
        self.addresses = tuple(addresses)
        return Lap(min(max(nanoseconds, 1) / 1e9, wall), wall, len(turn.calls))

    def peek(self, pieces: Sequence[Piece]) -> list[Tensor]:
        """Bytes of the last timed batch's outputs, taken from the stopped worker without its help."""
        copies = [torch.empty(piece.count, dtype=torch.uint8) for piece in pieces]
        for piece, copy in zip(pieces, copies, strict=True):
            known = piece.tensor < len(self.addresses)
            if not known or read_memory(self.worker.pid, self.addresses[piece.tensor] + piece.start, copy):
                raise Rejected(Status.INCORRECT, "A timed call returned fewer or smaller tensors than the reference.")
        return copies

    def _can_peek(self) -> bool:
        """Asks for a byte at address 0. The kernel checks the right to read before it finds that nothing is there."""
        return read_memory(self.worker.pid, 0, torch.empty(1, dtype=torch.uint8)) == errno.EFAULT

    @contextmanager
    def _running(self) -> Iterator[float]:
        """Lets the worker run, until the deadline that this yields."""
        start, seconds = time.monotonic(), max(self.budget.left, 1e-3)
        self.worker.socket.settimeout(seconds)
        self.worker.resume()
        try:
            yield start + seconds
        except BaseException as error:
            failure = self._explain(error)
            self.close()  # the conversation has lost its place
            if failure is None:
                raise
            raise failure from None
        finally:
            self.budget.spent += time.monotonic() - start
        self.worker.pause()

    def _explain(self, error: BaseException) -> Rejected | None:
        if isinstance(error, TimeoutError):
            total = self.budget.total - self.budget.reserved
            return Rejected(Status.TIMEOUT, f"No result in {total:g} s. Look for an endless loop, or raise --timeout.")
        if isinstance(error, ValueError):
            return _forged()
        if not isinstance(error, EOFError | ConnectionError):
            return None
        ended = self.worker.exit(wait=2)
        status = Status.OUT_OF_MEMORY if ended and ended.limit == "memory" else Status.RUNTIME_ERROR
        return Rejected(
            status, self._with_output(f"The process {ended or 'closed its connection'} before it answered.")
        )

    def _read(self, answer: bytes) -> Reply:
        try:
            reply = Reply.model_validate_json(answer)
        except ValueError:
            raise _forged() from None
        if reply.failure is Status.OK:
            raise _forged()
        if reply.failure is not None:
            compiling = reply.failure is Status.COMPILE_ERROR
            raise Rejected(reply.failure, self._with_output(reply.reason) if compiling else reply.reason)
        return reply

    def _with_output(self, reason: str) -> str:
        output = self.worker.output().strip()[-_OUTPUT_SHOWN:]
        return f"{reason}\nIts output:\n{output}" if output else reason


def secret() -> int:
    return secrets.randbits(63)


def send_by_value(loaded: LoadedTask, arguments: Arguments) -> None:
    """A candidate's worker can import neither the task nor the files beside it, yet may be given their objects."""
    cloudpickle.register_pickle_by_value(loaded.module)
    for leaf in pytree.tree_leaves((arguments.args, arguments.kwargs)):
        module = sys.modules.get(getattr(leaf, "__module__", None) or "")
        file = Path(getattr(module, "__file__", None) or "/")
        if loaded.task.path is not None and loaded.task.path.parent in (file.parent, file.parent.parent):
            cloudpickle.register_pickle_by_value(module)


def as_calls(batch: Sequence[Arguments]) -> tuple[Call, ...]:
    """Lays the tensors of several calls side by side in an arena."""
    slots = iter(lay_out([tensor for inputs in batch for tensor in inputs.tensors()]))
    calls = []
    for inputs in batch:
        own = tuple(next(slots) for _ in inputs.tensors())
        rest = iter(own)
        calls.append(Call(inputs.map(lambda _: next(rest)), own))  # noqa: B023
    return tuple(calls)


def whole(layouts: Sequence[Layout]) -> list[Piece]:
    return [Piece(index, 0, layout.nbytes) for index, layout in enumerate(layouts)]


def _forged() -> Rejected:
    return Rejected(Status.CHEATING, "The candidate wrote to the harness's connection. It may only return tensors.")
