"""Llama 3 8B's rotary position embedding, which pairs the two halves of each head."""

import torch
from torch import nn

DTYPE = torch.bfloat16
HEADS = 32
HALF = 64
SIZES = {"tokens": [8192, 1]}


class Model(nn.Module):
    def forward(self, x, cos, sin):
        return x * cos + torch.cat([-x[..., HALF:], x[..., :HALF]], -1) * sin


def get_inputs(tokens=8192):
    angles = (torch.arange(tokens)[:, None] * 500000 ** -(torch.arange(HALF) / HALF)).repeat(1, 2)
    return [
        torch.randn(2, tokens, HEADS, 2 * HALF, dtype=DTYPE).transpose(1, 2),
        angles.cos().to(DTYPE),
        angles.sin().to(DTYPE),
    ]
