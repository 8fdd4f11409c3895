"""The search loop. It checks one candidate at a time on this thread, while LLM calls wait on others."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import closing, suppress

from autokernel.agents.calls import Calls
from autokernel.agents.judge import Evaluator, Judge
from autokernel.agents.ledger import Ledger, OutOfTime
from autokernel.agents.llm import connect
from autokernel.agents.roles import Team
from autokernel.agents.scheduler import Scheduler
from autokernel.agents.seeds import try_next_seed
from autokernel.agents.settings import Budget, Job, OnEvent, SearchSettings, Stopped
from autokernel.agents.state import Context, TaskState, restore
from autokernel.agents.tuner import Round
from autokernel.errors import MachineError, TaskError
from autokernel.records import Winner
from autokernel.store import Run

WAIT_SECONDS = 1.0  # between two reports, while there is only waiting to do


def search(
    jobs: Sequence[Job],
    harness: Evaluator,
    run: Run,
    settings: SearchSettings,
    budget: Budget,
    on_event: OnEvent | None = None,
) -> list[Winner]:
    """Find kernels for the jobs. Called again on the same run, it continues from what the run has stored.

    However it ends, `run.winners()` holds the best so far.
    """
    context = Context(run, settings, settings.backend_for(run.target), on_event or (lambda _: None))
    models = connect(settings, budget)
    with run.exclusive():
        run.recover_replies()
        ledger = Ledger(run, budget, context.on_event, has_llm=bool(models))
        try:
            with closing(Calls(run, models, ledger)) as calls, suppress(OutOfTime):
                _Loop(context, jobs, Judge(context, harness, ledger), calls).run()
        finally:
            with suppress(MachineError):  # a full disk must not hide the error that is on its way
                ledger.report(last=True)
    reason = ledger.refused or "every task is at a plateau or near its bound"
    context.on_event(Stopped(reason=reason, out_of_budget=ledger.refused is not None))
    return run.winners()


class _Loop:
    def __init__(self, context: Context, jobs: Sequence[Job], judge: Judge, calls: Calls) -> None:
        self.context, self.judge, self.calls, self.ledger = context, judge, calls, judge.ledger
        states = list({state.id: state for state in (restore(context.run, job) for job in jobs)}.values())
        self.scheduler = Scheduler(context, states, self.ledger)
        self.team = Team(context, states, calls, judge)
        self.round: Round | None = None

    def run(self) -> None:
        while (self.scheduler.open() or self.calls.in_flight or self.calls.answered) and self.ledger.has_time():
            self.calls.collect()
            self._ask()
            self.ledger.report()
            if not self._work():
                if not self.calls.in_flight:
                    break
                self.calls.collect(min(WAIT_SECONDS, self.ledger.seconds_left()))
            self.scheduler.retire(busy=self.round.state if self.round else None)
        self.scheduler.retire(busy=self.round.state if self.round else None)

    def _ask(self) -> None:
        """Keep the LLMs busy."""
        self.team.dispatch()
        while self.team.has_room() and (state := self.scheduler.to_ask()) and self.ledger.has_attempt():
            self.team.propose(state)
            self.team.dispatch()

    def _work(self) -> bool:
        """Do the most useful piece of work that needs the harness. False if there is none."""
        if state := self.scheduler.to_seed():
            self._on(state, lambda: try_next_seed(self.context, state, self.judge))
        elif self.calls.answered:
            exchange = self.calls.answered.popleft()
            self._on(self.team.states[exchange.call.task_id], lambda: self.team.take(exchange))
        elif current := self.round:
            self._on(current.state, lambda: self._tune(current))
        elif choice := self.scheduler.to_tune():
            self.round = Round(self.context, *choice)
        else:
            return False
        return True

    def _tune(self, current: Round) -> None:
        state, self.round = current.state, None
        if state.ended is not None:
            return
        if not self.scheduler.near_bound(state) and current.step(self.judge):
            self.round = current
        else:
            state.tuned(current.base)
            self.judge.promote(state)

    def _on(self, state: TaskState, work: Callable[[], None]) -> None:
        """A broken task costs that task, not the run."""
        try:
            work()
        except TaskError as error:
            self.scheduler.end(state, str(error), broken=True)
