"""Brings a traced graph to one spelling, so that equal work gets an equal key."""

from __future__ import annotations

import torch
from torch import fx
from torch._ops import OpOverload

from autokernel.graphs.ops import DROPOUTS, argument, is_view, mutates, op_name, value

aten = torch.ops.aten


def tidy(module: fx.GraphModule) -> None:
    """Drop ops that do nothing, spell every cast alike, and turn harmless in-place ops into pure ones."""
    graph = module.graph
    for node in list(graph.nodes):
        if op_name(node) == "_assert_tensor_metadata":
            graph.erase_node(node)
        elif _does_nothing(node):
            node.replace_all_uses_with(node.all_input_nodes[0])
            graph.erase_node(node)
        elif _is_cast(node):
            node.target, node.args, node.kwargs = aten.to.dtype, (node.args[0], value(node).dtype), {}
        elif pure := _pure_form(node):
            node.target = pure
    module.recompile()


def _is_cast(node: fx.Node) -> bool:
    return (
        op_name(node) in ("to", "type_as")
        and value(node.all_input_nodes[0]).device == value(node).device
        and not argument(node, "copy")
        and argument(node, "memory_format") in (None, torch.preserve_format)
    )


def _does_nothing(node: fx.Node) -> bool:
    if op_name(node) in DROPOUTS:
        return not argument(node, "train") or argument(node, "p") == 0
    if _is_cast(node):
        return bool(value(node.all_input_nodes[0]).dtype == value(node).dtype)
    return op_name(node) == "alias"


def _pure_form(node: fx.Node) -> OpOverload | None:
    """The out-of-place twin of a pointwise op that overwrites a temporary which nothing else can see."""
    name = op_name(node)
    if not name.endswith("_") or not mutates(node):
        return None
    assert isinstance(node.target, OpOverload)
    pure = getattr(getattr(aten, name[:-1], None), node.target._overloadname, None)
    if pure is None or not (torch.Tag.pointwise in pure.tags or name in ("masked_fill_", "hardswish_", "leaky_relu_")):
        return None
    if [arg.name for arg in pure._schema.arguments] != [arg.name for arg in node.target._schema.arguments]:
        return None
    if not isinstance(pure._schema.arguments[0].type, torch.TensorType):  # pow.Scalar is no twin of pow_.Scalar
        return None
    written = node.all_input_nodes[0]
    if not op_name(written) or is_view(written) or mutates(written) or len(written.users) > 1:
        return None
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), value)
    result, old = pure(*args, **kwargs), value(written)
    same = result.dtype == old.dtype and str(result.stride()) == str(old.stride())  # str() sets no size guards
    return pure if same else None
