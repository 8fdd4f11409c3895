"""The gradients of LayerNorm for x, the weight and the bias, from each row's saved mean and 1 / deviation."""

import torch
from torch import nn

DTYPE = torch.bfloat16
WIDTH = 4096
SIZES = {"tokens": [16384, 1]}
STRUCTURED = {"rstd": torch.abs}


class Model(nn.Module):
    def forward(self, grad, x, weight, mean, rstd):
        normed, grad = (x.float() - mean) * rstd, grad.float()
        scaled = grad * weight
        grad_x = (scaled - scaled.mean(-1, keepdim=True) - normed * (scaled * normed).mean(-1, keepdim=True)) * rstd
        return grad_x.to(x.dtype), (grad * normed).sum(0).to(x.dtype), grad.sum(0).to(x.dtype)


def get_inputs(tokens=16384):
    grad, x = torch.randn(tokens, WIDTH, dtype=DTYPE), torch.randn(tokens, WIDTH, dtype=DTYPE)
    variance, mean = torch.var_mean(x.float(), -1, correction=0, keepdim=True)
    return [grad, x, torch.rand(WIDTH, dtype=DTYPE) + 0.5, mean, (variance + 1e-5).rsqrt()]
