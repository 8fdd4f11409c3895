"""The rank-one update `a + outer(x, y)`."""

import torch
from torch import nn

DTYPE = torch.float32
SIZES = {"rows": [8192, 1], "columns": [8192, 1]}


class Model(nn.Module):
    def forward(self, a, x, y):
        return torch.addr(a, x, y)


def get_inputs(rows=8192, columns=8192):
    return [torch.randn(rows, columns, dtype=DTYPE), torch.randn(rows, dtype=DTYPE), torch.randn(columns, dtype=DTYPE)]
