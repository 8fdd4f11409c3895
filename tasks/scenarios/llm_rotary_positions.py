"""Rotates neighbouring pairs of each head by the angles of the token's position, looked up in tables."""

import torch
from torch import nn

DTYPE = torch.float32
HEADS = 32
PAIRS = 64
CONTEXT = 8192
SIZES = {"tokens": [8192, 1]}
STRUCTURED = {"positions": None}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        angles = torch.arange(CONTEXT)[:, None] * 10000 ** -(torch.arange(PAIRS) / PAIRS)
        self.register_buffer("cos", angles.cos().to(DTYPE))
        self.register_buffer("sin", angles.sin().to(DTYPE))

    def forward(self, x, positions):
        cos, sin = self.cos[positions, None], self.sin[positions, None]
        even, odd = x[..., 0::2], x[..., 1::2]
        return torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(-2)


def get_inputs(tokens=8192):
    return [torch.randn(tokens, HEADS, 2 * PAIRS, dtype=DTYPE), torch.randint(CONTEXT, (tokens,))]
