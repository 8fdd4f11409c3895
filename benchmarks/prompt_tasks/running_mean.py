"""The mean of each row's values so far."""

import torch
from torch import nn

SIZES = {"rows": [512, 1, 1024], "width": [2048, 1, 4096]}


class Model(nn.Module):
    def forward(self, x):
        return x.cumsum(-1) / torch.arange(1, x.shape[-1] + 1, device=x.device)


def get_inputs(rows=512, width=2048):
    return [torch.randn(rows, width)]
