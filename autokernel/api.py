"""What the command line and Python callers can do with runs. Each function opens what it needs, and closes it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from torch import nn

from autokernel import exporting, pipeline
from autokernel.agents import sources
from autokernel.agents.llm import connect
from autokernel.agents.settings import Budget, SearchSettings
from autokernel.errors import AutokernelError, InputError, MachineError
from autokernel.graphs.load import Arguments, read_task
from autokernel.graphs.workload import Workload, allows_tf32
from autokernel.hardware.targets import resolve_target
from autokernel.harness.core import Harness
from autokernel.library.folder import check_destination
from autokernel.pipeline import Watcher
from autokernel.profiler.loading import load_for
from autokernel.records import Precision, Profile, Result, Stage, Target, Verdict, digest
from autokernel.report.page import write_report
from autokernel.settings import RunSettings, read_settings
from autokernel.starting import absolute_spec, read_starts, user_candidate
from autokernel.store import Run, RunState, open_store

_NO_PROPOSERS = SearchSettings(fuser=False, starters=False, earlier=False, tuner=False)


def _unwatched(_: object) -> None:
    """The watcher of a run that nobody watches."""


def optimize(model: Callable[..., Any], example_inputs: Any, **settings: Any) -> Result:
    """Find kernels for a module or a function, and export them as a library for `autokernel.apply`.

    `example_inputs` is a tuple of arguments, a dict of keyword arguments or one tensor. `settings` are those of
    `autokernel.toml`, such as `llm`, `minutes`, `max_cost`, `target` and `out`. The model is left as it was.
    """
    model = getattr(model, "_orig_mod", model)
    inputs = Arguments.of(example_inputs)
    if not callable(model) or isinstance(model, type):
        raise InputError(f"Cannot optimize {model!r}.", "Pass a built torch.nn.Module, or a function.")
    if not inputs.tensors():
        raise InputError("example_inputs holds no tensor.", "Pass a tuple of arguments, a dict of them, or a tensor.")
    chosen = read_settings(**settings)
    device = next((str(each.device) for each in inputs.tensors() if each.device.type != "cpu"), "cpu")
    target = resolve_target(chosen.target or device)
    if target.present and target.device != device:
        raise InputError(f"The inputs are on {device}.", f"Move them and the model to {target.device}, the target.")
    with _in_eval_mode(model):
        workload = Workload(getattr(model, "__name__", type(model).__name__), model, inputs)
        return start(chosen, _unwatched, target, workload)


def start(
    settings: RunSettings, watch: Watcher, target: Target | None = None, workload: Workload | None = None
) -> Result:
    """Begin a run of the main job, on the model file that `settings` names unless a workload is given."""
    target = target or resolve_target(settings.target)
    _check_settings(settings, target)
    workload = workload or _load(settings, target, watch)
    assert workload is not None
    settings = _tried(workload, target, settings)
    with open_store(settings.runs_dir) as store, Harness(target, settings.harness) as harness:
        run = store.create_run("optimize", workload.name, target, _portable(settings))
        return _finish(run, workload, harness, settings, watch)


def resume(runs_dir: Path, name: str | None, changes: dict[str, Any], watch: Watcher) -> Result:
    """Continue a run. What it has spent counts against its budget, which `changes` may raise."""
    with _reopened(runs_dir, name) as (run, stored):
        settings = stored.changed(changes)
        _check_settings(settings, run.target)
        run.set_settings(_portable(settings))
        return _continue(run, settings, watch)


def export(runs_dir: Path, name: str | None, changes: dict[str, Any], watch: Watcher) -> Result:
    """Write a run's library. New kernels are confirmed first, afresh and in the whole model."""
    with _reopened(runs_dir, name) as (run, stored):
        settings = stored.changed(changes)
        if pipeline.stored_profile(run) is None:
            raise InputError(
                f"Run {run.id} has no profile, and so no kernels.", "Continue it with `autokernel resume`."
            )
        if settings.out is not None:
            check_destination(settings.out)
        idle = _NO_PROPOSERS.model_copy(update={"backend": settings.search.backend})
        return _continue(run, settings.model_copy(update={"search": idle, "budget": Budget(), "start_from": ()}), watch)


def profile(settings: RunSettings, watch: Watcher) -> tuple[str, Profile]:
    """Rank a model's regions, in a run of their own that `check` adds kernels to and `export` turns into a library."""
    target = resolve_target(settings.target)
    workload = _load(settings, target, watch)
    assert workload is not None
    settings = _tried(workload, target, settings)
    trusting = settings.harness.model_copy(update={"sandbox": False})  # no candidate runs
    with open_store(settings.runs_dir) as store, Harness(target, trusting) as harness:
        run = store.create_run("profile", workload.name, target, _portable(settings))
        with run.exclusive(), _marking_failure(run):
            found = pipeline.rank(workload, harness, run, settings, watch, math.inf)
        run.set_state(RunState.DONE)
        return run.id, found


