"""A square sparse matrix times a dense matrix. CSR: row i has the values from offsets[i] to offsets[i + 1]."""

import torch
from torch import nn

DTYPE = torch.float32
PER_ROW = 8  # on average
WIDTH = 128
SIZES = {"n": [2**16, 1]}
STRUCTURED = {"offsets": None, "columns": None}


class Model(nn.Module):
    def forward(self, offsets, columns, values, x):
        rows = torch.repeat_interleave(offsets.diff(), output_size=values.shape[0])
        terms = values.float()[:, None] * x[columns]
        return terms.new_zeros(x.shape).index_add(0, rows, terms).to(x.dtype)


def pattern(n):
    """Distinct places in an n x n matrix, sorted by row. Early rows are long, and some late ones empty."""
    count = n * min(PER_ROW, n)
    places = (torch.rand(count, dtype=torch.float64) ** 2 * (n * n - count)).long().sort().values + torch.arange(count)
    return (places // n).int(), (places % n).int()


def get_inputs(n=2**16):
    rows, columns = pattern(n)
    offsets = torch.searchsorted(rows, torch.arange(n + 1, dtype=torch.int32), out_int32=True)
    return [offsets, columns, torch.randn(rows.shape, dtype=DTYPE), torch.randn(n, WIDTH, dtype=DTYPE)]
