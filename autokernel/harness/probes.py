"""Inputs and weights that a wrong kernel cannot get right by luck.

Only real-valued data is changed freely. Integers, labels and masks keep the values that the task drew, and so stay
valid. Every change keeps a tensor's layout.
"""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto

import torch
from torch import Tensor, nn

from autokernel.graphs.load import Arguments
from autokernel.harness.tensors import duplicate, unexpanded

_DATA = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_MASKED = -1e4  # a value at or below this masks its element
_SAMPLE = 4096
_SPARSE_VALUES = 48
# Just under half a unit in the last place of the next lower precision (for float32: float16 and TF32).
_LOST_BELOW = {torch.float64: 0.9 * 2**-25, torch.float32: 0.9 * 2**-12, torch.float16: 0.9 * 2**-9}


class Rigour(Enum):
    USUAL = auto()
    REPEATS = auto()  # many terms are equal, so their rounding errors add up instead of cancelling
    EXTREME = auto()  # looks for overflow and NaN, not for the last digits


@dataclass(frozen=True)
class Probe:
    name: str
    change: Callable[[Tensor], Tensor]
    rigour: Rigour = Rigour.USUAL
    applies_to: Callable[[Tensor], bool] | None = None  # data, if not given
    milder: Probe | None = None  # tried instead where PyTorch itself is not accurate

    def apply(self, inputs: Arguments) -> Arguments | None:
        """The changed inputs, or None if this probe has nothing to change in them."""
        change, applies = self.change, self.applies_to or is_data
        if not any(map(applies, inputs.tensors())):
            return None
        return inputs.map(lambda tensor: changed(tensor, change) if applies(tensor) else tensor)


