"""Races whole models against each other, each in its own worker."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

import torch
from torch import Tensor

from autokernel.graphs.load import Arguments
from autokernel.harness.remote import Budget, Remote, Site
from autokernel.harness.sandbox.messages import machine_memory
from autokernel.harness.statistics import Ratio, ratio
from autokernel.harness.tensors import Layout, duplicate
from autokernel.harness.timing import Batch, Contest, Side, SideFailed
from autokernel.harness.wire import Rejected
from autokernel.harness.worker import Server
from autokernel.records import Conditions, Status

_KEY = "entrant"
_ROUNDS = 10  # the fewest that give a 99% interval with a sample to spare


@dataclass(eq=False)
class Entrant:
    """`factory` is a cloudpickled function without arguments, which returns `f(*inputs) -> list of tensors`.

    The worker starts with its first race and lives until `close()`, since compiling a model takes a minute.
    """

    factory: bytes
    readable: Sequence[Path] = ()
    confined: bool = True
    importable: Sequence[Path] = ()
    timeout: float = 1800.0  # seconds for its work in one race
    _remote: Remote | None = field(default=None, init=False, repr=False)

    def __enter__(self) -> Entrant:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._remote is not None:
            self._remote.close()

    def ready(self, site: Site) -> Remote:
        if self._remote is None or self._remote.closed:
            self._remote = Remote(
                site,
                Budget(self.timeout),
                confined=self.confined,
                warm=True,
                readable=self.readable,
                importable=self.importable,
            )
            self._remote.ask(Server.adopt, _KEY, self.factory)
        else:
            self._remote.budget = Budget(self.timeout)
        return self._remote


@dataclass
class Result:
    """One entrant's race. With an `error`, the rest is empty."""

    outputs: list[Tensor] = field(default_factory=list)  # on the CPU
    time_ms: float | None = None
    peak_memory_bytes: int | None = None
    error: str | None = None
    samples: list[float] = field(default_factory=list, repr=False)


@dataclass(frozen=True)
class Race:
    results: dict[str, Result]
    conditions: Conditions | None = None

    def __getitem__(self, name: str) -> Result:
        return self.results[name]

    def ratio(self, baseline: str, candidate: str) -> Ratio:
        """The first's time over the second's: above 1 when the second is faster. Both must have finished."""
        return ratio(self[baseline].samples, self[candidate].samples)


def pooled(races: Sequence[Race]) -> Race:
    """Races of the same entrants as one, in which a round is a round of each. It holds no outputs."""
    results = {}
    for name in races[0].results:
        parts = [race[name] for race in races]
        samples = [sum(round_) for round_ in zip(*(part.samples for part in parts), strict=False)]
        results[name] = Result(
            time_ms=1e3 * median(samples) if samples else None,
            peak_memory_bytes=max(part.peak_memory_bytes or 0 for part in parts),
            error=next((part.error for part in parts if part.error), None),
            samples=samples,
        )
    return Race(results)


def run(site: Site, entrants: Mapping[str, Entrant], inputs: Sequence[Tensor], seconds: float) -> Race:
    """With `seconds` of 0 nothing is timed. An entrant that fails is closed, and the others race on."""
    arguments = Arguments(tuple(tensor.detach() for tensor in inputs))
    results: dict[str, Result] = {}
    remotes: dict[str, Remote] = {}

    def retire(name: str, rejection: Rejected) -> None:
        results[name] = Result(error=rejection.reason)
        remotes.pop(name, None)
        entrants[name].close()

    for name, entrant in entrants.items():
        try:
            remote = remotes[name] = entrant.ready(site)
            layouts = [_plausible(layout) for layout in remote.call(_KEY, arguments).outputs]
            results[name] = Result([duplicate(output) for output in remote.fetch("outputs", layouts)])
        except Rejected as rejection:
            retire(name, rejection)
    while remotes and seconds > 0:
        sides = {name: Side(remote, _KEY, trusted=not entrants[name].confined) for name, remote in remotes.items()}
        contest = Contest(site.target, list(sides.values()), lambda count: Batch([arguments] * count), 0, False)
        try:
            contest.run(_ROUNDS, seconds)
        except SideFailed as failed:
            retire(next(name for name, side in sides.items() if side is failed.side), failed.rejection)
            continue
        for name, side in sides.items():
            result = results[name]
            result.time_ms, result.samples = contest.time_ms(side), contest.samples(side)
            result.peak_memory_bytes = side.remote.peak_memory()
        return Race(results, contest.conditions)
    return Race(results)


def _plausible(layout: Layout) -> Layout:
    """No reference says what an entrant's outputs look like, so its word is checked before memory is given to it."""
    well_formed = (
        isinstance(getattr(torch, layout.dtype, None), torch.dtype)
        and len(layout.shape) == len(layout.strides)
        and min((*layout.shape, *layout.strides, 0)) == 0
    )
    if not well_formed or layout.nbytes > machine_memory() // 4:
        raise Rejected(Status.RUNTIME_ERROR, f"An output is malformed or too large to fetch: {layout!s:.200}")
    return layout
