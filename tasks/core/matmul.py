"""Llama 3 8B's output projection."""

import torch
import torch.nn.functional as F
from torch import nn

DTYPE = torch.bfloat16
WIDTH = 4096
SIZES = {"tokens": [4096, 1]}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(WIDTH, WIDTH, dtype=DTYPE) / WIDTH**0.5)

    def forward(self, x):
        return F.linear(x, self.weight)


def get_inputs(tokens=4096):
    return [torch.randn(tokens, WIDTH, dtype=DTYPE)]
