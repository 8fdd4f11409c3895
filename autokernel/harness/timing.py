"""Times several workers in turns, on the same inputs, while all the others stand still."""

from __future__ import annotations

import ctypes
import os
import random
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from math import ceil
from statistics import median

import torch

from autokernel.graphs.load import Arguments
from autokernel.hardware import nvml
from autokernel.harness import statistics
from autokernel.harness.remote import Remote, as_calls, secret
from autokernel.harness.statistics import Lap, Ratio
from autokernel.harness.tensors import Slot
from autokernel.harness.wire import Call, Rejected, Turn
from autokernel.records import Conditions, Target

_BATCH_SECONDS = 2e-3  # long beside the judge's clock's noise, so that this clock can check a fast kernel too
_LONGEST_BATCH_SECONDS = 0.1
_MOST_CALLS = 32
_BATCH_BYTES = 9 << 20  # more would push a batch out of the cache that one call fits in
_WARM_UP_BELOW_SECONDS = 0.02  # a longer call does not feel the caches that the others left cold
_TIGHT = 1.09  # the ratio of an interval's ends at which more rounds are not worth their time
_GPU_LEEWAY = 0.25  # a GPU's overhead holds a cache flush and two waits for every call
_MOST_ROUNDS = 500
_MOST_RETAKEN = 30


@dataclass
class Side:
    """One instance in one worker."""

    remote: Remote
    key: str
    trusted: bool
    reset: Callable[[], None] | None = None  # builds a stateful model anew
    laps: list[Lap] = field(default_factory=list)
    last: Lap | None = None
    slots: tuple[Slot, ...] | None = None  # where the inputs of its last turn lie


class SideFailed(Exception):
    def __init__(self, side: Side, rejection: Rejected) -> None:
        super().__init__(side, rejection)
        self.side = side
        self.rejection = rejection


@dataclass(frozen=True)
class Batch:
    """The inputs of one round's calls."""

    inputs: list[Arguments]
    remix: int | None = None  # the seed that made them from those of the round before


