"""Turns a graph that Dynamo hands to a backend into pre-dispatch ATen."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx, nn
from torch._guards import TracingContext
from torch.fx.experimental.proxy_tensor import make_fx

from autokernel.graphs.ops import is_view, mutates, tensors_of, value
from autokernel.graphs.tidy import tidy

UNTRACEABLE = (RuntimeError, AssertionError)  # what make_fx raises for a graph that it cannot follow


def lower(module: fx.GraphModule, example_inputs: Sequence[Any]) -> tuple[fx.GraphModule, set[fx.Node]]:
    """The graph in pre-dispatch ATen, with the same signature, and those of its inputs that are weights."""
    given = module.graph.find_nodes(op="placeholder")
    mode = TracingContext.get().fake_mode
    assert mode is not None
    fakes = [mode.from_tensor(each) if isinstance(each, torch.Tensor) else each for each in example_inputs]
    with mode:
        lowered = make_fx(module, pre_dispatch=True)(*fakes)
    tidy(lowered)
    weights = set()
    for node, original, example in zip(lowered.graph.find_nodes(op="placeholder"), given, example_inputs, strict=True):
        static = original.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")  # how Dynamo marks buffers
        if (isinstance(example, nn.Parameter) or static) and _stays_fixed(node):
            weights.add(node)
    return lowered, weights


def _stays_fixed(node: fx.Node) -> bool:
    """A buffer that the graph writes to, such as a KV cache, is state and not a weight."""
    if not all(isinstance(size, int) for tensor in tensors_of(node) for size in tensor.shape) or value(node) is None:
        return False
    written = any(mutates(user) and user.all_input_nodes[0] is node for user in node.users)
    return not written and all(_stays_fixed(user) for user in node.users if is_view(user))
