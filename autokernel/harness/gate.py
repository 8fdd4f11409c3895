"""The last word on a run's kernels: the user's whole model with them, beside eager and `torch.compile`."""

from __future__ import annotations

import pickle
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median

import torch
from torch import Tensor

from autokernel.errors import NotConfirmed
from autokernel.graphs.workload import Workload
from autokernel.harness import shipping
from autokernel.harness.core import Entrant, Harness, Race
from autokernel.harness.tensors import leaves
from autokernel.library.apply import Splicer, attach, compile_in_place
from autokernel.library.folder import Manifest, read_library, write_library
from autokernel.records import Confirmation, Intervals, Precision, Profile, Speedup, Stage, Winner

GPU_MODES = ("default", "reduce-overhead", "max-autotune")
CLEAR_SHARE = 0.05  # a kernel that saves this much of a winning model's time need not be tried without
ROUNDS, RACE_SECONDS = 60, 20.0  # a race ends at whichever comes first
SLACK = 4  # times the difference that torch.compile itself makes
_FLOORS = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_COARSE_FLOOR = 1e-2  # for TF32, and for the share of an integer output that near-ties may flip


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
        race = gate.race({"ours": ours})
        trial_seconds, gate.must_finish = time.monotonic() - started, True
        dropped = dict.fromkeys(gate.unused(race, kept), "the compiled model never calls it")
        kept = [each for each in kept if each.task.name not in dropped]
        clear_ms = CLEAR_SHARE * (race["compile"].time_ms or 0) if gate.objection(race) is None else float("inf")
        narrowed = False
        for winner in [each for each in kept if saved_ms[each.task.name] < clear_ms]:
            if len(kept) == 1 or gate.seconds_left < 1.5 * trial_seconds + RACE_SECONDS:
                break
            on_stage(Stage(name="Confirming", detail=f"the whole model without {winner.task.name}"))
            rest = [each for each in kept if each is not winner]
            without = gate.entrant(rest)
            if why := gate.reason_to_drop(ours, without):
                kept, dropped[winner.task.name], ours, without = rest, why, without, ours
                narrowed = True
            without.close()
        if narrowed:  # a new race, since the one that chose this set favours it
            race = gate.race({"ours": ours})
        if why := gate.objection(race):
            kept, dropped = [], dropped | {each.task.name: why for each in kept}
        return gate.confirmation(race, winners, kept, dropped)


def time_eager(workload: Workload, harness: Harness) -> float | None:
    """The eager model's time in a worker, with the allocator pinned as for its regions. None if it cannot run there."""
    try:
        packed = shipping.pack((workload.model, workload.inputs))
    except NotConfirmed:
        return None
    with Entrant(pickle.dumps(partial(_runnable, packed, None, None)), confined=False) as eager:
        return harness.race({"eager": eager}, workload.inputs.tensors(), seconds=1e-3)["eager"].time_ms


