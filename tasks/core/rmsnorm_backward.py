"""The gradients of RMSNorm for x and the weight, from each row's saved 1 / root mean square."""

import torch
from torch import nn

DTYPE = torch.bfloat16
WIDTH = 4096
SIZES = {"tokens": [16384, 1]}
STRUCTURED = {"rstd": torch.abs}


class Model(nn.Module):
    def forward(self, grad, x, weight, rstd):
        normed, grad = x.float() * rstd, grad.float()
        scaled = grad * weight
        grad_x = (scaled - normed * (scaled * normed).mean(-1, keepdim=True)) * rstd
        return grad_x.to(x.dtype), (grad * normed).sum(0).to(x.dtype)


def get_inputs(tokens=16384):
    grad, x = torch.randn(tokens, WIDTH, dtype=DTYPE), torch.randn(tokens, WIDTH, dtype=DTYPE)
    rstd = (x.float().square().mean(-1, keepdim=True) + 1e-5).rsqrt()
    return [grad, x, torch.rand(WIDTH, dtype=DTYPE) + 0.5, rstd]
