"""Softmax over rows as long as Llama 3 8B's context."""

import torch
from torch import nn

DTYPE = torch.bfloat16
SIZES = {"rows": [16384, 1], "length": [8192, 1]}


class Model(nn.Module):
    def forward(self, x):
        return x.softmax(-1)


def get_inputs(rows=16384, length=8192):
    return [torch.randn(rows, length, dtype=DTYPE)]
