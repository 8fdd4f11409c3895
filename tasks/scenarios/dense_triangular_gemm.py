"""A matrix's lower triangle times another matrix. What lies above the diagonal is ignored."""

import torch
from torch import nn

DTYPE = torch.float32
SIZES = {"n": [4096, 1], "columns": [4096, 1]}


class Model(nn.Module):
    def forward(self, a, b):
        return a.tril() @ b


def get_inputs(n=4096, columns=4096):
    return [torch.randn(n, n, dtype=DTYPE), torch.randn(n, columns, dtype=DTYPE)]
