"""A padded 3x3 convolution with a bias, as in ResNet's first stage."""

import torch
from torch import nn

DTYPE = torch.float32
CHANNELS = 64
SIZES = {"batch": [64, 1], "side": [56, 1]}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1, dtype=DTYPE)

    def forward(self, x):
        return self.conv(x)


def get_inputs(batch=64, side=56):
    return [torch.randn(batch, CHANNELS, side, side, dtype=DTYPE)]
