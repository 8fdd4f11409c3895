"""Replaces the regions of a graph that a library has kernels for."""

from __future__ import annotations

import operator
from collections.abc import Collection, Sequence

import torch
from torch import fx

from autokernel.graphs.cut import cut
from autokernel.graphs.ops import value
from autokernel.graphs.region import Region
from autokernel.graphs.task_file import Layout
from autokernel.library.op import KernelOp


def match(graph: fx.Graph, weights: Collection[fx.Node], ops: Sequence[KernelOp]) -> list[tuple[Region, KernelOp]]:
    """Pair each region with the kernel that was verified for it, preferring the one timed at its very sizes."""
    pairs = []
    for region in cut(graph, weights):
        layouts = [Layout.of(value(node)) for node in (*region.weights, *region.inputs)]
        able = [op for op in ops if op.key == region.key and op.covers(layouts)]
        timed = [op for op in able if op.timed_layouts == layouts[len(region.weights) :]]
        pairs += [(region, op) for op in (timed or able)[:1]]
    return pairs


def splice(module: fx.GraphModule, pairs: Sequence[tuple[Region, KernelOp]]) -> None:
    graph = module.graph
    replaced: dict[fx.Node, fx.Node] = {}
    for region, op in pairs:
        _guard_sizes(region, op)
        region.guard_reshapes()
        inputs = [replaced.get(node, node) for node in region.inputs]
        with graph.inserting_before(region.nodes[-1]):
            call = graph.call_function(op.overload, (list(region.weights), inputs))
            for index, output in enumerate(region.outputs):
                replaced[output] = graph.call_function(operator.getitem, (call, index))
                replaced[output].meta["val"] = value(output)
                output.replace_all_uses_with(replaced[output])
        for node in reversed(region.nodes):
            graph.erase_node(node)
    _restore_order(graph)
    graph.lint()
    module.recompile()


def _guard_sizes(region: Region, op: KernelOp) -> None:
    """Comparing a symbolic size makes Dynamo compile again, without the kernel, when a call leaves the span."""
    for index, node in enumerate(region.inputs):
        for dim, size in enumerate(value(node).shape):
            if isinstance(size, torch.SymInt):
                timed = op.timed_layouts[index].shape[dim]
                _, least, greatest = op.spans.get((index, dim), ("", timed, timed))
                bool(least <= size) and bool(size <= greatest)


def _restore_order(graph: fx.Graph) -> None:
    """Delay each node that now comes before a value that it needs. All others stay in place."""
    placed: set[fx.Node] = set()
    waiting: list[fx.Node] = []
    for node in list(graph.nodes):
        if not placed.issuperset(node.all_input_nodes):
            waiting.append(node)
            continue
        placed.add(node)
        last = node
        while ready := next((each for each in waiting if placed.issuperset(each.all_input_nodes)), None):
            waiting.remove(ready)
            placed.add(ready)
            last.append(ready)
            last = ready
