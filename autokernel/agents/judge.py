"""Gets each candidate its verdict once, and lets a new best count only when a fresh check agrees."""

from __future__ import annotations

import math
from typing import Protocol

from autokernel.agents import sources
from autokernel.agents.archive import score, spills
from autokernel.agents.ledger import Ledger, OutOfTime
from autokernel.agents.settings import Checked, Checking, NewBest
from autokernel.agents.state import Context, Seed, TaskState
from autokernel.records import Status, Task, Verdict
from autokernel.store import Attempt

MIN_GAIN = 1.02  # a smaller one is not worth a second check
NOISE = 1.1  # two checks of one kernel can differ by this factor


class Evaluator(Protocol):
    """The part of the harness that the search uses. Both methods raise TaskError for a broken task."""

    def check(self, task: Task, source: str, *, fresh: bool = False, timeout: float | None = None) -> Verdict: ...

    def inspect(self, task: Task, source: str) -> Verdict: ...


class Judge:
    def __init__(self, context: Context, harness: Evaluator, ledger: Ledger) -> None:
        self.run, self.on_event = context.run, context.on_event
        self.harness, self.ledger = harness, ledger

    def offer(self, state: TaskState, seed: Seed, *, prune_against: Verdict | None = None) -> Attempt | None:
        """Judge a built-in proposer's candidate. A duplicate keeps its verdict; None means that the budget said no."""
        key = sources.fingerprint(seed.candidate.source)
        attempt = self.run.find(state.id, key)
        if attempt is None:
            if not self.ledger.may_try_built_in():
                return None
            attempt = self.run.add_candidate(
                state.id, seed.candidate, key, origin=seed.origin, parent_id=seed.parent_id
            )
            self.ledger.attempts += 1
        return self.check(state, attempt, prune_against=prune_against)

    def check(self, state: TaskState, attempt: Attempt, *, prune_against: Verdict | None = None) -> Attempt:
        """With `prune_against`, one that does not compile, or spills more than that, is not run."""
        if attempt.verdict:
            return attempt
        self.on_event(Checking(task=state.name, candidate=attempt.candidate))
        if prune_against:
            compiled = self.harness.inspect(state.job.task, attempt.candidate.source)
            if compiled.status is Status.COMPILE_ERROR:
                return self._store(state, attempt, compiled)
            if spills(compiled) > spills(prune_against):
                reason = f"Not run: it spills {spills(compiled)} bytes of registers."
                return self._store(state, attempt, compiled.model_copy(update={"reason": reason}))
        return self._store(state, attempt, self._check(state, attempt))

    def promote(self, state: TaskState) -> None:
        """Make the leading contender the task's best. Only a measured win needs the second check."""
        while leader := next((one for one in state.contenders if _promising(one, state.best)), None):
            if _wins(leader):
                self.on_event(Checking(task=state.name, candidate=leader.candidate, confirming=True))
                leader = self._store(state, leader, self._check(state, leader, fresh=True), fresh=True)
            if leader.latest and _beats(leader, state.best, 1.0):
                state.best = leader
                self.run.set_best(state.id, leader.id)
                self.on_event(NewBest(task=state.name, candidate=leader.candidate, verdict=leader.latest))

    def _check(self, state: TaskState, attempt: Attempt, *, fresh: bool = False) -> Verdict:
        """Raises OutOfTime if the run's time ends first: that says nothing of the candidate, so it is not stored."""
        if not self.ledger.has_time():
            raise OutOfTime
        left = self.ledger.seconds_left()
        with self.ledger.timing("confirm" if fresh else "check"):
            verdict = self.harness.check(
                state.job.task, attempt.candidate.source, fresh=fresh, timeout=left if math.isfinite(left) else None
            )
        if verdict.status is Status.TIMEOUT and not self.ledger.has_time():
            raise OutOfTime
        return verdict

    def _store(self, state: TaskState, attempt: Attempt, verdict: Verdict, *, fresh: bool = False) -> Attempt:
        attempt = self.run.add_verdict(attempt, verdict, fresh=fresh)
        state.record(attempt)
        self.on_event(Checked(task=state.name, candidate=attempt.candidate, verdict=verdict))
        return attempt


def _wins(attempt: Attempt | None) -> bool:
    return bool(attempt and attempt.latest and attempt.latest.win)


def _beats(attempt: Attempt, best: Attempt | None, margin: float) -> bool:
    if _wins(attempt) != _wins(best):
        return _wins(attempt)
    return score(attempt) > margin * score(best)


def _promising(attempt: Attempt, best: Attempt | None) -> bool:
    """Whether its first check beat both of the best's. A best that was lucky the first time is given some slack."""
    if not _beats(attempt, best, MIN_GAIN):
        return False
    if best is None or not _wins(best):
        return True
    return score(attempt) > min(score(best.model_copy(update={"confirmation": None})), NOISE * score(best))
