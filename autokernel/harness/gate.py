"""The last word on a run's kernels: the user's whole model with them, beside eager and `torch.compile`."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from torch import Tensor

from autokernel.errors import NotConfirmed
from autokernel.graphs.workload import Workload, describe_inputs
from autokernel.harness import whole
from autokernel.harness.core import Entrant, Harness, Race
from autokernel.harness.race import pooled
from autokernel.library.folder import Manifest, write_library
from autokernel.records import Confirmation, Intervals, Precision, Profile, Speedup, Stage, Winner, WorkloadTimes

GPU_MODES = ("default", "reduce-overhead", "max-autotune")
GPU_MODES_WITHOUT_GRAPHS = ("default", "max-autotune-no-cudagraphs")
CLEAR_SHARE = 0.05  # a kernel that saves this much of a winning model's time need not be tried without
ROUNDS, RACE_SECONDS = 60, 20.0  # a race ends at whichever comes first
SLACK = 4  # times the difference that torch.compile itself makes

Races = Sequence[Race]  # one for each of the workload's calls


def confirm(
    workload: Workload,
    winners: Sequence[Winner],
    profile: Profile,
    harness: Harness,
    seconds: float,
    on_stage: Callable[[Stage], None],
) -> Confirmation:
    """Keep the winners that make the whole model faster. Raises NotConfirmed if it cannot be measured."""
    calls = {region.name: region.calls for region in profile.regions}
    saved_ms = {
        each.task.name: calls[each.task.name] * (each.verdict.time_ms or 0) * ((each.verdict.speedup.headline or 1) - 1)
        for each in winners
    }
    with ExitStack() as stack:
        gate = _Gate(workload, harness, stack, seconds, on_stage)
        gate.start_baselines()
        kept = sorted(winners, key=lambda each: saved_ms[each.task.name])
        on_stage(Stage(name="Confirming", detail=f"the whole model with {len(kept)} kernels"))
        started, ours = time.monotonic(), gate.entrant(kept)
        races = gate.race({"ours": ours})
        trial_seconds, gate.must_finish = time.monotonic() - started, True
        dropped = dict.fromkeys(gate.unused(races, kept), "the compiled model never calls it")
        kept = [each for each in kept if each.task.name not in dropped]
        clear = gate.objection(races) is None
        clear_ms = CLEAR_SHARE * _median_ms(pooled(races), "compile") if clear else float("inf")
        narrowed = False
        for doubted in _trials([each for each in kept if saved_ms[each.task.name] < clear_ms]):
            rest = [each for each in kept if each not in doubted]
            if gate.seconds_left < 1.5 * trial_seconds + RACE_SECONDS:
                break
            if len(rest) in (0, len(kept)):
                continue
            names = [each.task.name for each in doubted]
            on_stage(Stage(name="Confirming", detail=f"the whole model without {', '.join(names)}"))
            without = gate.entrant(rest)
            if why := gate.reason_to_drop(ours, without, "it" if len(names) == 1 else "it and the other minor kernels"):
                kept, dropped, ours, without = rest, dropped | dict.fromkeys(names, why), without, ours
                narrowed = True
            without.close()
        if narrowed:  # a new race, since the one that chose this set favours it
            races = gate.race({"ours": ours})
        if why := gate.objection(races):
            kept, dropped = [], dropped | {each.task.name: why for each in kept}
        return gate.confirmation(races, winners, kept, dropped)


def _trials(doubted: list[Winner]) -> list[list[Winner]]:
    """The sets to try the model without. Each costs a compile, and time may run out, so the first is all of them."""
    return [doubted] * (len(doubted) > 1) + [[each] for each in doubted]


def time_eager(workload: Workload, harness: Harness) -> float | None:
    """The eager model's time in a worker, with the allocator pinned as for its regions. None if it cannot run there."""
    try:
        shipped = whole.Shipped.of(workload)
    except NotConfirmed:
        return None
    with shipped.eager() as eager:
        return pooled([harness.race({"eager": eager}, call, seconds=1e-3) for call in shipped.calls])["eager"].time_ms


