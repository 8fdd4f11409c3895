"""The steps of benchmarks.gpu_check. Each runs in its own process: python -m ... STEP SECONDS FINDINGS_FILE."""

from __future__ import annotations

import functools
import importlib.metadata
import json
import platform
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import autokernel
from autokernel.agents import starters
from autokernel.bundled import TASKS
from autokernel.graphs.load import import_source, load_task
from autokernel.hardware.bound import task_bound
from autokernel.hardware.targets import resolve_target
from autokernel.library.folder import Manifest, write_library
from autokernel.records import Backend, Target, Task
from autokernel.store import open_store
from benchmarks.baselines_tasks import DTYPES, LLAMA, ODD, build, emulate

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
OPTIMIZE_MINUTES = 4
PACKAGES = ("torch", "triton", "cupy", "cuda-bindings", "nvidia-cuda-nvrtc", "nvidia-ml-py", "numpy", "pytest")


@dataclass(frozen=True)
class Step:
    deadline: float
    findings: Path

    def left(self) -> float:
        return self.deadline - time.monotonic()

    def write(self, row: dict[str, Any]) -> None:
        with self.findings.open("a") as file:
            file.write(json.dumps(row) + "\n")

    @contextmanager
    def finding(self, **labels: Any) -> Iterator[dict[str, Any]]:
        """A row to fill in. An exception is recorded in it as a failure, and the step goes on."""
        row = labels | {"ok": True}
        try:
            yield row
        except Exception:
            row |= {"ok": False, "error": traceback.format_exc(limit=-3)[-1500:]}
        self.write(row)


def kernel_target() -> Target:
    return resolve_target("cuda" if GPU else "h100-sxm")


def absent(target: Target) -> Target:
    return target.model_copy(update={"device": None})


def starter(task: Task, backend: Backend) -> str:
    return starters.offer(task, kernel_target(), backend)[0].source


def compare(row: dict[str, Any], found: torch.Tensor, wanted: torch.Tensor, roundings: int = 4) -> None:
    """Record the largest difference as a share of the largest value, and fail the row past a few roundings."""
    allowed = roundings * max(torch.finfo(wanted.dtype).eps, 5e-6)
    difference = float((found.to(wanted.device).float() - wanted.float()).abs().max() / wanted.float().abs().max())
    row["ok"] = row["ok"] and difference <= allowed
    row["difference"] = f"{difference:.2e}"  # as text, since JSON has no NaN


def milliseconds(call: Callable[[], Any]) -> float:
    """The median time of a call. On a GPU it is taken with events, and the cache is cleared before each."""
    if GPU:
        from triton.testing import do_bench

        return float(do_bench(call, warmup=10, rep=60, return_mode="median"))
    from torch.utils.benchmark import Timer

    call()
    return 1e3 * Timer("call()", globals={"call": call}).blocked_autorange(min_run_time=0.05).median


def machine(step: Step) -> None:
    installed = {(found.name or "").lower(): found.version for found in importlib.metadata.distributions()}
    versions = {name: version for name, version in installed.items() if name.startswith(PACKAGES)}
    with step.finding(gpu=GPU, python=platform.python_version(), packages=versions) as row:
        row["hardware"] = resolve_target(DEVICE).hardware


def tests(step: Step) -> None:
    import pytest

    class Findings:
        @staticmethod
        def pytest_runtest_logreport(report: Any) -> None:
            if report.when == "call" or not report.passed:
                said = {} if report.passed else {"reason": report.longreprtext[-1500:]}
                step.write({"test": report.nodeid, "ok": not report.failed, "outcome": report.outcome, **said})

    flags = ["-m", "gpu", "-q", "--continue-on-collection-errors", "-p", "no:cacheprovider"]
    # Other tests' modules import packages that a GPU machine need not have.
    files = [str(path) for path in sorted(Path("tests").rglob("test_*.py")) if "mark.gpu" in path.read_text()]
    sys.exit(pytest.main([*flags, *files], plugins=[Findings()]))


def emulator(step: Step) -> None:
    """Each baseline at odd sizes, emulated and on the GPU. A rehearsal puts eager PyTorch in the GPU's place."""
    against = "the same kernel on the GPU" if GPU else "eager PyTorch on the CPU"
    for backend in kernel_target().backends:
        for index, (kernel, problem) in enumerate(ODD.items()):
            dtype = DTYPES[(index + (backend is Backend.CUDA)) % len(DTYPES)]
            with step.finding(kernel=kernel, backend=backend, dtype=dtype, against=against) as row:
                task = problem.task(dtype)
                source, loaded = starter(task, backend), load_task(task)
                reference, inputs = loaded.build(), loaded.inputs().args
                emulated, _ = emulate(absent(kernel_target()), task, source, reference, *inputs)
                real = build(task, source, reference.to(DEVICE).state_dict()) if GPU else reference
                compare(row, emulated, real(*(tensor.to(DEVICE) for tensor in inputs)))


