"""A small BERT-style sentence encoder: post-norm blocks, exact GELU, a padding mask and mean pooling."""

import torch
import torch.nn.functional as F
from torch import nn

VOCABULARY = 8192


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))
        self.attention_norm = nn.LayerNorm(width, eps=1e-12)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)
        self.mlp_norm = nn.LayerNorm(width, eps=1e-12)
        self.dropout = nn.Dropout(0.1)

    def forward(self, x, mask):
        q, k, v = (part(x).unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in (self.q, self.k, self.v))
        attended = F.scaled_dot_product_attention(q, k, v, attn_mask=mask[:, None, None, :])
        x = self.attention_norm(x + self.dropout(self.out(attended.transpose(1, 2).flatten(2))))
        return self.mlp_norm(x + self.dropout(self.down(F.gelu(self.up(x)))))


class Model(nn.Module):
    def __init__(self, layers=4, width=256, heads=4, context=512):
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, width)
        self.positions = nn.Embedding(context, width)
        self.norm = nn.LayerNorm(width, eps=1e-12)
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(layers))

    def forward(self, ids, mask):
        """One vector a sentence. `mask` is False at padding."""
        x = self.norm(self.tokens(ids) + self.positions(torch.arange(ids.shape[1], device=ids.device)))
        for block in self.blocks:
            x = block(x, mask)
        return (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp_min(1)


def get_inputs():
    lengths = torch.randint(64, 129, (8, 1))
    return {"ids": torch.randint(0, VOCABULARY, (8, 128)), "mask": torch.arange(128) < lengths}
