"""All that differs between a CPU and a GPU: the clock, the cache flush, random state and the allocator."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from time import perf_counter_ns
from typing import Any

import torch
from torch import Tensor

from autokernel.harness.sandbox.messages import machine_memory
from autokernel.records import Precision, Target

Thunk = Callable[[], Any]
_M_PERTURB = -6  # glibc then fills each new block with the complement of the setting's low byte


class Cpu:
    """Also stands for an absent GPU, with `name` "cpu" to emulate and "meta" to compile."""

    def __init__(self, name: str = "cpu") -> None:
        self.name = name

    def start(self, precision: Precision) -> None:
        """Set up a worker's process. Candidates read the precision from PyTorch's flag, also in emulation."""
        if precision is Precision.TF32:
            torch.backends.cuda.matmul.allow_tf32 = True  # this sets the older and the newer flags alike

    def synchronize(self) -> None:
        """Wait for all work on the device."""

    def release(self) -> None:
        """Hand cached memory back, for the other processes on the device."""

    def free_memory(self) -> int:
        return machine_memory() // 2

    def peak_memory(self) -> int | None:
        """The most that tensors have held on the device since the last time this was asked."""
        return None

    def generators(self) -> list[torch.Generator]:
        return [torch.default_generator]

    def seed(self, seed: int) -> None:
        for generator in self.generators():
            generator.manual_seed(seed)

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        """Seed a block, and leave the caller's own random numbers as they were."""
        states = [(generator, generator.get_state()) for generator in self.generators()]
        self.seed(seed)
        try:
            yield
        finally:
            for generator, state in states:
                generator.set_state(state)

    @contextmanager
    def poisoned(self, sizes: Sequence[int]) -> Iterator[None]:
        """New tensors start as NaN in this block, so that an element that is never written shows."""
        mallopt = getattr(ctypes.CDLL(None), "mallopt", lambda option, value: 0)
        mallopt(_M_PERTURB, 0x100)
        try:
            yield
        finally:
            mallopt(_M_PERTURB, 0)

    def capture(self, call: Thunk) -> Thunk:
        """The call as a CUDA graph. A CPU has no launches to save."""
        return call

    def time(self, calls: Sequence[Thunk], captured: bool) -> tuple[int, list[Any]]:
        """The nanoseconds that the calls take together, and their results."""
        start = perf_counter_ns()
        results = [call() for call in calls]
        return perf_counter_ns() - start, results


class Gpu(Cpu):
    def __init__(self, name: str, cache_bytes: int) -> None:
        super().__init__(name)
        self._index = torch.device(name).index or 0
        self._cache_bytes = cache_bytes
        self._filler: Tensor | None = None
        self._side: torch.cuda.Stream | None = None

    def start(self, precision: Precision) -> None:
        super().start(precision)
        torch.cuda.set_device(self._index)
        self._filler = torch.empty(2 * self._cache_bytes, dtype=torch.uint8, device=self.name)

    def synchronize(self) -> None:
        torch.cuda.synchronize(self._index)

    def release(self) -> None:
        torch.cuda.empty_cache()

    def free_memory(self) -> int:
        cached = torch.cuda.memory_reserved(self._index) - torch.cuda.memory_allocated(self._index)
        return torch.cuda.mem_get_info(self._index)[0] + cached

    def peak_memory(self) -> int | None:
        peak = torch.cuda.max_memory_allocated(self._index) - 2 * self._cache_bytes
        torch.cuda.reset_peak_memory_stats(self._index)
        return peak

    def generators(self) -> list[torch.Generator]:
        torch.cuda.init()
        return [torch.default_generator, torch.cuda.default_generators[self._index]]

    @contextmanager
    def poisoned(self, sizes: Sequence[int]) -> Iterator[None]:
        # The caching allocator hands these blocks out again for requests of the same sizes.
        blocks = [torch.full((size,), 0xFF, dtype=torch.uint8, device=self.name) for size in sizes]
        del blocks
        yield

    def capture(self, call: Thunk) -> Thunk:
        side = self._side = self._side or torch.cuda.Stream()  # one for all: cuBLAS keeps a workspace for each
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            call()  # libraries set up their workspaces for a stream at its first use
        self.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=side):
            result = call()

        def replay() -> Any:
            graph.replay()
            return result

        return replay

    def time(self, calls: Sequence[Thunk], captured: bool) -> tuple[int, list[Any]]:
        """A graph holds all of its call's work. Any other call could use a second stream, so it runs between waits."""
        assert self._filler is not None
        milliseconds, results = 0.0, []
        for call in calls:
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            self._filler.zero_()
            if not captured:
                self.synchronize()
            start.record()
            results.append(call())
            if not captured:
                self.synchronize()
            end.record()
            self.synchronize()
            milliseconds += start.elapsed_time(end)
        return round(milliseconds * 1e6), results


def device_of(target: Target) -> Cpu:
    """Where a target's tensors live: on the CPU unless it is a GPU that is present."""
    return Gpu(target.device, target.cache_bytes) if target.gpu and target.device else Cpu()
