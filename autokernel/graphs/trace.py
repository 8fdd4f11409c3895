"""Traces a task to pre-dispatch ATen, where `linear`, `rms_norm` and SDPA are still single ops on every device."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

from autokernel.errors import TaskError
from autokernel.graphs.load import Arguments, LoadedTask, blame
from autokernel.graphs.tidy import tidy


@dataclass(frozen=True)
class Traced:
    graph: fx.GraphModule  # takes the weights and then the tensor inputs, and returns a flat list
    weights: list[str]
    inputs: Arguments  # on the meta device
    output_spec: pytree.TreeSpec


def named_weights(model: nn.Module) -> dict[str, torch.Tensor]:
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}


def to_meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def build_on_meta(loaded: LoadedTask, sizes: Mapping[str, int]) -> tuple[nn.Module, Arguments]:
    """The task's model and inputs. Only a task whose set-up reads tensor values is really allocated."""
    try:
        with torch.device("meta"):
            return loaded.build(), loaded.inputs(**sizes)
    except TaskError:
        return loaded.build(), loaded.inputs(**sizes)


def trace_task(loaded: LoadedTask, sizes: Mapping[str, int] | None = None) -> Traced:
    model, given = build_on_meta(loaded, sizes or {})
    specs = []

    def run(*tensors: torch.Tensor) -> list[Any]:
        rest = iter(tensors[len(weights) :])
        call = inputs.map(lambda _: next(rest))
        result = torch.func.functional_call(model, dict(zip(weights, tensors, strict=False)), call.args, call.kwargs)
        leaves, spec = pytree.tree_flatten(result)
        specs.append(spec)
        return leaves

    fix = "A task that is traced must not branch on tensor values or use sparse layouts."
    with blame(TaskError, f"Task {loaded.task.name} cannot be traced", fix), torch.no_grad(), torch.device("meta"):
        weights = {name: to_meta(weight) for name, weight in named_weights(model).items()}
        inputs = given.map(to_meta)
        tracer = make_fx(run, tracing_mode="fake", pre_dispatch=True, _allow_non_fake_inputs=True)
        graph = tracer(*weights.values(), *inputs.tensors())
    tidy(graph)
    return Traced(graph, list(weights), inputs, specs[-1])
