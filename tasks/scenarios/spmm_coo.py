"""A square sparse matrix times a dense matrix. COO: each value has its row and its column, sorted by row."""

import torch
from torch import nn

DTYPE = torch.float32
PER_ROW = 8  # on average
WIDTH = 128
SIZES = {"n": [2**16, 1]}
STRUCTURED = {"rows": None, "columns": None}


class Model(nn.Module):
    def forward(self, rows, columns, values, x):
        terms = values.float()[:, None] * x[columns]
        return terms.new_zeros(x.shape).index_add(0, rows, terms).to(x.dtype)


def pattern(n):
    """Distinct places in an n x n matrix, sorted by row. Early rows are long, and some late ones empty."""
    count = n * min(PER_ROW, n)
    places = (torch.rand(count, dtype=torch.float64) ** 2 * (n * n - count)).long().sort().values + torch.arange(count)
    return (places // n).int(), (places % n).int()


def get_inputs(n=2**16):
    rows, columns = pattern(n)
    return [rows, columns, torch.randn(rows.shape, dtype=DTYPE), torch.randn(n, WIDTH, dtype=DTYPE)]
