"""A 3 x 3 median filter, with no padding."""

import torch
from torch import nn

SIZES = {"height": [130, 3, 260], "width": [258, 3, 520]}


class Model(nn.Module):
    def forward(self, x):
        return x.unfold(1, 3, 1).unfold(2, 3, 1).flatten(3).median(-1).values


def get_inputs(height=130, width=258):
    return [torch.randn(3, height, width)]
