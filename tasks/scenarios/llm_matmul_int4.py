"""A linear layer with 4-bit weights: two to a byte, the low half first, offset by 8, with a scale for each group."""

import torch
import torch.nn.functional as F
from torch import nn

DTYPE = torch.float32
OUTPUTS = 4096
GROUPS = 32
GROUP = 128  # inputs that share a scale
SIZES = {"tokens": [16, 1, 64]}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("packed", torch.randint(256, (OUTPUTS, GROUPS, GROUP // 2), dtype=torch.uint8))
        self.register_buffer("scales", (torch.rand(OUTPUTS, GROUPS, dtype=DTYPE) + 1) / 512)

    def forward(self, x):
        codes = torch.stack([self.packed & 15, self.packed >> 4], -1).flatten(-2)
        weight = (codes.to(x.dtype) - 8) * self.scales[..., None]
        return F.linear(x, weight.flatten(1))


def get_inputs(tokens=16):
    return [torch.randn(tokens, GROUPS * GROUP, dtype=DTYPE)]
