"""A 27-point stencil with a weight for each point, on the inside of a grid."""

import torch
from torch import nn

DTYPE = torch.float32
SIZES = {"depth": [256, 3], "rows": [256, 3], "columns": [512, 3]}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = nn.Parameter(torch.randn(3, 3, 3, dtype=DTYPE) / 27**0.5)

    def forward(self, u):
        wide, (d, r, c) = u.float(), (size - 2 for size in u.shape)
        points = [(i, j, k) for i in range(3) for j in range(3) for k in range(3)]
        return sum(self.weights[i, j, k] * wide[i : i + d, j : j + r, k : k + c] for i, j, k in points).to(u.dtype)


def get_inputs(depth=256, rows=256, columns=512):
    return [torch.randn(depth, rows, columns, dtype=DTYPE)]
