"""One explicit step of the heat equation on a seven-point stencil. The grid wraps round."""

import torch
from torch import nn

DTYPE = torch.float32
SIZES = {"depth": [256, 1], "rows": [256, 1], "columns": [512, 1]}


class Model(nn.Module):
    def forward(self, u, rate):
        wide = u.float()
        neighbours = sum(wide.roll(step, dim) for dim in range(3) for step in (-1, 1))
        return (wide + rate * (neighbours - 6 * wide)).to(u.dtype)


def get_inputs(depth=256, rows=256, columns=512):
    return [torch.randn(depth, rows, columns, dtype=DTYPE), 0.1]
