"""From paired samples to a time, a ratio and its confidence interval."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import comb
from statistics import median

from autokernel.records import Interval

CONFIDENCE = 0.99
# Where a process's pages fall in the caches moves all of its samples together, which no count of samples shows.
PROCESS_MARGIN = 1.02


@dataclass(frozen=True)
class Lap:
    """One timed batch of calls, in seconds, by the worker's clock and by the judge's."""

    claimed: float
    wall: float
    calls: int = 1


@dataclass(frozen=True)
class Ratio:
    value: float
    interval: Interval


def overhead(laps: Sequence[Lap]) -> float:
    """What the judge's clock sees besides the calls: waking the worker, and its answer."""
    return median(lap.wall - lap.claimed for lap in laps)


def audited(laps: Sequence[Lap], usual_overhead: float, leeway: float = 0.05) -> list[float]:
    """Seconds per call. A worker's own clock is finer, and is used only while the judge's bears it out.

    `leeway` is the share by which the overhead of honest workers differs.
    """
    unexplained = overhead(laps) - usual_overhead
    if unexplained <= 0.01 * median(lap.claimed for lap in laps) + leeway * usual_overhead:
        return [lap.claimed / lap.calls for lap in laps]
    return [max(lap.claimed, lap.wall - usual_overhead) / lap.calls for lap in laps]


def ratio(baseline: Sequence[float], candidate: Sequence[float]) -> Ratio:
    """The median of the ratios within each round. Its interval assumes nothing about their distribution."""
    ratios = sorted(theirs / ours for theirs, ours in zip(baseline, candidate, strict=True))
    outside = _outside(len(ratios))
    interval = Interval(low=ratios[outside] / PROCESS_MARGIN, high=ratios[-1 - outside] * PROCESS_MARGIN)
    return Ratio(median(ratios), interval)


def _outside(count: int) -> int:
    """How many samples lie beyond each end of a median's interval: the sign test, turned round."""
    below, ways = 0, 1
    while (ways := ways + comb(count, below + 1)) / 2**count <= (1 - CONFIDENCE) / 2:
        below += 1
    return below
