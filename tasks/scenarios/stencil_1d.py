"""The second derivative to eighth order, from nine points, wherever all nine exist."""

import torch
from torch import nn

DTYPE = torch.float32
WEIGHTS = (-1 / 560, 8 / 315, -1 / 5, 8 / 5, -205 / 72, 8 / 5, -1 / 5, 8 / 315, -1 / 560)
SIZES = {"n": [2**26, 9]}


class Model(nn.Module):
    def forward(self, u):
        wide, inner = u.float(), u.shape[0] - 8
        return sum(weight * wide[at : at + inner] for at, weight in enumerate(WEIGHTS)).to(u.dtype)


def get_inputs(n=2**26):
    return [torch.randn(n, dtype=DTYPE)]
