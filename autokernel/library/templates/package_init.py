"""Kernels that autokernel found for one model.

`apply` and `backend` put them into that model, and need torch and pydantic. `load` and `task` need torch alone.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

import torch

__all__ = ["LIBRARY", "apply", "backend", "hits", "load", "names", "task"]

LIBRARY = Path(__file__).parent / "library"
_Model = TypeVar("_Model")


def apply(model: _Model, **settings: Any) -> _Model:
    """Compile `model` with these kernels, in place, and return it. For a function, use the result.

    Whatever they were not verified for takes torch.compile's ordinary path. So does other hardware, unless
    `unmeasured=True`. `mode`, `options`, `dynamic` and `fullgraph` are torch.compile's.
    """
    return _copied("apply").apply(model, LIBRARY, **settings)


def backend(
    graph: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Any:
    """For `torch.compile(step, backend=backend)`."""
    return _copied("apply").backend(graph, example_inputs, mode, {**(options or {}), "library": LIBRARY})


def hits(model: Any = None) -> dict[str, Any]:
    """Each kernel's `hits`, `misses` and `passed_over`: in an applied model, or else in this whole process."""
    return _copied("counts").hits(LIBRARY if model is None else model)


def names() -> list[str]:
    """The kernels' names."""
    return [kernel["name"] for kernel in json.loads((LIBRARY / "autokernel.json").read_bytes())["kernels"]]


def task(name: str) -> ModuleType:
    """What a kernel computes: `Model` in plain PyTorch, `get_inputs()`, and the `SIZES` that may vary."""
    if name not in names():
        raise ValueError(f"There is no kernel named {name!r}. The kernels are: {', '.join(names())}.")
    return import_module(f".library.tasks.{name}", __name__)


def load(name: str, *weights: torch.Tensor) -> torch.nn.Module:
    """One kernel as a module, with the weights `w0`, `w1`, ... of its task, which must not change afterwards.

    Its inputs are not checked: give it only the dtypes, strides and sizes that it was verified for.
    """
    with torch.device("meta"):
        wanted = task(name).Model().state_dict()
    needs, given = ([(each.dtype, list(each.shape)) for each in side] for side in (wanted.values(), weights))
    if needs != given:
        raise ValueError(f"The kernel {name} takes the weights {needs}, but was given {given}.")
    state = {key: _laid_out(weight, like) for (key, like), weight in zip(wanted.items(), weights, strict=True)}
    with torch.random.fork_rng(devices=[]):
        kernel = import_module(f".library.kernels.{name}", __name__).ModelNew()
    kernel.eval().requires_grad_(False).load_state_dict(state, strict=False, assign=True)
    return kernel.to(weights[0].device) if weights else kernel


def _laid_out(weight: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    if weight.stride() == like.stride() and weight.data_ptr() % 16 == 0:
        return weight.detach()
    return weight.new_empty_strided(like.shape, like.stride()).copy_(weight.detach())


def _copied(module: str) -> ModuleType:
    try:
        return import_module(f"._autokernel.library.{module}", __name__)
    except ModuleNotFoundError as failure:
        if failure.name != "pydantic":
            raise
        raise ModuleNotFoundError("Applying these kernels needs pydantic: pip install pydantic") from None
