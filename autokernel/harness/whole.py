"""The user's whole model in a worker, and how far its outputs may stray."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from autokernel.graphs import modes
from autokernel.graphs.workload import Workload, with_own_state
from autokernel.harness import shipping
from autokernel.harness.core import Entrant
from autokernel.harness.inductor import remember_probes
from autokernel.harness.tensors import leaves
from autokernel.library.apply import Splicer, attach, compile_in_place
from autokernel.library.folder import read_library

_FLOORS = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_COARSE_FLOOR = 1e-2  # for TF32, and for the share of an integer output that near-ties may flip
_SMALL_GRADIENT = 1e-2  # of the largest. Some are zero by algebra, such as a key bias's, and hold only rounding.


@dataclass(frozen=True)
class Shipped:
    """A workload that is packed for workers. `calls` holds what to send them for each of its inputs."""

    packed: bytes
    calls: list[list[Tensor]]

    @classmethod
    def of(cls, workload: Workload) -> Shipped:
        """Raises NotConfirmed for a model that cannot be pickled."""
        # The length of the first tensor names the call: reading a value would wait for a GPU.
        calls = [
            [torch.zeros(index + 1, device=inputs.tensors()[0].device), *inputs.tensors()]
            for index, inputs in enumerate(workload.calls)
        ]
        return cls(shipping.pack(workload), calls)

    def eager(self) -> Entrant:
        return Entrant(pickle.dumps(partial(_runnable, self.packed, None, None)), confined=False)

    def compiled(self, mode: str, options: Mapping[str, Any]) -> Entrant:
        return Entrant(pickle.dumps(partial(_runnable, self.packed, (mode, dict(options)), None)), confined=False)

    def applied(self, library: Path) -> Entrant:
        return Entrant(pickle.dumps(partial(_runnable, self.packed, None, library)), [library])


def _runnable(
    packed: bytes, compiled: tuple[str, dict[str, Any]] | None, library: Path | None
) -> Callable[..., list[Tensor]]:
    """Runs in the worker. The result returns the model's outputs, and then each kernel's hits so far."""
    workload: Workload = shipping.unpack(packed)
    model, usage, weights = workload.model, workload.usage, modes.trainable(workload.model)
    if usage.training and isinstance(model, nn.Module) and not model.training:
        model.train()
    splicer = library and Splicer(read_library(library))
    if splicer or compiled:
        remember_probes()
    if splicer:
        model = attach(model, splicer)
    elif compiled:
        model = compile_in_place(model, options=torch._inductor.list_mode_options(compiled[0]) | compiled[1])
    hits: dict[int, Tensor] = {}

    def call(which: Tensor, *tensors: Tensor) -> list[Tensor]:
        rest, template = iter(tensors), with_own_state(workload.calls[len(which) - 1])
        inputs = template.map(lambda old: next(rest).detach().requires_grad_(old.requires_grad))
        torch.compiler.cudagraph_mark_step_begin()
        outputs = list(leaves(modes.step(model, inputs.args, inputs.kwargs, usage, weights)))
        if len(which) not in hits:
            hits[len(which)] = torch.tensor([op.hits for op in splicer.ops] if splicer else [0], device=which.device)
        return [*outputs, hits[len(which)]]

    return call


def differences(found: Sequence[Tensor], expected: Sequence[Tensor], training: bool) -> list[float]:
    """For each output, the largest difference as a share of its largest value; for integers, the share that differ."""
    if [(each.shape, each.dtype) for each in found] != [(each.shape, each.dtype) for each in expected]:
        return [float("inf")] * len(expected)
    least = _SMALL_GRADIENT * max(map(_scale, expected[1:]), default=0) if training else 0
    return [_difference(ours, theirs, least) for ours, theirs in zip(found, expected, strict=True)]


def floor(dtype: torch.dtype, autocast: str | None, tf32: bool) -> float:
    """The difference that is allowed even where `torch.compile` makes none."""
    rounded = _FLOORS[modes.AUTOCAST_DTYPES[autocast]] if autocast else 0
    return max(_FLOORS.get(dtype, _COARSE_FLOOR), rounded, _COARSE_FLOOR if tf32 else 0)


def _scale(tensor: Tensor) -> float:
    sizes = (tensor.float() if tensor.itemsize < 4 else tensor).abs().nan_to_num_(0, 0)
    return float(sizes.masked_fill_(sizes > 1e30, 0).max()) if tensor.numel() else 0.0  # masks aside


def _difference(found: Tensor, expected: Tensor, least_scale: float) -> float:
    if not expected.numel():
        return 0.0
    if not (expected.is_floating_point() or expected.is_complex()):
        return float((found != expected).sum()) / expected.numel()
    if expected.itemsize < 4:
        found, expected = found.float(), expected.float()
    same = (found == expected) | (found.isnan() & expected.isnan())
    gap = float((found - expected).abs().masked_fill_(same, 0).nan_to_num_(float("inf"), float("inf")).max())
    scale = max(_scale(expected), least_scale)
    return gap / scale if scale else gap