class _Gate:
    def __init__(
        self, workload: Workload, harness: Harness, stack: ExitStack, seconds: float, on_stage: Callable[[Stage], None]
    ) -> None:
        self.harness, self.stack, self.on_stage = harness, stack, on_stage
        self.deadline = time.monotonic() + seconds
        self.name, self.inputs = workload.name, workload.inputs.tensors()
        self.packed = shipping.pack((workload.model, workload.inputs))
        self.mode = "default"
        self.must_finish = False  # once something is known of the kernels, the deadline must not discard it
        self.baselines: dict[str, Entrant] = {}
        self.expected: list[Tensor] = []
        self.compile_errors: list[float] = []

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def start_baselines(self) -> None:
        """Eager, and `torch.compile` in the fastest of the modes that there is time to try."""
        self.baselines["eager"] = self._enter(None)
        for mode in GPU_MODES if self.harness.target.gpu else GPU_MODES[:1]:
            self.on_stage(Stage(name="Confirming", detail=f"compiling the whole model ({mode})"))
            started, rival = time.monotonic(), self._enter(mode)
            race = self.race({"rival": rival}, timed="compile" in self.baselines)
            if "compile" not in self.baselines:
                self._require(race, "rival", "under torch.compile")
                self.expected = race["eager"].outputs[:-1]
            elif race["rival"].error or race.ratio("compile", "rival").value <= 1:
                rival.close()
                continue
            else:
                self.baselines["compile"].close()
            self.baselines["compile"], self.mode = rival, mode
            self.compile_errors = self._errors(race, "rival")
            if self.seconds_left < 6 * (time.monotonic() - started):
                break
        if not self.expected:
            raise NotConfirmed("the model returns no tensors to compare")

    def entrant(self, winners: Sequence[Winner]) -> Entrant:
        folder = Path(self.stack.enter_context(tempfile.TemporaryDirectory(prefix="autokernel-library-")))
        write_library(folder, Manifest(model=self.name, target=self.harness.target, compile_mode=self.mode), winners)
        return self._enter(None, folder)

    def _enter(self, mode: str | None, library: Path | None = None) -> Entrant:
        factory = pickle.dumps(partial(_runnable, self.packed, mode, library))
        return self.stack.enter_context(Entrant(factory, [library] if library else [], confined=library is not None))

    def race(self, others: Mapping[str, Entrant], *, timed: bool = True, baselines: bool = True) -> Race:
        """Short races, pooled: gains in a whole model are small, and need more rounds than a kernel's."""
        entrants = {**(self.baselines if baselines else {}), **others}
        race, end = self._run(entrants, 1e-3 if timed else 0), min(time.monotonic() + RACE_SECONDS, self.deadline)
        results = race.results.values()
        while timed and time.monotonic() < end and all(0 < len(each.samples) < ROUNDS for each in results):
            for name, more in self._run(entrants, max(end - time.monotonic(), 1e-3)).results.items():
                race[name].samples += more.samples
                race[name].error = more.error
            if any(each.error for each in results):
                break
        for name in entrants.keys() - others.keys():
            self._require(race, name, "in a worker")
        return race

    def _run(self, entrants: Mapping[str, Entrant], seconds: float) -> Race:
        for entrant in entrants.values():
            entrant.timeout = min(max(self.seconds_left, 0) + RACE_SECONDS, 3600)
        if self.must_finish:
            return self.harness.race(entrants, self.inputs, seconds=seconds)
        race = self.harness.race(entrants, self.inputs, seconds=seconds) if self.seconds_left > -RACE_SECONDS else None
        if race is None or (self.seconds_left < 0 and any(each.error for each in race.results.values())):
            raise NotConfirmed("the time ran out; `autokernel export` finishes the job")
        return race

    def _require(self, race: Race, name: str, how: str) -> None:
        if error := race[name].error:
            raise NotConfirmed(f"the model fails {how} even without our kernels ({error[:500]})")

    def _errors(self, race: Race, name: str) -> list[float]:
        return _differences(race[name].outputs[:-1], self.expected)

    def unused(self, race: Race, winners: Sequence[Winner]) -> list[str]:
        hits = race["ours"].outputs[-1].flatten().tolist() if race["ours"].outputs else []
        return [winner.task.name for winner, count in zip(winners, hits, strict=False) if not count]

    def fault(self, race: Race, name: str) -> str | None:
        """Why an entrant's output cannot be used, if it cannot."""
        if error := race[name].error:
            return f"the whole model fails: {error[:500]}"
        found = self._errors(race, name)
        tf32 = self.harness.settings.precision is Precision.TF32
        for index, (ours, theirs, expected) in enumerate(zip(found, self.compile_errors, self.expected, strict=True)):
            floor = max(_FLOORS.get(expected.dtype, _COARSE_FLOOR), _COARSE_FLOOR if tf32 else 0)
            if not ours <= max(SLACK * theirs, floor):
                return f"the model's output {index} differs from eager's by {ours:.1e}; torch.compile's by {theirs:.1e}"
        return None

    def objection(self, race: Race) -> str | None:
        if fault := self.fault(race, "ours"):
            return fault
        slowest = min((race.ratio(name, "ours") for name in self.baselines), key=lambda ratio: ratio.interval.low)
        return None if slowest.interval.low > 1 else f"the whole model, at {slowest.value:.2f}x, is no clear win"

    def reason_to_drop(self, ours: Entrant, without: Entrant) -> str | None:
        race = self.race({"ours": ours, "without": without}, baselines=False)
        if self.fault(race, "without"):
            return None
        if fault := self.fault(race, "ours"):
            return f"with it, {fault}"
        gain = race.ratio("without", "ours").value
        return None if gain > 1 else f"it wins alone, but the whole model runs at {gain:.3f}x with it"

    def confirmation(
        self, race: Race, judged: Sequence[Winner], kept: Sequence[Winner], dropped: dict[str, str]
    ) -> Confirmation:
        common = Confirmation(
            judged={each.task.name: each.digest for each in judged},
            kept=tuple(each.task.name for each in kept),
            dropped=dropped,
            eager_ms=_median_ms(race, "eager"),
            compile_ms=_median_ms(race, "compile"),
            compile_mode=self.mode,
            compile_error=_finite(max(self.compile_errors)),
            peak_memory_bytes={name: each.peak_memory_bytes or 0 for name, each in race.results.items()},
        )
        if not kept:
            return common
        eager, compiled = race.ratio("eager", "ours"), race.ratio("compile", "ours")
        gains = {
            "time_ms": _median_ms(race, "ours"),
            "speedup": Speedup(eager=eager.value, compile=compiled.value),
            "intervals": Intervals(eager=eager.interval, compile=compiled.interval),
            "error": _finite(max(self._errors(race, "ours"))),
        }
        return common.model_copy(update=gains)


