"""The running sum along each row, kept in float32."""

import torch
from torch import nn

DTYPE = torch.float32
SIZES = {"rows": [512, 1], "length": [2**16, 1]}


class Model(nn.Module):
    def forward(self, x):
        return x.float().cumsum(-1).to(x.dtype)


def get_inputs(rows=512, length=2**16):
    return [torch.randn(rows, length, dtype=DTYPE)]
