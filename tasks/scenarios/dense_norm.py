"""The Euclidean norm of each column."""

import torch
from torch import nn

DTYPE = torch.float32
SIZES = {"rows": [2**16, 1], "columns": [1024, 1]}


class Model(nn.Module):
    def forward(self, a):
        return torch.linalg.vector_norm(a, dim=0)


def get_inputs(rows=2**16, columns=1024):
    return [torch.randn(rows, columns, dtype=DTYPE)]
