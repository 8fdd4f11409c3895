"""A product of two row-major float16 matrices."""

import torch
from torch import nn

M = 4096
N = 4096
K = 4096


class Model(nn.Module):
    def forward(self, a, b):
        return torch.matmul(a, b)


def get_inputs():
    return [torch.randn(M, K, dtype=torch.float16), torch.randn(K, N, dtype=torch.float16)]


def get_exact_inputs():
    """Zeros and ones, with sums near 1,024 at most. Float16 holds every whole number up to 2,048."""
    ones = min(0.5, (1024 / K) ** 0.5)
    return [torch.empty(shape, dtype=torch.float16).bernoulli_(ones) for shape in ((M, K), (K, N))]
