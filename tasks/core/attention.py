"""Llama 3 8B's causal attention with grouped queries, on tensors laid out by token."""

import torch
import torch.nn.functional as F
from torch import nn

DTYPE = torch.bfloat16
KEY_HEADS = 8
GROUP = 4  # query heads for each key head
DEPTH = 128
SIZES = {"tokens": [4096, 1]}


class Model(nn.Module):
    def forward(self, q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def get_inputs(tokens=4096):
    heads = (KEY_HEADS * GROUP, KEY_HEADS, KEY_HEADS)
    return [torch.randn(1, tokens, count, DEPTH, dtype=DTYPE).transpose(1, 2) for count in heads]
