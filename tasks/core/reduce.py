"""The sum of each row."""

import torch
from torch import nn

DTYPE = torch.bfloat16
WIDTH = 4096
SIZES = {"tokens": [16384, 1]}


class Model(nn.Module):
    def forward(self, x):
        return x.sum(-1)


def get_inputs(tokens=16384):
    return [torch.randn(tokens, WIDTH, dtype=DTYPE)]
