"""SwiGLU's activation, on the two halves of a merged projection."""

import torch
import torch.nn.functional as F
from torch import nn

DTYPE = torch.float32
HIDDEN = 14336
SIZES = {"tokens": [4096, 1]}


class Model(nn.Module):
    def forward(self, x):
        return F.silu(x[:, :HIDDEN]) * x[:, HIDDEN:]


def get_inputs(tokens=4096):
    return [torch.randn(tokens, 2 * HIDDEN, dtype=DTYPE)]
