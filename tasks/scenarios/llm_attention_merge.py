"""Merges attention over two parts of the keys, from each part's output and log-sum-exp."""

import torch
from torch import nn

DTYPE = torch.float32
HEADS = 32
DEPTH = 128
SIZES = {"tokens": [8192, 1]}


class Model(nn.Module):
    def forward(self, first, first_lse, second, second_lse):
        lse = torch.logaddexp(first_lse, second_lse)
        out = first * (first_lse - lse).exp()[..., None] + second * (second_lse - lse).exp()[..., None]
        return out.to(first.dtype), lse


def get_inputs(tokens=8192):
    first, second = (torch.randn(tokens, HEADS, DEPTH, dtype=DTYPE) for _ in range(2))
    return [first, torch.randn(tokens, HEADS), second, torch.randn(tokens, HEADS)]
