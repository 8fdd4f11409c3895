"""`alpha * a @ b + beta * c`."""

import torch
from torch import nn

DTYPE = torch.float32
SIZES = {"m": [4096, 1], "n": [4096, 1], "k": [4096, 1]}


class Model(nn.Module):
    def forward(self, a, b, c, alpha, beta):
        return torch.addmm(c, a, b, alpha=alpha, beta=beta)


def get_inputs(m=4096, n=4096, k=4096):
    return [
        torch.randn(m, k, dtype=DTYPE),
        torch.randn(k, n, dtype=DTYPE) / k**0.5,
        torch.randn(m, n, dtype=DTYPE),
        1.5,
        0.5,
    ]
