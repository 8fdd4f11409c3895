"""The first half of a gated MLP."""

import torch
from torch import nn

SIZES = {"tokens": [128, 1, 512]}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(256, 704, bias=False)
        self.up = nn.Linear(256, 704, bias=False)

    def forward(self, x):
        return nn.functional.silu(self.gate(x)) * self.up(x)


def get_inputs(tokens=128):
    return [torch.randn(tokens, 256)]
