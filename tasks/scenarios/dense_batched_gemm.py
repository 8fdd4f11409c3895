"""Many products of small square matrices."""

import torch
from torch import nn

DTYPE = torch.float32
SIDE = 64
SIZES = {"batch": [4096, 1]}


class Model(nn.Module):
    def forward(self, a, b):
        return torch.bmm(a, b)


def get_inputs(batch=4096):
    return [torch.randn(batch, SIDE, SIDE, dtype=DTYPE), torch.randn(batch, SIDE, SIDE, dtype=DTYPE)]
