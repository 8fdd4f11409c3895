"""Opens the pool that `--target` and `--cluster` stand for."""

from __future__ import annotations

from contextlib import AbstractContextManager

from autokernel.errors import InputError
from autokernel.hardware.targets import resolve_target
from autokernel.harness.core import Harness
from autokernel.pool.cluster import open_cluster
from autokernel.pool.core import Pool
from autokernel.pool.local import is_pinned, open_local
from autokernel.pool.work import Make
from autokernel.records import HarnessSettings, Target


def is_cluster(address: str | None) -> bool:
    """`local` lets a flag override `autokernel.toml`, or the address that a run began with."""
    return (address or "").strip() not in ("", "local")


def find_target(name: str | None, cluster: str | None, settings: HarnessSettings) -> Target:
    """What `--target` stands for. A cluster is asked, and holds nothing for this run afterwards."""
    if not is_cluster(cluster):
        return resolve_target(name)
    with open_pool(name, cluster, settings) as pool:
        return pool.target


def could_serve(target: Target, cluster: str | None) -> bool:
    """Whether a run's verdicts may hold where it would go on. Opening a cluster's pool finds out the rest."""
    if is_cluster(cluster):
        return target.present
    try:
        here = resolve_target(target.device or target.name)
    except InputError:
        return False
    return (here.hardware, here.present) == (target.hardware, target.present)


def open_pool(
    name: str | None,
    cluster: str | None,
    settings: HarnessSettings,
    make: Make = Harness,
    *,
    target: Target | None = None,
    threads: int | None = None,
    isolated: bool = False,
) -> AbstractContextManager[Pool]:
    """`target`, and on a CPU `threads`, say what `name` must come to, as for a run that goes on.

    With `isolated`, no task's code runs in this process, so one that crashes or hangs costs only its own request.
    """
    if cluster and is_cluster(cluster):
        if target is None and is_pinned(name):
            raise InputError(f"A cluster has no one {name}.", "Use --target cuda, or a GPU's name such as h100-sxm.")
        return open_cluster(cluster.strip(), target or name, settings, make, threads)
    return open_local(target or resolve_target(name), settings, make, is_pinned(name), isolated)
