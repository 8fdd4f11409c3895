"""Solves many small systems `lower @ x = b` by forward substitution, in float32."""

import torch
from torch import nn

DTYPE = torch.float32
SIDE = 64
COLUMNS = 16
SIZES = {"batch": [4096, 1]}
STRUCTURED = {"lower": None}  # its diagonal must dominate


class Model(nn.Module):
    def forward(self, lower, b):
        return torch.linalg.solve_triangular(lower.float(), b.float(), upper=False).to(b.dtype).contiguous()


def get_inputs(batch=4096):
    lower = torch.randn(batch, SIDE, SIDE).tril(-1) / SIDE + torch.diag_embed(torch.rand(batch, SIDE) + 1)
    return [lower.to(DTYPE), torch.randn(batch, SIDE, COLUMNS, dtype=DTYPE)]
