"""The four largest values of each row, in order."""

import torch
from torch import nn

SIZES = {"rows": [4096, 1, 8192]}


class Model(nn.Module):
    def forward(self, x):
        return x.topk(4, dim=-1).values


def get_inputs(rows=4096):
    return [torch.randn(rows, 64)]
