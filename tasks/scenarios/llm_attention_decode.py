"""One decoding step with grouped queries. Each sequence attends to its first `length` cached tokens."""

import torch
import torch.nn.functional as F
from torch import nn

DTYPE = torch.float32
KEY_HEADS = 8
GROUP = 4  # query heads for each key head
DEPTH = 128
SIZES = {"batch": [32, 1], "context": [2048, 1]}
STRUCTURED = {"lengths": None}


class Model(nn.Module):
    def forward(self, q, k, v, lengths):
        seen = torch.arange(k.shape[2], device=k.device) < lengths[:, None, None, None]
        return F.scaled_dot_product_attention(q, k, v, seen).contiguous()


def get_inputs(batch=32, context=2048):
    q, k, v = (torch.randn(batch, KEY_HEADS, rows, DEPTH, dtype=DTYPE) for rows in (GROUP, context, context))
    return [q, k, v, torch.randint(1 + context // 2, 1 + context, (batch,), dtype=torch.int32)]
