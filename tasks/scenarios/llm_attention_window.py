"""Causal attention in which a token sees itself and the tokens just before it, `window` in all."""

import torch
import torch.nn.functional as F
from torch import nn

DTYPE = torch.float32
HEADS = 16
DEPTH = 128
SIZES = {"tokens": [4096, 1]}


class Model(nn.Module):
    def forward(self, q, k, v, window):
        seen = torch.ones(q.shape[2], q.shape[2], dtype=torch.bool, device=q.device).tril().triu(1 - window)
        return F.scaled_dot_product_attention(q, k, v, seen).contiguous()


def get_inputs(tokens=4096):
    return [*(torch.randn(1, HEADS, tokens, DEPTH, dtype=DTYPE) for _ in range(3)), 1 + tokens // 4]
