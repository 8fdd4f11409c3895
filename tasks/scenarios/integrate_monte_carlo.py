"""Integrates `exp(-|x|^2) cos(w . x)` over the unit cube for several w, as its mean over the given samples."""

import torch
from torch import nn

DTYPE = torch.float32
DIMENSIONS = 4
WAVES = 32
SIZES = {"count": [2**20, 1]}
STRUCTURED = {"samples": lambda x: x.abs().clamp(max=1)}


class Model(nn.Module):
    def forward(self, samples, waves):
        x = samples.float()
        phases = (x[:, None] * waves).sum(-1)
        return ((-x.square().sum(-1, keepdim=True)).exp() * phases.cos()).mean(0).to(samples.dtype)


def get_inputs(count=2**20):
    return [torch.rand(count, DIMENSIONS, dtype=DTYPE), torch.randn(WAVES, DIMENSIONS, dtype=DTYPE)]
