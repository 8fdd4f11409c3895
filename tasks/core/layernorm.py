"""LayerNorm at a width of 4,096."""

import torch
import torch.nn.functional as F
from torch import nn

DTYPE = torch.bfloat16
WIDTH = 4096
SIZES = {"tokens": [16384, 1]}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(WIDTH, dtype=DTYPE) + 0.5)
        self.bias = nn.Parameter(torch.randn(WIDTH, dtype=DTYPE))

    def forward(self, x):
        return F.layer_norm(x, [WIDTH], self.weight, self.bias, 1e-5)


def get_inputs(tokens=16384):
    return [torch.randn(tokens, WIDTH, dtype=DTYPE)]
