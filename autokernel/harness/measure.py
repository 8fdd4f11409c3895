"""Times a candidate beside the baselines. Every timed call has new inputs, and its outputs are checked."""

from __future__ import annotations

import random
from dataclasses import dataclass
from math import prod
from statistics import median

import torch
from torch import Tensor

from autokernel.graphs.load import Arguments
from autokernel.harness.baselines import Baselines, summary
from autokernel.harness.probes import remix
from autokernel.harness.remote import Remote, secret
from autokernel.harness.tensors import Layout, duplicate
from autokernel.harness.timing import Batch, Contest, Side, SideFailed
from autokernel.harness.trial import MAIN, Trial, given, require_unchanged, stage
from autokernel.harness.wire import Call, Piece, Rejected
from autokernel.records import Baseline, Conditions, Intervals, Speedup, Status

ROUNDS = 30
LARGE_BYTES = 256 << 20  # from here inputs are remixed instead of drawn, and outputs are checked by samples
_WINDOWS = 64
_WINDOW_ELEMENTS = 1 << 14


@dataclass(frozen=True)
class Measurement:
    time_ms: float
    speedup: Speedup
    intervals: Intervals
    baseline: Baseline
    peak_memory_bytes: int
    conditions: Conditions | None


def measure(
    trial: Trial, baselines: Baselines, compile: bool, seconds: float, rounds: int = ROUNDS, mean_wait: float = 0.0
) -> Measurement:
    """Raises `Rejected` if the candidate goes wrong in a timed call."""
    problem, traits = trial.problem, trial.problem.traits
    others, launch = baselines.sides(problem, compile)
    graphs = launch is not None and launch.graphs
    with stage("timing"):
        trial.remote.release()  # as the baselines have: where a worker's old pages lay moved its time by up to 5%
        ours = Side(trial.remote, MAIN, trusted=False, reset=trial.rebuild if traits.stateful else None)
        in_place = ours.remote.readable and others[0].remote.readable and not problem.shapes_vary
        if problem.target.gpu is None and not ours.remote.readable:
            trial.warn("This machine does not let the judge read a worker's memory, so timing trusts the worker more.")
        referee = _Referee(trial, others[0], in_place)
        contest = Contest(
            problem.target,
            [ours, *others],
            referee.feed,
            problem.input_bytes + sum(layout.nbytes for layout in trial.usual.layouts),
            in_place,
            graphs,
            single=traits.random or traits.stateful or problem.shapes_vary or mean_wait > 0,
            inspect=referee.inspect,
            mean_wait=mean_wait,
        )
        try:
            contest.run(rounds, seconds)
        except SideFailed as failed:
            if failed.side is not ours:
                raise baselines.failure(problem, failed.rejection) from None
            with given("a timed call, captured in a CUDA graph" if graphs else "a timed call"):
                raise failed.rejection from None
        finally:
            baselines.release()
    time_ms = contest.time_ms(ours)
    if time_ms > 1.5e3 * median(lap.claimed / lap.calls for lap in ours.laps):
        trial.warn("The candidate's process reported less time than the judge saw pass. The judge's clock was used.")
    eager, *compiled = (contest.ratio(other, ours) for other in others)
    return Measurement(
        time_ms,
        Speedup(eager=eager.value, compile=compiled[0].value if compiled else None),
        Intervals(eager=eager.interval, compile=compiled[0].interval if compiled else None),
        summary(contest, others, launch),
        ours.remote.peak_memory(),
        contest.conditions,
    )


class _Referee:
    """Eager ran on the same inputs, so its outputs give a quick test. Only the float64 answer can reject."""

    def __init__(self, trial: Trial, eager: Side, in_place: bool) -> None:
        self._trial = trial
        self._problem = trial.problem
        self._eager = eager
        self._in_place = in_place
        self._large: Arguments | None = None

    def feed(self, count: int) -> Batch:
        problem = self._problem
        mixable = problem.has_data and not (problem.traits.changed_inputs or problem.reference.structured.binds_inputs)
        if problem.input_bytes < LARGE_BYTES or not mixable:
            return Batch([problem.draw() for _ in range(count)])
        if self._large is None:
            self._large = problem.draw().map(duplicate)
            return Batch([self._large])
        remix(self._large.tensors(), seed := secret())
        return Batch([self._large], seed)

    def inspect(self, batch: Batch, calls: tuple[Call, ...], seed: int) -> None:
        remote, problem, layouts = self._trial.remote, self._problem, self._trial.usual.layouts
        if self._eager.last is not None:  # a slow task is not the candidate's fault
            remote.budget.total += self._eager.last.wall
        changed = problem.traits.changed_inputs if self._in_place else ()
        with given("a timed call, with new values"):
            for index, (inputs, call) in enumerate(zip(batch.inputs, calls, strict=True)):
                if self._in_place:
                    require_unchanged(inputs.tensors(), [remote.arena.raw(slot) for slot in call.slots], but=changed)
                effects, eagers = (
                    [call.slots[at].layout.view(each.arena.raw(call.slots[at])) for at in changed]
                    for each in (remote, self._eager.remote)
                )
                first = index * len(layouts)
                if problem.shapes_vary or not all(map(torch.equal, effects, eagers)) or not self._agrees(first):
                    answer = problem.reference.answer(inputs, seed)
                    pieces = [Piece(first + at, 0, layout.nbytes) for at, layout in enumerate(answer.layouts)]
                    raws = self._read(remote, pieces)
                    outputs = [layout.view(raw) for layout, raw in zip(answer.layouts, raws, strict=True)]
                    if complaint := answer.fault(outputs, effects):
                        raise Rejected(Status.INCORRECT, f"{complaint}. Every call must do all of the work.")

    def _agrees(self, first: int) -> bool:
        for at, expected in enumerate(self._trial.usual.outputs):
            layout, pieces = _sampled(first + at, expected.layout)
            pairs = zip(self._read(self._trial.remote, pieces), self._read(self._eager.remote, pieces), strict=True)
            if not all(expected.agrees(layout.view(ours), layout.view(theirs)) for ours, theirs in pairs):
                return False
        return True

    def _read(self, remote: Remote, pieces: list[Piece]) -> list[Tensor]:
        return remote.peek(pieces) if self._in_place else remote.export("outputs", pieces)


def _sampled(tensor: int, layout: Layout) -> tuple[Layout, list[Piece]]:
    """The parts of an output to compare, and their layout: all of it, or both ends and secret windows between."""
    if layout.span != prod(layout.shape):
        return layout, [Piece(tensor, 0, layout.nbytes)]
    if layout.nbytes < LARGE_BYTES:
        return Layout(layout.dtype, (layout.span,), (1,)), [Piece(tensor, 0, layout.nbytes)]
    size, chance, last = layout.torch_dtype.itemsize, random.Random(secret()), layout.span - _WINDOW_ELEMENTS
    starts = [0, last, *(chance.randrange(last) for _ in range(_WINDOWS))]
    pieces = [Piece(tensor, start * size, _WINDOW_ELEMENTS * size) for start in starts]
    return Layout(layout.dtype, (_WINDOW_ELEMENTS,), (1,)), pieces
