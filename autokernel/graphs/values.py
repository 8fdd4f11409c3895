"""Describes a tensor's values as the expression that draws more like them. No value of a model is kept."""

from __future__ import annotations

from math import prod

import torch
from torch import fx

from autokernel.graphs.ops import hint, op_name, value
from autokernel.graphs.region import number

# Each result is a template, in which {shape} stands for the tensor's sizes.
_SAMPLE = 2**20
_NEEDS_POSITIVE = ("log", "log2", "log10", "sqrt", "rsqrt", "reciprocal", "batch_norm", "binary_cross_entropy")


def like(tensor: torch.Tensor) -> str:
    """Draws values in the range of a real tensor, and keeps what makes it a mask or a row of labels."""
    if tensor.dtype is torch.bool:
        return _mask(tensor)
    if tensor.is_complex():
        return f"torch.randn({{shape}}, dtype={tensor.dtype})"
    if not tensor.is_floating_point():
        return _cast(_integers(tensor), torch.int64, tensor.dtype)
    return _cast(_floats(tensor.detach()), torch.float32, tensor.dtype)


def guess(node: fx.Node, is_weight: bool) -> str:
    """Draws plausible values for a tensor that was never allocated, from the ops that use it."""
    tensor = value(node)
    shape = [hint(size) for size in tensor.shape]
    if tensor.dtype is torch.bool:
        return "torch.ones({shape}, dtype=torch.bool).tril()" if len(shape) > 1 else "torch.rand({shape}) < 0.9"
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return _cast(f"torch.randint(0, {_index_limit(node)}, {{shape}})", torch.int64, tensor.dtype)
    if is_weight and len(shape) > 1:
        drawn = f"torch.randn({{shape}}) * {prod(shape[1:]) ** -0.5:.3g}"
    elif is_weight or any(op_name(user) in _NEEDS_POSITIVE for user in node.users):
        drawn = "torch.rand({shape}) * 0.8 + 0.1"
    else:
        drawn = "torch.randn({shape})"
    return _cast(drawn, torch.float32, tensor.dtype)


def _index_limit(node: fx.Node) -> int:
    for user in node.users:
        table = value(user.all_input_nodes[0])
        if op_name(user) == "embedding":
            return hint(table.shape[0])
        if op_name(user) in ("cross_entropy_loss", "nll_loss_nd"):
            return hint(table.shape[min(1, table.ndim - 1)])
    return 1  # the one index that is valid everywhere


def _cast(drawn: str, drawn_as: torch.dtype, dtype: torch.dtype) -> str:
    return drawn if dtype is drawn_as else f"({drawn}).to({dtype})"


def _mask(mask: torch.Tensor) -> str:
    ones = "torch.ones({shape}, dtype=torch.bool)"
    if mask.all():
        return ones
    if mask.ndim > 1 and torch.equal(mask, torch.ones_like(mask).tril()):
        return f"{ones}.tril()"
    if mask.ndim > 1 and torch.equal(mask, torch.ones_like(mask).triu(1)):
        return f"{ones}.triu(1)"
    return f"torch.rand({{shape}}) < {mask.float().mean().item():.3g}"


def _integers(tensor: torch.Tensor) -> str:
    tensor = tensor.long()
    low, high = int(tensor.min()), int(tensor.max())
    if low < 0 <= high and not ((tensor > low) & (tensor < 0)).any():  # one negative value marks padding
        return f"torch.randint(0, {high + 1}, {{shape}}).masked_fill({_mask(tensor == low)}, {low})"
    return f"torch.randint({low}, {min(high + 1, 2**63 - 1)}, {{shape}})"


def _floats(tensor: torch.Tensor) -> str:
    low, high = (float(end) for end in torch.aminmax(tensor.float() if tensor.itemsize == 1 else tensor))
    if low < -1000 and high == 0 and ((tensor == low) | (tensor == 0)).all():  # an additive attention mask
        floor = max(low, torch.finfo(torch.float32).min) if low > float("-inf") else low
        return f"torch.zeros({{shape}}).masked_fill({_mask(tensor == low)}, {number(floor)})"
    sample = tensor.flatten()[:: max(1, tensor.numel() // _SAMPLE) | 1].double()
    sample = sample[sample.abs() < 1e30]
    if not len(sample) or low == high:
        # A constant would let a wrong kernel pass, so values are drawn around it.
        centre = float(sample[0]) if len(sample) else 0.0
        if centre == 0:
            return "torch.randn({shape}) * 0.1"
        return "torch.rand({shape})" + _scaled(centre / 2, centre / 2)
    if low >= 0:
        low, high = float(sample.min()), float(sample.max())
        return "torch.rand({shape})" + _scaled((high - low) * 0.99, low)
    spread, mean = float(sample.std(correction=0)), float(sample.mean())
    return "torch.randn({shape})" + _scaled(spread, mean if abs(mean) > spread / 50 else 0)


def _scaled(scale: float, offset: float) -> str:
    times = "" if f"{scale:.3g}" == "1" else f" * {scale:.3g}"
    return times + (f" {'+' if offset > 0 else '-'} {abs(offset):.3g}" if offset else "")
