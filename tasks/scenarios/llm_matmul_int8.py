"""A product of int8 activations and int8 weights, summed in int32, with a scale for each token and each output."""

import torch
from torch import nn

DTYPE = torch.float32
INPUTS = 4096
OUTPUTS = 4096
SIZES = {"tokens": [4096, 17]}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("weight", torch.randint(-127, 128, (OUTPUTS, INPUTS), dtype=torch.int8))
        self.register_buffer("scales", (torch.rand(OUTPUTS, dtype=DTYPE) + 1) / (127 * INPUTS**0.5))

    def forward(self, x, x_scales):
        return (torch._int_mm(x, self.weight.T).float() * x_scales[:, None] * self.scales).to(x_scales.dtype)


def get_inputs(tokens=4096):
    return [torch.randint(-127, 128, (tokens, INPUTS), dtype=torch.int8), (torch.rand(tokens, dtype=DTYPE) + 1) / 127]
