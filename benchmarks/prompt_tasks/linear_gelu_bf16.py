"""A linear layer and GELU in bfloat16."""

import torch
from torch import nn

SIZES = {"tokens": [256, 1, 512]}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(128, 192, dtype=torch.bfloat16)

    def forward(self, x):
        return nn.functional.gelu(self.linear(x))


def get_inputs(tokens=256):
    return [torch.randn(tokens, 128, dtype=torch.bfloat16)]
