"""Loads a model file for a target, which may be a GPU that this machine lacks."""

from __future__ import annotations

from contextlib import nullcontext, suppress

from autokernel.backends import pretend
from autokernel.errors import ModelError
from autokernel.graphs.workload import Workload, load_workload
from autokernel.records import ModelFile, Target


def load_for(file: ModelFile, target: Target) -> Workload:
    """For an absent GPU nothing is allocated, unless the model reads tensor values to build itself or to run."""
    if not target.present:
        with suppress(ModelError):
            with pretend.gpu("meta"):
                workload = load_workload(file, "meta")
            workload.run()
            return workload
    device = target.device or "cpu"
    with pretend.gpu("cpu") if device == "cpu" else nullcontext():
        return load_workload(file, device)
