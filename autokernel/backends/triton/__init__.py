"""Triton kernels: counted where they run, compiled ahead of time for an absent GPU, and emulated on the CPU."""

from __future__ import annotations

from autokernel.backends.monitor import Mode, Monitor
from autokernel.backends.patching import on_import
from autokernel.records import Target


def install(target: Target, mode: Mode, monitor: Monitor) -> None:
    """Hook Triton when it is imported, so that a candidate that does not use it pays nothing."""

    def hook() -> None:
        from autokernel.backends.triton import hooks

        hooks.install(target, mode, monitor)

    monitor.cleanup.enter_context(on_import("triton", hook))