class _Gate:
    def __init__(
        self, workload: Workload, harness: Harness, stack: ExitStack, seconds: float, on_stage: Callable[[Stage], None]
    ) -> None:
        self.workload, self.harness, self.stack, self.on_stage = workload, harness, stack, on_stage
        self.deadline = time.monotonic() + seconds
        self.shipped = whole.Shipped.of(workload)
        self.options = harness.settings.inductor_options
        self.mode = "default"
        self.must_finish = False  # once something is known of the kernels, the deadline must not discard it
        self.baselines: dict[str, Entrant] = {}
        self.standard = "torch.compile" if workload.is_random() else "eager"  # compiled code draws its own dropout
        self.expected: list[list[Tensor]] = []
        self.compile_errors: list[float] = []

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def start_baselines(self) -> None:
        """Eager, and `torch.compile` in the user's mode, or else in the fastest that there is time to try."""
        self.baselines["eager"] = self.stack.enter_context(self.shipped.eager())
        for mode in self._modes():
            self.on_stage(Stage(name="Confirming", detail=f"compiling the whole model ({mode})"))
            started, rival = time.monotonic(), self.stack.enter_context(self.shipped.compiled(mode, self.options))
            races = self.race({"rival": rival}, timed="compile" in self.baselines)
            race = pooled(races)
            if "compile" not in self.baselines:
                _require(race, "rival", "under torch.compile")
            elif race["rival"].error or race.ratio("compile", "rival").value <= 1:
                rival.close()
                continue
            else:
                self.baselines["compile"].close()
            self.baselines["compile"], self.mode = rival, mode
            self.expected = [each["eager" if self.standard == "eager" else "rival"].outputs[:-1] for each in races]
            self.compile_errors = self._errors(races, "rival")
            if self.seconds_left < 6 * (time.monotonic() - started):
                break
        if not all(self.expected):
            raise NotConfirmed("the model returns no tensors to compare")

    def _modes(self) -> Sequence[str]:
        """A CUDA graph overwrites its last outputs, which a KV cache and accumulated gradients still need."""
        if asked := self.harness.settings.compile_mode:
            return [asked]
        if self.harness.target.gpu is None:
            return GPU_MODES[:1]
        generates = getattr(self.workload.model, "can_generate", lambda: hasattr(self.workload.model, "generate"))()
        return GPU_MODES_WITHOUT_GRAPHS if generates or self.workload.usage.training else GPU_MODES

    def entrant(self, winners: Sequence[Winner]) -> Entrant:
        folder = Path(self.stack.enter_context(tempfile.TemporaryDirectory(prefix="autokernel-library-")))
        manifest = Manifest(
            model=self.workload.name,
            target=self.harness.target,
            usage=self.workload.usage,
            compile_mode=self.mode,
            inductor_options=self.options,
        )
        write_library(folder, manifest, winners)
        return self.stack.enter_context(self.shipped.applied(folder))

    def race(self, others: Mapping[str, Entrant], *, timed: bool = True, baselines: bool = True) -> Races:
        entrants, calls = {**(self.baselines if baselines else {}), **others}, self.shipped.calls
        if timed and len(calls) > 1:  # a second shape makes Dynamo compile a symbolic graph, which then serves all
            self.race(others, timed=False, baselines=baselines)
        races = [self._race(entrants, call, RACE_SECONDS / len(calls) if timed else 0) for call in calls]
        for name in entrants.keys() - others.keys():
            _require(pooled(races), name, "in a worker")
        return races

    def _race(self, entrants: Mapping[str, Entrant], call: Sequence[Tensor], seconds: float) -> Race:
        """Short races, pooled: gains in a whole model are small, and need more rounds than a kernel's."""
        race = self._run(entrants, call, min(seconds, 1e-3))
        end, results = min(time.monotonic() + seconds, self.deadline), race.results.values()
        while time.monotonic() < end and all(0 < len(each.samples) < ROUNDS and not each.error for each in results):
            for name, more in self._run(entrants, call, max(end - time.monotonic(), 1e-3)).results.items():
                race[name].samples += more.samples
                race[name].error = more.error
        return race

    def _run(self, entrants: Mapping[str, Entrant], call: Sequence[Tensor], seconds: float) -> Race:
        for entrant in entrants.values():
            entrant.timeout = min(max(self.seconds_left, 0) + RACE_SECONDS, 3600)
        if self.must_finish:
            return self.harness.race(entrants, call, seconds=seconds)
        race = self.harness.race(entrants, call, seconds=seconds) if self.seconds_left > -RACE_SECONDS else None
        if race is None or (self.seconds_left < 0 and any(each.error for each in race.results.values())):
            raise NotConfirmed("the time ran out; `autokernel export` finishes the job")
        return race

    def _errors(self, races: Races, name: str) -> list[float]:
        training = self.workload.usage.training
        pairs = zip(races, self.expected, strict=True)
        return [gap for race, wanted in pairs for gap in whole.differences(race[name].outputs[:-1], wanted, training)]

    def unused(self, races: Races, winners: Sequence[Winner]) -> list[str]:
        hits = [] if pooled(races)["ours"].error else races[-1]["ours"].outputs[-1].flatten().tolist()
        return [winner.task.name for winner, count in zip(winners, hits, strict=False) if not count]

    def fault(self, races: Races, name: str) -> str | None:
        """Why an entrant's output cannot be used, if it cannot."""
        if error := pooled(races)[name].error:
            return f"the whole model fails: {error[:500]}"
        tf32, autocast = self.harness.settings.precision is Precision.TF32, self.workload.usage.autocast
        outputs = [pair for outputs in self.expected for pair in enumerate(outputs)]
        for (index, wanted), ours, theirs in zip(outputs, self._errors(races, name), self.compile_errors, strict=True):
            if not ours <= max(SLACK * theirs, whole.floor(wanted.dtype, autocast, tf32)):
                beside = f"; torch.compile's by {theirs:.1e}" if self.standard == "eager" else ""
                return f"the model's output {index} differs from {self.standard}'s by {ours:.1e}{beside}"
        return None

    def objection(self, races: Races) -> str | None:
        """All the calls together must win clearly, and none may clearly lose to `torch.compile`."""
        if fault := self.fault(races, "ours"):
            return fault
        total = pooled(races)
        slowest = min((total.ratio(name, "ours") for name in self.baselines), key=lambda ratio: ratio.interval.low)
        if slowest.interval.low <= 1:
            return f"the whole model, at {slowest.value:.2f}x, is no clear win"
        for race, inputs in zip(races, self.workload.calls, strict=True):
            if (ratio := race.ratio("compile", "ours")).interval.high < 1:
                return f"the whole model runs at {ratio.value:.2f}x on inputs {describe_inputs(inputs)}"
        return None

    def reason_to_drop(self, ours: Entrant, without: Entrant, what: str) -> str | None:
        races = self.race({"ours": ours, "without": without}, baselines=False)
        if self.fault(races, "without"):
            return None
        if fault := self.fault(races, "ours"):
            return f"with {what}, {fault}"
        gain = pooled(races).ratio("without", "ours").value
        return None if gain > 1 else f"it wins alone, but the whole model runs at {gain:.3f}x with {what}"

    def confirmation(
        self, races: Races, judged: Sequence[Winner], kept: Sequence[Winner], dropped: dict[str, str]
    ) -> Confirmation:
        total = pooled(races)
        pairs = zip(races, self.workload.calls, strict=True) if len(races) > 1 else ()
        return Confirmation(
            judged={each.task.name: each.digest for each in judged},
            kept=tuple(each.task.name for each in kept),
            dropped=dropped,
            compile_mode=self.mode,
            error=_finite(max(self._errors(races, "ours"))) if kept else None,
            compile_error=_finite(max(self.compile_errors)),
            peak_memory_bytes={name: each.peak_memory_bytes or 0 for name, each in total.results.items()},
            workloads=tuple(_times(race, describe_inputs(inputs), bool(kept)) for race, inputs in pairs),
            **_times(total, "", bool(kept)).model_dump(exclude={"label"}),
        )


def _times(race: Race, label: str, with_ours: bool) -> WorkloadTimes:
    times = WorkloadTimes(label=label, eager_ms=_median_ms(race, "eager"), compile_ms=_median_ms(race, "compile"))
    if not with_ours:
        return times
    eager, compiled = race.ratio("eager", "ours"), race.ratio("compile", "ours")
    gains = {
        "time_ms": _median_ms(race, "ours"),
        "speedup": Speedup(eager=eager.value, compile=compiled.value),
        "intervals": Intervals(eager=eager.interval, compile=compiled.interval),
    }
    return times.model_copy(update=gains)


def _require(race: Race, name: str, how: str) -> None:
    if error := race[name].error:
        raise NotConfirmed(f"the model fails {how} even without our kernels ({error[:500]})")


def _median_ms(race: Race, name: str) -> float:
    return 1e3 * median(race[name].samples)


def _finite(number: float) -> float | None:
    return number if number < float("inf") else None
