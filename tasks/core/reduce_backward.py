"""The gradient of each row's sum, written out in full."""

import torch
from torch import nn

DTYPE = torch.bfloat16
WIDTH = 4096
SIZES = {"tokens": [16384, 1]}


class Model(nn.Module):
    def forward(self, grad):
        return grad[:, None].repeat(1, WIDTH)


def get_inputs(tokens=16384):
    return [torch.randn(tokens, dtype=DTYPE)]
