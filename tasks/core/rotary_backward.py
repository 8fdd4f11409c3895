"""The gradient of the rotary position embedding: a rotation the other way."""

import torch
from torch import nn

DTYPE = torch.bfloat16
HEADS = 32
HALF = 64
SIZES = {"tokens": [8192, 1]}


class Model(nn.Module):
    def forward(self, grad, cos, sin):
        turned = grad * sin
        return grad * cos + torch.cat([turned[..., HALF:], -turned[..., :HALF]], -1)


def get_inputs(tokens=8192):
    angles = (torch.arange(tokens)[:, None] * 500000 ** -(torch.arange(HALF) / HALF)).repeat(1, 2)
    return [
        torch.randn(2, tokens, HEADS, 2 * HALF, dtype=DTYPE).transpose(1, 2),
        angles.cos().to(DTYPE),
        angles.sin().to(DTYPE),
    ]
