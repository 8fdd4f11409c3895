"""The gradients of `x @ weight.T` for x and the weight."""

import torch
from torch import nn

DTYPE = torch.bfloat16
SIZES = {"tokens": [4096, 1], "inputs": [4096, 16], "outputs": [4096, 16]}


class Model(nn.Module):
    def forward(self, grad, x, weight):
        return grad @ weight, grad.T @ x


def get_inputs(tokens=4096, inputs=4096, outputs=4096):
    return [
        torch.randn(tokens, outputs, dtype=DTYPE),
        torch.randn(tokens, inputs, dtype=DTYPE),
        torch.randn(outputs, inputs, dtype=DTYPE) / inputs**0.5,
    ]
