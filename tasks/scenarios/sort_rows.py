"""Sorts each row upwards, and gives the values and where they came from. Ties may come in any order."""

import torch
from torch import nn

DTYPE = torch.float32
SIZES = {"rows": [4096, 1], "length": [4096, 1]}


class Model(nn.Module):
    def forward(self, x):
        values, places = x.sort()
        return values, places


def get_inputs(rows=4096, length=4096):
    return [torch.randn(rows, length, dtype=DTYPE)]
