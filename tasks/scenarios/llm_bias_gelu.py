"""A bias and the tanh form of GELU, as in GPT-2's MLP."""

import torch
import torch.nn.functional as F
from torch import nn

DTYPE = torch.float32
WIDTH = 3072
SIZES = {"tokens": [16384, 1]}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.bias = nn.Parameter(torch.randn(WIDTH, dtype=DTYPE))

    def forward(self, x):
        return F.gelu(x + self.bias, approximate="tanh")


def get_inputs(tokens=16384):
    return [torch.randn(tokens, WIDTH, dtype=DTYPE)]
