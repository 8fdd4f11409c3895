"""Causal attention, written out."""

import torch
from torch import nn

SIZES = {"batch": [2, 1, 4], "tokens": [256, 1, 384]}


class Model(nn.Module):
    def forward(self, q, k, v):
        tokens = q.shape[-2]
        scores = q @ k.transpose(-1, -2) * 0.125
        future = torch.ones(tokens, tokens, dtype=torch.bool, device=q.device).triu(1)
        return scores.masked_fill(future, float("-inf")).softmax(-1) @ v


def get_inputs(batch=2, tokens=256):
    return [torch.randn(batch, 4, tokens, 64) for _ in range(3)]
