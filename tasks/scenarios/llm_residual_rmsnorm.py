"""A residual add and the RMSNorm after it. Both results are kept."""

import torch
import torch.nn.functional as F
from torch import nn

DTYPE = torch.float32
WIDTH = 4096
SIZES = {"tokens": [8192, 1]}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(WIDTH, dtype=DTYPE) + 0.5)

    def forward(self, x, residual):
        total = x + residual
        return F.rms_norm(total, [WIDTH], self.weight, 1e-5), total


def get_inputs(tokens=8192):
    return [torch.randn(tokens, WIDTH, dtype=DTYPE), torch.randn(tokens, WIDTH, dtype=DTYPE)]
