"""A square sparse matrix times a dense matrix. ELL: rows are padded to one length, with the column -1."""

import torch
from torch import nn

DTYPE = torch.float32
SLOTS = 16
WIDTH = 128
SIZES = {"n": [2**16, 1]}
STRUCTURED = {"columns": None}


class Model(nn.Module):
    def forward(self, columns, values, x):
        used = torch.where(columns >= 0, values.float(), 0)
        return (used[..., None] * x[columns.clamp(min=0)]).sum(1).to(x.dtype)


def get_inputs(n=2**16):
    columns = torch.randint(n, (n, SLOTS), dtype=torch.int32).sort().values  # a column that repeats adds up
    unused = torch.arange(SLOTS) >= torch.randint(SLOTS // 2, SLOTS + 1, (n, 1))
    return [columns.masked_fill(unused, -1), torch.randn(n, SLOTS, dtype=DTYPE), torch.randn(n, WIDTH, dtype=DTYPE)]
