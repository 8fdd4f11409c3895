"""Triton kernels: counted where they run, compiled ahead of time for an absent GPU, and emulated on the CPU."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from autokernel.backends.monitor import Mode, Monitor
from autokernel.backends.patching import on_import
from autokernel.records import Target


def install(target: Target, mode: Mode, monitor: Monitor) -> None:
    """Hook Triton when it is imported, so that a candidate that does not use it pays nothing."""

    @contextmanager
    def hooked() -> Iterator[None]:
        def hook() -> None:
            from autokernel.backends.triton.hooks import launches_routed

            stack.enter_context(launches_routed(target, mode, monitor))

        with ExitStack() as stack, on_import("triton", hook):
            yield

    if mode is Mode.NATIVE and target.gpu is not None:
        monitor.while_watching(hooked)
    else:
        monitor.cleanup.enter_context(hooked())
