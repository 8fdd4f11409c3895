"""The dot product of two long vectors."""

import torch
from torch import nn

DTYPE = torch.float32
SIZES = {"n": [2**26, 1]}


class Model(nn.Module):
    def forward(self, x, y):
        return torch.dot(x, y)


def get_inputs(n=2**26):
    return [torch.randn(n, dtype=DTYPE), torch.randn(n, dtype=DTYPE)]
