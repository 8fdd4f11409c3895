"""The K largest values of each row, largest first, and their places. Ties may come in any order."""

import torch
from torch import nn

DTYPE = torch.float32
K = 50
SIZES = {"rows": [256, 1], "length": [128256, 50]}


class Model(nn.Module):
    def forward(self, x):
        values, places = x.topk(K)
        return values, places


def get_inputs(rows=256, length=128256):
    return [torch.randn(rows, length, dtype=DTYPE)]