@dataclass
class Contest:
    """Rounds in which each side runs the same batch, in a random order. `inspect` sees each round's results."""

    target: Target
    sides: Sequence[Side]
    feed: Callable[[int], Batch]
    call_bytes: int  # of one call's inputs and outputs
    in_place: bool
    graphs: bool = False
    single: bool = False  # one call a batch, and no warm-up
    inspect: Callable[[Batch, tuple[Call, ...], int], None] | None = None
    conditions: Conditions | None = None
    mean_wait: float = 0.0  # seconds of idleness before each turn, drawn from an exponential distribution
    _orders: list[list[Side]] = field(default_factory=list, init=False)

    def run(self, rounds: int, seconds: float) -> None:
        """At least `rounds` rounds, and more for up to `seconds` while any ratio is still loose."""
        with _one_thread(), ExitStack() as stack:
            calls, warm_up = self._calibrate()
            if self.target.gpu is None:
                stack.enter_context(_seated([side.remote.worker.pid for side in self.sides]))
            calm, retaken, deadline = self._conditions(), 0, time.monotonic() + seconds
            while (done := len(self.sides[0].laps)) < _MOST_ROUNDS:
                if done >= rounds and (time.monotonic() > deadline or (done % 5 == 0 and self._is_tight())):
                    break
                self._round(calls, warm_up)
                now = self._conditions()
                if now and calm and _is_disturbed(now, calm) and retaken < _MOST_RETAKEN:
                    retaken += 1
                    continue
                for side in self.sides:
                    side.laps += [side.last] if side.last else []
                if now:
                    self.conditions = _worse(self.conditions or now, now, retaken)

    def samples(self, side: Side) -> list[float]:
        """Seconds per call, one sample a round."""
        if side.trusted:
            return [lap.claimed / lap.calls for lap in side.laps]
        trusted = [statistics.overhead(each.laps) for each in self.sides if each.trusted]
        return statistics.audited(
            side.laps, median(trusted) if trusted else 0.0, _GPU_LEEWAY if self.target.gpu else 0.05
        )

    def time_ms(self, side: Side) -> float:
        return 1e3 * median(self.samples(side))

    def ratio(self, baseline: Side, candidate: Side) -> Ratio:
        return statistics.ratio(self.samples(baseline), self.samples(candidate))

    def _calibrate(self) -> tuple[int, bool]:
        """The calls in a batch, and whether to warm up before it. These first rounds also compile and map pages."""
        for _ in range(2):
            self._round(1, warm_up=False)
        seconds = [side.last.claimed for side in self.sides if side.last]
        if self.single or min(seconds) > _WARM_UP_BELOW_SECONDS:
            return 1, False
        self._round(1, warm_up=True)
        seconds = [side.last.claimed for side in self.sides if side.last]
        limits = (_LONGEST_BATCH_SECONDS / max(seconds), _BATCH_BYTES / max(self.call_bytes, 1), _MOST_CALLS)
        calls = max(1, min(ceil(_BATCH_SECONDS / min(seconds)), *map(int, limits)))
        if calls > 1:
            self._round(calls, warm_up=False)
        return calls, True

    def _round(self, count: int, warm_up: bool) -> None:
        batch, seed = self.feed(count), secret()
        calls = as_calls(batch.inputs)
        slots = tuple(slot for call in calls for slot in call.slots)
        tensors = [tensor for inputs in batch.inputs for tensor in inputs.tensors()]
        wait = self.mean_wait * random.Random(secret()).expovariate(1)
        for side in self._next_order():
            primed = side.slots == slots
            remix = batch.remix if primed and not self.in_place else None
            turn = Turn(side.key, calls, seed, self.in_place, warm_up and primed, self.graphs, remix)
            try:
                if side.reset is not None:
                    side.reset()
                side.last, side.slots = side.remote.time(turn, tensors, wait), slots
            except Rejected as rejection:
                raise SideFailed(side, rejection) from None
        if self.inspect is not None:
            self.inspect(batch, calls, seed)

    def _next_order(self) -> list[Side]:
        """Going first can cost a side 5%, so a secret order is followed by its reverse."""
        if not self._orders:
            order = random.Random(secret()).sample(self.sides, len(self.sides))
            self._orders = [order, order[::-1]]
        return self._orders.pop()

    def _is_tight(self) -> bool:
        first, *others = self.sides
        intervals = [self.ratio(other, first).interval for other in others]
        return all(interval.high / interval.low < _TIGHT or interval.high < 0.8 for interval in intervals)

    def _conditions(self) -> Conditions | None:
        return nvml.conditions(self.target, self.sides[0].remote.site.pids)


def _is_disturbed(now: Conditions, calm: Conditions) -> bool:
    """A large product runs into the power cap by itself, in a model too."""
    return bool(set(now.throttled) - {"power cap"}) or now.other_processes > calm.other_processes


def _worse(before: Conditions, now: Conditions, retaken: int) -> Conditions:
    """The worst state in which a sample was kept."""
    return Conditions(
        sm_mhz=min(filter(None, (before.sm_mhz, now.sm_mhz)), default=None),
        memory_mhz=min(filter(None, (before.memory_mhz, now.memory_mhz)), default=None),
        locked=before.locked and now.locked,
        throttled=tuple(dict.fromkeys(before.throttled + now.throttled)),
        other_processes=max(before.other_processes, now.other_processes),
        retaken_samples=retaken,
    )


@contextmanager
def _one_thread() -> Iterator[None]:
    """After a parallel op the judge's idle OpenMP threads would spin, on the cores of the worker being timed."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@contextmanager
def _seated(pids: Sequence[int]) -> Iterator[None]:
    """Keep the judge and each worker's main thread on one core, and the workers' other threads off it.

    Woken together, threads otherwise land on the same core, where a spinning one holds up the rest for milliseconds.
    """
    cores, core = os.sched_getaffinity(0), ctypes.CDLL(None).sched_getcpu()
    ours = {core} & cores or {min(cores)}

    def seat(main: set[int], others: set[int]) -> None:
        os.sched_setaffinity(0, main)
        for pid in pids:
            with suppress(OSError):  # the worker, or one of its threads, has ended
                for thread in map(int, os.listdir(f"/proc/{pid}/task")):
                    os.sched_setaffinity(thread, main if thread == pid else others)

    seat(ours, cores - ours or cores)
    try:
        yield
    finally:
        seat(cores, cores)
