"""Routes every Triton launch to the compiler, the interpreter or the GPU."""

from __future__ import annotations

from typing import Any

from triton.runtime.jit import JITFunction

from autokernel.backends.monitor import Mode, Monitor
from autokernel.backends.patching import patched
from autokernel.errors import KernelCompileError
from autokernel.records import Target


def install(target: Target, mode: Mode, monitor: Monitor) -> None:
    def refuse(kernel: JITFunction, *args: Any, **kwargs: Any) -> None:
        monitor.fail(
            KernelCompileError(
                f"{kernel.__name__} is a Triton kernel, and the target is {target.name}.",
                "Name a GPU, present or not, such as --target h100-sxm.",
            )
        )

    if target.gpu is None:
        monitor.cleanup.enter_context(patched(JITFunction, run=refuse))
