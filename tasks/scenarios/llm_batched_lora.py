"""Adds to a layer's output the low-rank update of each token's own adapter."""

import torch
from torch import nn

DTYPE = torch.float32
ADAPTERS = 32
WIDTH = 4096
RANK = 16
SCALE = 2.0
SIZES = {"tokens": [256, 1]}
STRUCTURED = {"adapters": None}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Parameter(torch.randn(ADAPTERS, RANK, WIDTH, dtype=DTYPE) / WIDTH**0.5)
        self.up = nn.Parameter(torch.randn(ADAPTERS, WIDTH, RANK, dtype=DTYPE) / RANK**0.5)

    def forward(self, x, base, adapters):
        low = self.down[adapters] @ x[..., None]
        return base + SCALE * (self.up[adapters] @ low)[..., 0]


def get_inputs(tokens=256):
    return [
        torch.randn(tokens, WIDTH, dtype=DTYPE),
        torch.randn(tokens, WIDTH, dtype=DTYPE),
        torch.randint(ADAPTERS, (tokens,)),
    ]
