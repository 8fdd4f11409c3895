"""PyTorch's side of the comparison: a trusted worker each for eager and `torch.compile`, holding many tasks."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

from autokernel.errors import MachineError
from autokernel.harness.inductor import remember_probes
from autokernel.harness.problem import Problem
from autokernel.harness.remote import Budget, Remote, Site
from autokernel.harness.timing import Batch, Contest, Side, SideFailed
from autokernel.harness.wire import Rejected
from autokernel.harness.worker import Server
from autokernel.records import Baseline

_TRUSTED_SECONDS = 3600.0  # for each use of a baseline; max-autotune can take many minutes
_ROUNDS = 9


@dataclass(frozen=True)
class Launch:
    """One of `torch.compile`'s modes. The harness captures the CUDA graphs itself, alike for every side."""

    name: str
    inductor_mode: str
    graphs: bool


_DEFAULT = Launch("default", "default", graphs=False)
_WITH_GRAPHS = (Launch("reduce-overhead", "default", True), Launch("max-autotune", "max-autotune-no-cudagraphs", True))
_WITHOUT_GRAPHS = (Launch("max-autotune-no-cudagraphs", "max-autotune-no-cudagraphs", False),)


class _Host:
    """A trusted worker that is started when first needed, and again if it has died."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self._remote: Remote | None = None
        self._built: dict[str, Launch | None] = {}

    def side(self, problem: Problem, launch: Launch | None = None) -> Side:
        if self._remote is None or self._remote.closed:
            self._remote, self._built = Remote(self._site, Budget(_TRUSTED_SECONDS), confined=False), {}
        remote = self._remote
        remote.budget = Budget(_TRUSTED_SECONDS)
        if problem.key not in self._built:
            remote.ask(Server.load_reference, problem.key, problem.loaded.task)
        if self._built.get(problem.key, False) != launch:
            _build(remote, problem, launch)
            self._built[problem.key] = launch
        reset = partial(_build, remote, problem, launch) if problem.reference.traits.stateful else None
        return Side(remote, problem.key, trusted=True, reset=reset)

    def release(self, problem: Problem | None = None) -> None:
        """Free the last inputs and outputs, and a task's model if one is named."""
        if self._remote is not None and not self._remote.closed:
            self._remote.release([problem.key] if problem else [])
        if problem is not None:
            self._built.pop(problem.key, None)

    def close(self) -> None:
        if self._remote is not None:
            self._remote.close()


def _build(remote: Remote, problem: Problem, launch: Launch | None) -> None:
    reference = problem.reference
    remote.build(problem.key, problem.key, reference.init, reference.seed, reference.weights)
    if launch is not None:
        remote.ask(_remember_probes)
        remote.ask(Server.compile, problem.key, launch.inductor_mode, remote.site.inductor_options)


def _remember_probes(_: Server) -> None:
    remember_probes()


class Baselines:
    """`launches` holds each task's fastest mode, or why `torch.compile` fails on it."""

    def __init__(self, site: Site, launches: dict[str, Launch | str] | None = None) -> None:
        self.site = site
        self.launches = {} if launches is None else launches
        self._eager, self._compiled = _Host(site), _Host(site)

    def __enter__(self) -> Baselines:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._eager.close()
        self._compiled.close()

    def release(self, problem: Problem | None = None) -> None:
        self._eager.release(problem)
        self._compiled.release(problem)
        if problem is not None:
            self.launches.pop(problem.key, None)

    def sides(self, problem: Problem, compile: bool) -> tuple[list[Side], Launch | None]:
        """Eager, followed by `torch.compile` in its fastest mode if that is wanted and works."""
        if compile and problem.key not in self.launches:
            self.launches[problem.key] = self._fastest(problem)
        launch = self.launches[problem.key] if compile else None
        try:
            if isinstance(launch, Launch):
                return [self._eager.side(problem), self._compiled.side(problem, launch)], launch
            return [self._eager.side(problem)], None
        except Rejected as rejection:
            raise self.failure(problem, rejection) from None

    def measure(self, problem: Problem, compile: bool) -> Baseline:
        sides, launch = self.sides(problem, compile)
        try:
            contest = self._contest(problem, sides, launch is not None and launch.graphs)
        except SideFailed as failed:
            raise self.failure(problem, failed.rejection) from None
        self.release()
        return summary(contest, sides, launch)

    def failure(self, problem: Problem, rejection: Rejected) -> MachineError:
        """The error for a baseline that broke, although the same task ran in the judge."""
        self.close()
        return MachineError(f"PyTorch's own run of task {problem.loaded.task.name} failed: {rejection.reason}")

    def _fastest(self, problem: Problem) -> Launch | str:
        launches, capturable = [_DEFAULT], False
        if self.site.target.gpu is not None:
            fixed = not (problem.traits.random or problem.traits.stateful)
            capturable = fixed and not isinstance(self._try(self._eager, problem, None, graphs=True), str)
            launches += _WITH_GRAPHS if capturable else _WITHOUT_GRAPHS
        if asked := self.site.compile_mode:
            mode = next(each for each in (_DEFAULT, *_WITH_GRAPHS, *_WITHOUT_GRAPHS) if each.name == asked)
            launches = [replace(mode, graphs=mode.graphs and capturable)]
        results = {launch: self._try(self._compiled, problem, launch, launch.graphs) for launch in launches}
        times = {launch: result for launch, result in results.items() if not isinstance(result, str)}
        return min(times, key=times.__getitem__) if times else str(results[launches[0]])

    def _try(self, host: _Host, problem: Problem, launch: Launch | None, graphs: bool) -> float | str:
        """The time in one mode, or why it fails."""
        try:
            side = host.side(problem, launch)
            return self._contest(problem, [side], graphs).time_ms(side)
        except (Rejected, SideFailed) as failure:
            if self.site.target.gpu is not None:
                host.close()  # a failed capture or launch leaves the context unusable
            return (failure.rejection if isinstance(failure, SideFailed) else failure).reason

    def _contest(self, problem: Problem, sides: list[Side], graphs: bool) -> Contest:
        """Trusted code needs no new values for each call."""
        inputs = problem.draw()
        contest = Contest(
            self.site.target,
            sides,
            lambda count: Batch([inputs] * count),
            2 * problem.input_bytes,
            in_place=self.site.target.gpu is None,
            graphs=graphs,
        )
        contest.run(_ROUNDS, seconds=0.0)
        return contest


def summary(contest: Contest, sides: list[Side], launch: Launch | None) -> Baseline:
    eager_ms = contest.time_ms(sides[0])
    if launch is None:
        return Baseline(eager_ms=eager_ms)
    compile_ms = contest.time_ms(sides[1])
    return Baseline(eager_ms=eager_ms, compile_ms=compile_ms, compile_mode=launch.name, cuda_graphs=launch.graphs)
