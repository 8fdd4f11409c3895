"""CUDA C++ candidates: launched through CuPy on a GPU, or compiled with NVRTC and emulated without one."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager

from autokernel.backends.cuda import extension, native, stand_in
from autokernel.backends.cuda.absent import AbsentGpu
from autokernel.backends.monitor import Mode, Monitor
from autokernel.backends.patching import on_import
from autokernel.records import Backend, Target


def install(target: Target, mode: Mode, monitor: Monitor) -> None:
    """Hook CuPy and `load_inline`. Nothing is imported or built until a candidate uses them."""
    if Backend.CUDA not in target.backends:
        return

    def once_imported(module: str, hook: Callable[[], AbstractContextManager[object]]) -> None:
        def enter() -> None:
            monitor.cleanup.enter_context(hook())

        monitor.cleanup.enter_context(on_import(module, enter))

    if mode is Mode.NATIVE:
        once_imported("cupy", functools.partial(native.watching_cupy, target, monitor))
    else:
        monitor.cleanup.enter_context(stand_in.importable(AbsentGpu(target, mode, monitor)))
        once_imported("torch.utils.cpp_extension", functools.partial(extension.compiling_only, target, monitor))
