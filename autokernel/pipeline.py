"""The main job: capture, rank, write tasks, search, confirm, export."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from autokernel.agents.search import search
from autokernel.agents.settings import Event, Job
from autokernel.errors import NotConfirmed
from autokernel.exporting import export, remember, standing_confirmation
from autokernel.graphs.load import read_task
from autokernel.graphs.workload import Workload
from autokernel.hardware.bound import task_bound
from autokernel.harness.core import Harness
from autokernel.harness.gate import confirm
from autokernel.profiler import ranking
from autokernel.records import Profile, Result, Stage
from autokernel.settings import RunSettings
from autokernel.starting import Start, assign
from autokernel.store import Run
from autokernel.store.files import read_record, write_record

Watcher = Callable[[Event | Stage | Profile], None]

MIN_SHARE = 0.005  # no gain in a smaller region could be told from noise in the whole model
PROFILE_PART = 0.3  # of the time budget, at most
CONFIRM_PART, CONFIRM_SECONDS = 0.4, 900  # kept back for the whole model, which is compiled at least twice


def optimize(
    workload: Workload | None,
    starts: Sequence[Start],
    harness: Harness,
    run: Run,
    settings: RunSettings,
    watch: Watcher,
) -> Result:
    """Take a run from wherever it stands to its library. Only a run that has a profile can do without its workload."""
    seconds = math.inf if settings.budget.minutes is None else settings.budget.minutes * 60
    with _charged(run):
        profile = stored_profile(run) or rank(workload, harness, run, settings, watch, seconds * PROFILE_PART)
        watch(profile)
        jobs = _jobs(profile, starts, harness, run, settings)

    watch(Stage(name="Searching"))
    kept_back = min(seconds * CONFIRM_PART, CONFIRM_SECONDS) if run.target.present else 0
    minutes = settings.budget.minutes and (seconds - kept_back) / 60
    winners = search(
        jobs, harness, run, settings.search, settings.budget.model_copy(update={"minutes": minutes}), watch
    )

    if not run.target.present or not winners or standing_confirmation(run):
        return export(run, settings, profile)
    if workload is None:
        return export(run, settings, profile, "it was passed from Python, and is not stored")
    try:
        with _charged(run):
            remember(run, confirm(workload, winners, profile, harness, seconds - run.spend().seconds, watch))
    except NotConfirmed as failure:
        return export(run, settings, profile, failure.cause)
    return export(run, settings, profile)


def rank(
    workload: Workload | None, harness: Harness, run: Run, settings: RunSettings, watch: Watcher, seconds: float
) -> Profile:
    assert workload is not None
    precision, folder = settings.harness.precision, run.folder / "tasks"
    profile = ranking.profile(
        workload, run.target, harness, folder, precision=precision, seconds=seconds, on_stage=watch
    )
    write_record(run.folder / "profile.json", profile)
    return profile


def stored_profile(run: Run) -> Profile | None:
    """The run's profile, with its tasks where the run's folder is now."""
    if (found := read_record(run.folder / "profile.json", Profile)) is None:
        return None
    regions = [each.model_copy(update={"task": run.folder / "tasks" / each.task.name}) for each in found.regions]
    return found.model_copy(update={"regions": tuple(regions)})


def _jobs(profile: Profile, starts: Sequence[Start], harness: Harness, run: Run, settings: RunSettings) -> list[Job]:
    tasks = {region.name: read_task(region.task) for region in profile.regions}
    given = assign(starts, list(tasks.values()), harness)
    known = {stored.task.name for stored in run.tasks()}
    return [
        Job(
            task=tasks[region.name],
            bound=task_bound(tasks[region.name], run.target, settings.harness.precision),
            calls=region.calls,
            baseline_ms=region.time_ms,
            start_from=tuple(given.get(region.name, ())),
        )
        for region in profile.regions
        if region.share >= MIN_SHARE or region.name in given or region.name in known
    ]


@contextmanager
def _charged(run: Run) -> Iterator[None]:
    """Count the time against the run's budget, as the search counts its own."""
    start = time.monotonic()
    try:
        yield
    finally:
        run.add_seconds(time.monotonic() - start)