def check(task_path: Path, candidate_path: Path, settings: RunSettings) -> Verdict:
    """Judge one candidate. If the task belongs to a run for this target, the verdict is stored with that run."""
    task = read_task(task_path)
    target = resolve_target(settings.target)
    candidate = user_candidate(candidate_path, target)
    with open_store(settings.runs_dir) as store:
        with Harness(target, settings.harness) as harness:
            verdict = harness.check(task, candidate.source)
        owner = task_path.resolve().parent.parent
        alike = (info.id for info in store.runs() if info.target == target and store.runs_dir / info.id == owner)
        if run_id := next(alike, None):
            run = store.run(run_id)
        else:
            run = store.create_run("check", task.name, target, _portable(settings))
            run.set_state(RunState.DONE)
            run.folder.rmdir()
        stored, key = run.add_task(task, sources.signature(task)), sources.fingerprint(candidate.source)
        if run.find(stored.id, key):  # each check is kept: the last may have had a longer timeout
            key = digest(f"{key} {run.spend().attempts}")
        run.add_verdict(run.add_candidate(stored.id, candidate, key), verdict)
    return verdict


def _check_settings(settings: RunSettings, target: Target) -> None:
    """Refuse at once what would otherwise fail after minutes of work."""
    settings.search.backend_for(target)
    if settings.out is not None:
        check_destination(settings.out)
    read_starts(settings.start_from, target)
    connect(settings.search, settings.budget)


def _load(settings: RunSettings, target: Target, watch: Watcher) -> Workload | None:
    if settings.model is None:
        return None
    watch(Stage(name="Loading", detail=str(settings.model.path)))
    return load_for(settings.model, target)


def _tried(workload: Workload, target: Target, settings: RunSettings) -> RunSettings:
    """Run the model once, so that its errors come before a run is made. If it uses TF32, so must the baselines."""
    workload.run()
    return settings.changed({"precision": Precision.TF32}) if target.gpu and allows_tf32() else settings


def _portable(settings: RunSettings) -> dict[str, Any]:
    """The settings as they are stored, so that the run can be resumed from any directory."""
    model = settings.model and settings.model.model_copy(update={"path": settings.model.path.absolute()})
    starts = map(absolute_spec, settings.start_from)
    absolute = {"model": model, "out": settings.out and settings.out.absolute(), "start_from": tuple(starts)}
    return settings.model_copy(update=absolute).model_dump(mode="json")


@contextmanager
def _reopened(runs_dir: Path, name: str | None) -> Iterator[tuple[Run, RunSettings]]:
    with open_store(runs_dir) as store:
        run = store.run(name)
        if run.info().command == "check":
            raise InputError(
                f"Run {run.id} is a single check.", "Name a run of optimize or profile: `autokernel runs`."
            )
        with run.exclusive():
            yield run, RunSettings.model_validate(run.info().settings)


def _continue(run: Run, settings: RunSettings, watch: Watcher) -> Result:
    here = resolve_target(run.target.device or run.target.name)
    if (here.hardware, here.present) != (run.target.hardware, run.target.present):
        raise InputError(
            f"Run {run.id} was made for {run.target.hardware} on another machine, and its verdicts do not hold here.",
            "Start a new run, with --start-from and this run's library.",
        )
    workload = _load(settings, run.target, watch)
    if workload is None and pipeline.stored_profile(run) is None:
        raise InputError(f"Run {run.id} stopped before it had a profile.", "Call autokernel.optimize again.")
    with Harness(run.target, settings.harness) as harness:
        run.set_state(RunState.RUNNING)
        return _finish(run, workload, harness, settings, watch)


def _finish(run: Run, workload: Workload | None, harness: Harness, settings: RunSettings, watch: Watcher) -> Result:
    """Run the pipeline. However it ends, the best so far is exported."""
    with run.exclusive(), _marking_failure(run):
        try:
            result = pipeline.optimize(
                workload, read_starts(settings.start_from, run.target), harness, run, settings, watch
            )
        except (KeyboardInterrupt, AutokernelError) as stop:
            found = pipeline.stored_profile(run)
            if found is None or (isinstance(stop, AutokernelError) and not run.winners()):
                raise
            result = exporting.export(run, settings, found, "the run was stopped early", stopped=True)
            if isinstance(stop, AutokernelError):
                stop.fix += f"\nThe best so far is in {result.library}. `autokernel resume {run.id}` continues."
                raise
            return _reported(run, result, RunState.INTERRUPTED)
    return _reported(run, result, RunState.DONE)


def _reported(run: Run, result: Result, state: RunState) -> Result:
    run.set_state(state, result.model_dump(mode="json"))
    write_report(run, pipeline.stored_profile(run), result)
    return result


@contextmanager
def _marking_failure(run: Run) -> Iterator[None]:
    try:
        yield
    except BaseException as stop:
        with suppress(MachineError):  # a full disk must not hide the error that is on its way
            run.set_state(RunState.INTERRUPTED if isinstance(stop, KeyboardInterrupt) else RunState.FAILED)
        raise


@contextmanager
def _in_eval_mode(model: Callable[..., Any]) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()} if isinstance(model, nn.Module) else {}
    try:
        for module in modes:
            module.training = False
        yield
    finally:
        for module, training in modes.items():
            module.training = training
