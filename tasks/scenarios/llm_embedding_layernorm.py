"""BERT's input layer: token and position embeddings, added and normalised."""

import torch
from torch import nn

DTYPE = torch.float32
VOCABULARY = 30522
LENGTH = 512
WIDTH = 768
SIZES = {"batch": [32, 1]}
STRUCTURED = {"ids": None}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH, dtype=DTYPE)
        self.positions = nn.Parameter(torch.randn(LENGTH, WIDTH, dtype=DTYPE))
        self.norm = nn.LayerNorm(WIDTH, dtype=DTYPE)

    def forward(self, ids):
        return self.norm(self.tokens(ids) + self.positions)


def get_inputs(batch=32):
    return [torch.randint(VOCABULARY, (batch, LENGTH))]