def baselines(step: Step) -> None:
    """Each baseline beside eager and torch.compile. A rehearsal emulates the kernels, and gives them no time."""
    with step.finding(measure="copy", device=DEVICE) as row:
        block = torch.ones(2 ** (28 if GPU else 22), device=DEVICE)
        row["bytes_per_second"] = 2e3 * block.nbytes / milliseconds(block.clone)
    for problem in LLAMA if GPU else ODD.values():
        task, times = problem.task("bfloat16" if GPU else "float32"), {}
        loaded = load_task(task)
        with step.finding(kernel=problem.kernel, backend="torch", device=DEVICE) as row:
            with torch.device(DEVICE):
                reference, inputs = loaded.build(), loaded.inputs().args
            row["bound_ms"] = bound_ms = task_bound(task, resolve_target(DEVICE)).bound_ms
            for name, model in (("eager", reference), ("compile", torch.compile(reference, dynamic=False))):
                row[f"{name}_ms"] = times[name] = milliseconds(functools.partial(model, *inputs))
                row[f"{name}_share_of_bound"] = bound_ms / times[name]
        for backend in kernel_target().backends if times else ():
            evidence = "measured" if GPU else "emulated"
            with step.finding(kernel=problem.kernel, backend=backend, evidence=evidence, time_ms=None) as row:
                source = starter(task, backend)
                if GPU:
                    call = functools.partial(build(task, source, reference.state_dict()), *inputs)
                    compare(row, call(), reference(*inputs))
                    row["time_ms"] = ours = milliseconds(call)
                    row["share_of_bound"] = bound_ms / ours
                    row["speedup"] = {name: theirs / ours for name, theirs in times.items()}
                else:
                    compare(row, emulate(kernel_target(), task, source, reference, *inputs)[0], reference(*inputs))


def optimize(step: Step) -> None:
    """One whole run on the bundled Llama, then the applied model on new inputs, replayed as a CUDA graph."""
    path = TASKS / "models" / "llama.py"
    llama = import_source(path.read_text(), path)
    model = llama.get_model().eval().to(DEVICE, torch.bfloat16 if GPU else torch.float32)
    ids, other_ids = (llama.get_inputs()[0].to(DEVICE) for _ in range(2))
    wanted = model(other_ids)
    with tempfile.TemporaryDirectory() as runs:
        minutes = min(OPTIMIZE_MINUTES, 0.75 * step.left() / 60)  # the rest is for compiling the applied model
        result = autokernel.optimize(model, (ids,), target=DEVICE, minutes=minutes, runs_dir=runs, llm=[])
        step.write({"ok": True, "device": DEVICE, "result": result.model_dump(mode="json")})
        with step.finding(replayed_as_cuda_graph=False, kernels=len(result.kernels)) as row:
            library = result.library if result.kernels else right_kernels(Path(runs), result.run)
            applied = autokernel.apply(model, library)
            compare(row, replayed(applied, ids, other_ids) if GPU else applied(other_ids), wanted, roundings=8)
            row["replayed_as_cuda_graph"] = GPU
            row["hits"] = sum(each.hits for each in autokernel.hits(applied).values())
            row["ok"] &= row["hits"] > 0


def right_kernels(runs: Path, name: str) -> Path:
    """A library of a run's right kernels, fast or not: without any, a replay would show nothing."""
    with open_store(runs) as store:
        run = store.run(name)
        return write_library(runs / "right", Manifest(model=name, target=run.target), run.best()).path


def replayed(model: Callable[..., torch.Tensor], ids: torch.Tensor, other_ids: torch.Tensor) -> torch.Tensor:
    """The model's output for other_ids, from a CUDA graph that was captured on ids."""
    from torch._dynamo.utils import counters
    from torch._inductor.cudagraph_trees import get_manager

    for _ in range(3):
        model(ids)
    if get_manager(ids.device.index, create_if_none_exists=False) is not None:
        # The library's compile mode has Inductor capture the graph, and captures cannot be nested.
        if counters["inductor"]["cudagraph_skips"]:
            raise RuntimeError("Inductor left part of the applied model out of its CUDA graph")
        return model(other_ids)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = model(ids)
    ids.copy_(other_ids)
    graph.replay()
    return output


STEPS = {step.__name__: step for step in (machine, tests, emulator, baselines, optimize)}

if __name__ == "__main__":
    name, seconds, findings = sys.argv[1:]
    torch.manual_seed(0)
    with torch.set_grad_enabled(name == "tests"):
        STEPS[name](Step(time.monotonic() + float(seconds), Path(findings)))
