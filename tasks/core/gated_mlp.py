"""The gate and up projections of Llama 3 8B's MLP."""

import torch
import torch.nn.functional as F
from torch import nn

DTYPE = torch.bfloat16
WIDTH = 4096
HIDDEN = 14336
SIZES = {"tokens": [2048, 1]}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Parameter(torch.randn(HIDDEN, WIDTH, dtype=DTYPE) / WIDTH**0.5)
        self.up = nn.Parameter(torch.randn(HIDDEN, WIDTH, dtype=DTYPE) / WIDTH**0.5)

    def forward(self, x):
        return F.silu(F.linear(x, self.gate)) * F.linear(x, self.up)


def get_inputs(tokens=2048):
    return [torch.randn(tokens, WIDTH, dtype=DTYPE)]
