"""A square sparse matrix times a dense matrix. CSC: column j has the values from offsets[j] to offsets[j + 1]."""

import torch
from torch import nn

DTYPE = torch.float32
PER_COLUMN = 8  # on average
WIDTH = 128
SIZES = {"n": [2**16, 1]}
STRUCTURED = {"offsets": None, "rows": None}


class Model(nn.Module):
    def forward(self, offsets, rows, values, x):
        columns = torch.repeat_interleave(offsets.diff(), output_size=values.shape[0])
        terms = values.float()[:, None] * x[columns]
        return terms.new_zeros(x.shape).index_add(0, rows, terms).to(x.dtype)


def pattern(n):
    """Distinct places in an n x n matrix, sorted by column. Early columns are long, and some late ones empty."""
    count = n * min(PER_COLUMN, n)
    places = (torch.rand(count, dtype=torch.float64) ** 2 * (n * n - count)).long().sort().values + torch.arange(count)
    return (places // n).int(), (places % n).int()


def get_inputs(n=2**16):
    columns, rows = pattern(n)
    offsets = torch.searchsorted(columns, torch.arange(n + 1, dtype=torch.int32), out_int32=True)
    return [offsets, rows, torch.randn(rows.shape, dtype=DTYPE), torch.randn(n, WIDTH, dtype=DTYPE)]
