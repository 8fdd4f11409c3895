"""accept: try, except and pass are ordinary Python."""

import torch
from torch import nn

try:  # noqa: SIM105
    import an_optional_package  # noqa: F401
except ImportError:
    pass


class ModelNew(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * self.weight
