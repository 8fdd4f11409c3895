"""One decoding step on a paged cache. `table` lists each sequence's pages, and `lengths` counts its tokens."""

import torch
import torch.nn.functional as F
from torch import nn

DTYPE = torch.float32
KEY_HEADS = 8
GROUP = 4  # query heads for each key head
DEPTH = 128
PAGE = 16  # tokens
SIZES = {"batch": [32, 1], "pages": [128, 1]}
STRUCTURED = {"table": None, "lengths": None}


class Model(nn.Module):
    def forward(self, q, k_pages, v_pages, table, lengths):
        k, v = (cache[table].flatten(1, 2).transpose(1, 2) for cache in (k_pages, v_pages))
        seen = torch.arange(k.shape[2], device=k.device) < lengths[:, None, None, None]
        return F.scaled_dot_product_attention(q, k, v, seen).contiguous()


def get_inputs(batch=32, pages=128):
    k_pages, v_pages = (torch.randn(batch * pages, PAGE, KEY_HEADS, DEPTH, dtype=DTYPE) for _ in range(2))
    table = torch.randperm(batch * pages, dtype=torch.int32).view(batch, pages)
    lengths = torch.randint(1 + pages * PAGE // 2, 1 + pages * PAGE, (batch,), dtype=torch.int32)
    return [torch.randn(batch, KEY_HEADS, GROUP, DEPTH, dtype=DTYPE), k_pages, v_pages, table, lengths]
