"""Picks each token's best experts, best first, and weighs them by a softmax over their logits."""

import torch
from torch import nn

DTYPE = torch.float32
EXPERTS = 128
CHOSEN = 8
SIZES = {"tokens": [2**16, 1]}


class Model(nn.Module):
    def forward(self, logits):
        best, experts = logits.topk(CHOSEN)
        return best.softmax(-1), experts


def get_inputs(tokens=2**16):
    return [torch.randn(tokens, EXPERTS, dtype=DTYPE)]
