"""`alpha * x + y` on long vectors."""

import torch
from torch import nn

DTYPE = torch.float32
SIZES = {"n": [2**26, 1]}


class Model(nn.Module):
    def forward(self, x, y, alpha):
        return torch.add(y, x, alpha=alpha)


def get_inputs(n=2**26):
    return [torch.randn(n, dtype=DTYPE), torch.randn(n, dtype=DTYPE), 1.5]
