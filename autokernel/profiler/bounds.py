"""Bounds for a list of task files, in which one bad file costs only its own row."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

from autokernel.errors import TaskError
from autokernel.graphs.load import read_task
from autokernel.hardware.bound import task_bound
from autokernel.records import Bound, Precision, Target


def bound_files(paths: Sequence[Path], target: Target, precision: Precision) -> Iterator[Bound | str]:
    """Each file's bound, or the reason why it has none."""
    for path in paths:
        try:
            yield task_bound(read_task(path), target, precision)
        except TaskError as error:
            yield str(error)
