"""One Jacobi step for Poisson's equation on a five-point stencil. Outside the grid, u is zero."""

import torch
import torch.nn.functional as F
from torch import nn

DTYPE = torch.float32
SIZES = {"rows": [8192, 1], "columns": [8192, 1]}


class Model(nn.Module):
    def forward(self, u, source):
        p = F.pad(u.float(), (1, 1, 1, 1))
        return ((p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:] + source) / 4).to(u.dtype)


def get_inputs(rows=8192, columns=8192):
    return [torch.randn(rows, columns, dtype=DTYPE), torch.randn(rows, columns, dtype=DTYPE)]
