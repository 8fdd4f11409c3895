"""The nearest centre of each point. A point's own squared length is left out, since it changes no ranking."""

import torch
from torch import nn

DTYPE = torch.float32
DIMENSIONS = 64
SIZES = {"count": [2**18, 1], "clusters": [256, 2]}


class Model(nn.Module):
    def forward(self, points, centres):
        return torch.addmm(centres.square().sum(1), points, centres.T, alpha=-2).argmin(1)


def get_inputs(count=2**18, clusters=256):
    return [torch.randn(count, DIMENSIONS, dtype=DTYPE), torch.randn(clusters, DIMENSIONS, dtype=DTYPE)]
