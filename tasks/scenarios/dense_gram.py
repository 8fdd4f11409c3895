"""The symmetric product `a.T @ a` of a tall matrix."""

import torch
from torch import nn

DTYPE = torch.float32
SIZES = {"rows": [2**16, 1], "columns": [512, 1]}


class Model(nn.Module):
    def forward(self, a):
        return a.T @ a


def get_inputs(rows=2**16, columns=512):
    return [torch.randn(rows, columns, dtype=DTYPE)]
