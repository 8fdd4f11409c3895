"""`h[t] = decay[t] * h[t - 1] + x[t]` along each row from h = 0, as in state-space models, by doubling the reach."""

import torch
import torch.nn.functional as F
from torch import nn

DTYPE = torch.float32
SIZES = {"rows": [8192, 1], "length": [2048, 1]}
STRUCTURED = {"decay": lambda decay: decay.abs().clamp(max=1)}


class Model(nn.Module):
    def forward(self, decay, x):
        carried, h, reach = decay.float(), x.to(torch.float32, copy=True), 1
        while reach < x.shape[1]:
            h = h + carried * F.pad(h[:, :-reach], (reach, 0))
            carried, reach = carried * F.pad(carried[:, :-reach], (reach, 0)), 2 * reach
        return h.to(x.dtype)


def get_inputs(rows=8192, length=2048):
    return [1 - torch.rand(rows, length, dtype=DTYPE) ** 8, torch.randn(rows, length, dtype=DTYPE)]
