"""Simpson's rule for many curves, sampled `step` apart. A panel spans two steps."""

import torch
from torch import nn

DTYPE = torch.float32
SIZES = {"curves": [4096, 1], "panels": [4096, 1]}


class Model(nn.Module):
    def forward(self, y, step):
        wide = y.float()
        return (step / 3 * (wide[:, :-1:2] + 4 * wide[:, 1::2] + wide[:, 2::2]).sum(-1)).to(y.dtype)


def get_inputs(curves=4096, panels=4096):
    return [torch.randn(curves, 2 * panels + 1, dtype=DTYPE), 0.01]