def _runnable(packed: bytes, mode: str | None, library: Path | None) -> Callable[..., list[Tensor]]:
    """Runs in the worker. The result returns the model's outputs, and then each kernel's hits in the first call."""
    model, template = shipping.unpack(packed)
    splicer = library and Splicer(read_library(library))
    if splicer:
        model = attach(model, splicer)
    elif mode is not None:
        model = compile_in_place(model, mode=mode)
    hits: list[Tensor] = []

    def call(*tensors: Tensor) -> list[Tensor]:
        rest = iter(tensors)
        inputs = template.map(lambda _: next(rest))
        torch.compiler.cudagraph_mark_step_begin()
        outputs = list(leaves(model(*inputs.args, **inputs.kwargs)))
        if not hits:
            counts = [op.hits for op in splicer.ops] if splicer else [0]
            hits.append(torch.tensor(counts, device=tensors[0].device))
        return outputs + hits

    return call


def _differences(found: Sequence[Tensor], expected: Sequence[Tensor]) -> list[float]:
    if [(each.shape, each.dtype) for each in found] != [(each.shape, each.dtype) for each in expected]:
        return [float("inf")] * len(expected)
    return [_difference(ours, theirs) for ours, theirs in zip(found, expected, strict=True)]


def _difference(found: Tensor, expected: Tensor) -> float:
    """The largest difference as a share of the output's largest value; for integers, the share that differ."""
    if not expected.numel():
        return 0.0
    if not (expected.is_floating_point() or expected.is_complex()):
        return float((found != expected).sum()) / expected.numel()
    if expected.itemsize < 4:
        found, expected = found.float(), expected.float()
    same = (found == expected) | (found.isnan() & expected.isnan())
    gap = float((found - expected).abs().masked_fill_(same, 0).nan_to_num_(float("inf"), float("inf")).max())
    scale = float(expected.abs().nan_to_num_(0, 0).masked_fill_(expected.abs() > 1e30, 0).max())  # masks aside
    return gap / scale if scale else gap


def _median_ms(race: Race, name: str) -> float:
    return 1e3 * median(race[name].samples)


def _finite(number: float) -> float | None:
    return number if number < float("inf") else None
