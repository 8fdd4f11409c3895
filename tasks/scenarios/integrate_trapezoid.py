"""The trapezoid rule for many curves, sampled at the same uneven points."""

import torch
from torch import nn

DTYPE = torch.float32
SIZES = {"curves": [4096, 1], "points": [8192, 2]}
STRUCTURED = {"x": lambda x: x.sort().values}  # always float32: bfloat16 cannot tell so many points apart


class Model(nn.Module):
    def forward(self, y, x):
        return torch.trapezoid(y.float(), x.float()).to(y.dtype)


def get_inputs(curves=4096, points=8192):
    return [torch.randn(curves, points, dtype=DTYPE), torch.rand(points).sort().values]
