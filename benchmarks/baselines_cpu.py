"""Times the C++ baselines beside eager PyTorch, at the shapes of small real models.

python -m benchmarks.baselines_cpu [--only NAME...]

Calls go round copies of the layer whose weights add up to `--megabytes`, so that they come from memory, as in a model.
"""

from __future__ import annotations

import argparse
import copy
import statistics
import time
from collections.abc import Sequence

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from autokernel.agents import starters
from autokernel.graphs.load import import_source, load_task
from autokernel.hardware.targets import resolve_target
from autokernel.records import Backend
from benchmarks.baselines_tasks import DTYPES, SDPA, Problem, heads

MAX_COPIES = 256


def _linear(m: int, k: int, n: int, activation: str = "") -> Problem:
    weights = {"w": f"randn({n}, {k}) / 30", "b": f"randn({n})"}
    return Problem("matmul", f"{activation}(F.linear(x, self.w, self.b))", {"x": f"randn(1, {m}, {k})"}, weights)


def _gated(m: int) -> Problem:
    weights = dict.fromkeys(("gate", "up"), "randn(1536, 576) / 24")
    return Problem(
        "matmul", "F.silu(F.linear(x, self.gate)) * F.linear(x, self.up)", {"x": f"randn({m}, 576)"}, weights
    )


def _convolution(channels: int, filters: int, size: int, taps: int, stride: int = 1) -> Problem:
    forward = f"F.conv2d(x, self.w, self.b, {stride}, {taps // 2}).relu()"
    weights = {"w": f"randn({filters}, {channels}, {taps}, {taps}) / 30", "b": f"randn({filters})"}
    return Problem("convolution", forward, {"x": f"randn(1, {channels}, {size}, {size})"}, weights)


_DECODE = {"q": "randn(1, 9, 1, 64)", "k": "randn(1, 3, 512, 64)", "v": "randn(1, 3, 512, 64)"}
_MASKED = heads(128, 12, 12, 12, width=32) | {"mask": "torch.rand(2, 1, 128, 128) < 0.9"}
PROBLEMS = {
    "linear 128x576x576": _linear(128, 576, 576),
    "linear 256x3072x768": _linear(256, 3072, 768),
    "linear 1024x384x1536, GELU": _linear(1024, 384, 1536, "F.gelu"),
    "linear 256x768x50257": _linear(256, 768, 50257),
    "linear 1x1536x576": _linear(1, 1536, 576),
    "linear 16x1536x576": _linear(16, 1536, 576),
    "gated 128x576x1536": _gated(128),
    "gated 1x576x1536": _gated(1),
    "mm 1024x256x1024": Problem("matmul", "a @ b", {"a": "randn(1024, 256)", "b": "randn(256, 1024)"}),
    "mm 1024x1024x256, b.T": Problem("matmul", "a @ b.T", {"a": "randn(1024, 1024)", "b": "randn(256, 1024)"}),
    "mm 256x1024x1024, a.T": Problem("matmul", "a.T @ b", {"a": "randn(1024, 256)", "b": "randn(1024, 1024)"}),
    "attention 2x12x256x64, causal": Problem(
        "attention", f"{SDPA}(q, k, v, is_causal=True)", heads(256, 12, 12, 12, width=64)
    ),
    "attention 2x12x128x32, masked": Problem("attention", f"{SDPA}(q, k, v, mask)", _MASKED),
    "attention 2x3x1500x64": Problem("attention", f"{SDPA}(q, k, v)", heads(1500, 3, 3, 3, width=64)),
    "attention 1 query, 512 keys": Problem("attention", f"{SDPA}(q, k, v, enable_gqa=True)", _DECODE),
    "conv 3x3, 64 to 64, 56x56": _convolution(64, 64, 56, 3),
    "conv 1x1, 64 to 256, 56x56": _convolution(64, 256, 56, 1),
    "conv 1x1, 1024 to 256, 14x14": _convolution(1024, 256, 14, 1),
    "conv 3x3, 512 to 512, 7x7": _convolution(512, 512, 7, 3),
    "conv 7x7 by 2, 3 to 64, 224x224": _convolution(3, 64, 224, 7, 2),
}


def _milliseconds(models: Sequence[nn.Module], inputs: Sequence[torch.Tensor], seconds: float) -> float:
    for model in models:
        model(*inputs)
    times, end = [], time.perf_counter() + seconds
    while len(times) < 3 or time.perf_counter() < end:
        start = time.perf_counter()
        models[len(times) % len(models)].forward(*inputs)
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3


def _row(name: str, dtype: str, megabytes: int, seconds: float) -> str:
    task = PROBLEMS[name].task(dtype)
    loaded = load_task(task)
    reference, inputs = loaded.build(), loaded.inputs().args
    (candidate,) = starters.offer(task, resolve_target("cpu"), Backend.CPP)
    ours = import_source(candidate.source, f"<{name}>").ModelNew()
    size = sum(weight.nbytes for weight in reference.parameters())
    count = min(MAX_COPIES, -(-(megabytes << 20) // size)) if size else 1
    eager, fused = (_milliseconds([copy.deepcopy(m) for _ in range(count)], inputs, seconds) for m in (reference, ours))
    with FlopCounterMode(display=False) as counter:
        copy.deepcopy(reference).to("meta")(*(tensor.to("meta") for tensor in inputs))
    flops = counter.get_total_flops() / (2 if "causal" in name else 1)
    return f"| {name} | {eager:.3f} | {fused:.3f} | {eager / fused:.2f} | {flops / fused / 1e6:.0f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[""], help="time the rows whose names hold one of these")
    parser.add_argument("--dtype", default="float32", choices=DTYPES)
    parser.add_argument("--megabytes", type=int, default=96)
    parser.add_argument("--seconds", type=float, default=0.3, help="for each side of each row")
    options = parser.parse_args()
    print(f"| {options.dtype} | eager, ms | baseline, ms | speedup | GFLOP/s |\n| --- | --- | --- | --- | --- |")
    with torch.no_grad():
        for name in PROBLEMS:
            if any(part in name for part in options.only):
                print(_row(name, options.dtype, options.megabytes, options.seconds), flush=True)


if __name__ == "__main__":
    main()
