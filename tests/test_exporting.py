import pytest
import torch

from autokernel import api, exporting
from autokernel.errors import InputError
from autokernel.hardware.targets import resolve_target
from autokernel.library.folder import read_library
from autokernel.records import (
    Backend,
    Candidate,
    Confirmation,
    Evidence,
    Interval,
    Intervals,
    Profile,
    RankedRegion,
    Speedup,
    Status,
    Verdict,
)
from autokernel.settings import RunSettings
from autokernel.store import open_store
from tests.library.making import captured, library_of

CPU = resolve_target("cpu")
WON = Verdict(status=Status.OK, evidence=Evidence.MEASURED, intervals=Intervals(eager=Interval(low=2, high=3)))
TIMES = {"calls": 1, "share": 0.5, "time_ms": 1, "bound_ms": 0, "limited_by": "memory", "recoverable_ms": 1}
PROFILE = Profile(
    model="model", target=CPU, regions=[RankedRegion(name=name, task=name, **TIMES) for name in ("sin", "cos")]
)


@pytest.fixture(scope="module")
def regions():
    return captured(lambda x: (x.sin(), x.cos()), torch.randn(4, 4))


@pytest.fixture
def run(tmp_path):
    with open_store(tmp_path / "runs") as store:
        yield store.create_run("optimize", "model", CPU, {})


def win(run, task, source):
    stored = run.add_task(task, "")
    attempt = run.add_candidate(stored.id, Candidate(source=source, proposer="user", backend=Backend.CPP), source)
    run.set_best(stored.id, run.add_verdict(attempt, WON).id)


def test_a_dropped_kernel_stays_dropped_and_a_new_one_voids_the_speedup(run, regions):
    for region in regions:
        win(run, region.task, "first")
    judged = {winner.task.name: winner.digest for winner in run.winners()}
    gain = Speedup(eager=2, compile=1.5)
    exporting.remember(
        run,
        Confirmation(judged=judged, kept=["sin"], dropped={"cos": "wrong"}, eager_ms=2, compile_ms=1.5, speedup=gain),
    )
    result = exporting.export(run, RunSettings(), PROFILE)
    assert ([kernel.name for kernel in result.kernels], result.speedup) == (["sin"], gain)

    win(run, regions[0].task, "second")
    result = exporting.export(run, RunSettings(), PROFILE, "the time ran out")
    assert ([kernel.name for kernel in result.kernels], result.speedup) == (["sin"], Speedup())
    assert result.left_alone == {"cos": "wrong"}
    assert "not measured: the time ran out" in result.summary


def test_only_a_finished_result_with_kernels_replaces_a_library(run, regions, tmp_path):
    earlier = library_of(tmp_path / "out", regions)
    settings = RunSettings(out=earlier.path)
    assert exporting.export(run, settings, PROFILE).library == run.folder / "library"
    win(run, regions[0].task, "first")
    assert exporting.export(run, settings, PROFILE, stopped=True).library == run.folder / "library"
    assert read_library(earlier.path) == earlier
    assert exporting.export(run, settings, PROFILE).library == earlier.path
    assert [kernel.source for kernel in read_library(earlier.path).kernels] == ["first"]


@pytest.mark.parametrize(
    ("ended", "said"),
    [
        ("--minutes is used up", "--minutes is used up"),
        (None, "the run ended before its turn"),
        ("nothing more to offer", "nothing more to offer. The fuser: Nothing in it can be fused."),
    ],
)
def test_the_fuser_is_blamed_only_for_a_region_that_had_its_turn(run, regions, ended, said):
    stored = run.add_task(regions[0].task, "")
    run.set_not_lowered(stored.id, "Nothing in it can be fused.")
    run.set_ended(stored.id, ended)
    assert exporting.export(run, RunSettings(), PROFILE).left_alone["sin"] == said


@pytest.mark.parametrize(("command", "said"), [("reward", "nothing to resume"), ("train", "has no library")])
def test_a_trainers_run_is_not_taken_for_a_models(tmp_path, command, said):
    with open_store(tmp_path) as store:
        store.create_run(command, "suite", CPU, {})
    for action in (api.resume, api.export):
        with pytest.raises(InputError, match=said) as refusal:
            action(tmp_path, None, {}, print)
        assert "--sft" in refusal.value.fix