def changed(tensor: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
    """A copy with new values. In data, elements that stand for a mask are kept."""
    copy = duplicate(tensor)
    values = unexpanded(copy)
    new = change(values).to(values.dtype)
    if is_data(tensor) and not tensor.is_complex() and values.min() <= _MASKED:
        new = torch.where(values <= _MASKED, values, new)
    values.copy_(new)
    return copy


def is_data(tensor: Tensor) -> bool:
    """Whether a tensor holds real values, rather than labels, indices or a mask."""
    if not tensor.numel() or tensor.dtype not in _DATA:
        return tensor.is_complex() and tensor.numel() > 0
    sample = _sample(tensor)
    if not ((sample == sample.round()) | (sample <= _MASKED)).all():
        return True
    low, high = map(float, torch.aminmax(tensor))
    coarse = tensor.itemsize == 2 and high > 256  # where every 16-bit value is whole
    return low == high or coarse or not bool(((tensor == tensor.round()) | (tensor <= _MASKED)).all())


def is_mask(tensor: Tensor) -> bool:
    """Booleans, zeros and ones, or zeros and a huge negative value."""
    if not tensor.ndim or not tensor.numel():
        return False
    if tensor.dtype is torch.bool:
        return True
    if tensor.dtype not in _DATA or is_data(tensor):
        return False
    return bool(((tensor == 0) | (tensor == 1) | (tensor <= _MASKED)).all())


def _sample(tensor: Tensor) -> Tensor:
    """Some thousands of elements from all over a tensor, without copying the rest."""
    values = unexpanded(tensor)
    step = max(1, round((values.numel() / _SAMPLE) ** (1 / max(1, sum(size > 1 for size in values.shape))))) | 1
    return values[(slice(None, None, step),) * values.ndim].flatten()


def magnitude(tensor: Tensor) -> float:
    """The typical size of the elements that are not masked, or 1 if they are all zero."""
    sample = _sample(tensor)
    sample = sample.abs() if sample.is_complex() else sample
    sample = sample[sample.isfinite() & (sample > _MASKED)].double()
    return (float(sample.square().mean().sqrt()) if len(sample) else 0.0) or 1.0


def _signs(values: Tensor) -> Tensor:
    return torch.empty(values.shape, dtype=torch.int8, device=values.device).random_(2).mul_(2).sub_(1)


def _wide(values: Tensor) -> Tensor:
    return torch.randn_like(values).mul_(3 * magnitude(values))


def _sparse(values: Tensor) -> Tensor:
    """Zeros, but for the corners and a few other places. Each of those is rounded down by a lower precision."""
    if values.is_complex():
        return values
    sparse = torch.zeros(values.shape, dtype=values.dtype, device=values.device)
    chance, count, width = random.Random(values.numel()), values.numel(), values.shape[-1] if values.ndim else 1
    places = [0, width - 1, count - width, count - 1, *(chance.randrange(count) for _ in range(_SPARSE_VALUES))]
    drawn = ((torch.rand(len(places), device=values.device) + 1) * magnitude(values)).bfloat16().double()
    sparse.view(-1)[places] = (drawn * (1 + _LOST_BELOW.get(values.dtype, 0))).to(values.dtype)
    return sparse


def _shuffled(mask: Tensor) -> Tensor:
    """Each row masks as many elements as before, so none becomes empty. A uniform mask gains a pattern."""
    if mask.dtype is torch.bool and (mask.all() or not mask.any()):
        flips = torch.rand(mask.shape, device=mask.device) < 0.25
        flips[..., 0] = False
        return mask ^ flips
    return mask[..., torch.randperm(mask.shape[-1], device=mask.device)]


def _ladder(name: str, shape: Callable[[Tensor], Tensor], *levels: float) -> Probe:
    """Data brought to the first level of magnitude, or to a later one if PyTorch cannot cope with that."""
    return Probe(
        name.format(levels[0]),
        lambda values: shape(values) * (levels[0] / magnitude(values)),
        Rigour.EXTREME,
        milder=_ladder(name, shape, *levels[1:]) if levels[1:] else None,
    )


UNCHANGED = Probe("the task's own inputs", torch.clone, applies_to=lambda tensor: True)
NEGATED = Probe("negated inputs", torch.neg)
WIDE = Probe("normal inputs, three times as large as the task's", _wide, milder=NEGATED)
LARGE = _ladder("inputs of both signs, scaled up to about {:g}", lambda x: x * _signs(x), 300, 30, 5)
BELOW = _ladder("inputs that are all far below zero, under -{:g}", lambda x: -x.abs() - magnitude(x), 200, 20)
SMALL = _ladder("inputs scaled down to about {:g}", lambda x: x, 1e-4, 1e-2)
SPARSE = Probe(
    "inputs that are zero but for a few values that need the dtype's full precision", _sparse, Rigour.REPEATS
)
ZEROS = Probe("inputs that are all zero", torch.zeros_like, Rigour.EXTREME)
MASKS = Probe("masks with another pattern", _shuffled, applies_to=is_mask)


def perturb(model: nn.Module, flip_signs: bool) -> None:
    """Move every weight off its starting value. Buffers keep their signs, so that variances stay positive."""
    parameters = {parameter.data_ptr() for parameter in model.parameters()}
    weights = {weight.data_ptr(): weight for weight in model.state_dict().values() if isinstance(weight, Tensor)}
    for address, weight in weights.items():
        if weight.is_complex() or not is_data(weight) or weight.min() <= _MASKED:
            continue
        values = unexpanded(weight)
        noise = torch.rand(values.shape, device=values.device).sub_(0.5)
        if not values.any():
            values.copy_(noise.mul_(0.4))
        else:
            values.mul_(noise.mul_(0.8).add_(1))
        if flip_signs and address in parameters:
            values.mul_(_signs(values))


def remix(tensors: Sequence[Tensor], seed: int) -> None:
    """Give data new values in place, the same in any process, far more cheaply than drawing them."""
    chance = random.Random(seed)
    for tensor in filter(is_data, tensors):
        values = unexpanded(tensor)
        shift, factor = chance.randrange(values.numel()), chance.uniform(0.97, 1.03)
        values.copy_(values.roll(shift).mul_(factor))
