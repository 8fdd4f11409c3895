"""Turns a graph that Dynamo hands to a backend into pre-dispatch ATen."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx, nn
from torch._dynamo.source import ConstantSource
from torch._guards import TracingContext
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

from autokernel.graphs.ops import is_view, mutates, tensors_of, value
from autokernel.graphs.tidy import tidy

UNTRACEABLE = (RuntimeError, AssertionError)  # what `lower` raises; NotImplementedError is a RuntimeError


def lower(module: fx.GraphModule, example_inputs: Sequence[Any]) -> tuple[fx.GraphModule, set[fx.Node]]:
    """The graph in pre-dispatch ATen, with the same signature, and those of its inputs that are weights."""
    _refuse_modes(module)
    given = module.graph.find_nodes(op="placeholder")
    mode = TracingContext.get().fake_mode
    assert mode is not None
    fakes = [mode.from_tensor(each) if isinstance(each, torch.Tensor) else each for each in example_inputs]
    with mode:
        lowered = make_fx(module, pre_dispatch=True)(*fakes)
    tidy(lowered)
    # Inductor tells weights from inputs by Dynamo's marks. Without them a CUDA graph would copy the weights each call.
    own = [*lowered.named_parameters(remove_duplicate=False), *lowered.named_buffers(remove_duplicate=False)]
    lowered._param_name_to_source = {name: ConstantSource(name) for name, _ in own}  # type: ignore[assignment]
    lowered.meta["dynamo_compile_id"] = module.meta["dynamo_compile_id"]
    weights = set()
    for node, original, example in zip(lowered.graph.find_nodes(op="placeholder"), given, example_inputs, strict=True):
        node._dynamo_source = original._dynamo_source
        node.meta["tensor_dict"] = original.meta.get("tensor_dict", {})
        static = node.meta["tensor_dict"].get("_dynamo_static_input_type")  # how Dynamo marks buffers
        if (isinstance(example, nn.Parameter) or static) and _stays_fixed(node):
            weights.add(node)
    return lowered, weights


def _refuse_modes(module: fx.GraphModule) -> None:
    """The lowered graph shows neither autocast's dtypes nor what autograd needs, so kernels would break both."""
    autocast = torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")
    for node in module.graph.nodes:
        if node.target is torch.amp.autocast_mode._enter_autocast:
            autocast |= len(node.args) < 3 or bool(node.args[2])
        results = pytree.tree_leaves(node.meta.get("example_value")) if node.op.startswith("call") else []
        if any(isinstance(each, torch.Tensor) and each.grad_fn is not None for each in results):
            raise NotImplementedError("it computes gradients")
    if autocast:
        raise NotImplementedError("it runs under autocast; cast the model instead, with --dtype")


def _stays_fixed(node: fx.Node) -> bool:
    """A buffer that the graph writes to, such as a KV cache, is state and not a weight."""
    if not all(isinstance(size, int) for tensor in tensors_of(node) for size in tensor.shape) or value(node) is None:
        return False
    written = any(mutates(user) and user.all_input_nodes[0] is node for user in node.users)
    return not written and all(_stays_fixed(user) for user in node.users if is_view(user))
