"""A short causal depthwise convolution and its activation, as in state-space models."""

import torch
from torch import nn

SIZES = {"batch": [2, 1, 4], "tokens": [1024, 1, 2048]}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(256, 256, 4, groups=256, padding=3)

    def forward(self, x):
        return nn.functional.silu(self.conv(x)[..., : x.shape[-1]])


def get_inputs(batch=2, tokens=1024):
    return [torch.randn(batch, 256, tokens)]
