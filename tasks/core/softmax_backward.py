"""The gradient of softmax from its saved output: `y * (grad - sum(grad * y))`."""

import torch
from torch import nn

DTYPE = torch.bfloat16
SIZES = {"rows": [16384, 1], "length": [8192, 2]}


class Model(nn.Module):
    def forward(self, grad, y):
        return torch.ops.aten._softmax_backward_data(grad, y, -1, y.dtype)


def get_inputs(rows=16384, length=8192):
    return [torch.randn(rows, length, dtype=DTYPE), torch.randn(rows, length, dtype=DTYPE).softmax(-1)]
