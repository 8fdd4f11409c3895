"""The gradients of `silu(gated) * lifted` for x and both weights, where gated = x @ gate.T and lifted = x @ up.T."""

import torch
from torch import nn

DTYPE = torch.bfloat16
SIZES = {"tokens": [2048, 1], "width": [4096, 16], "hidden": [14336, 16]}


class Model(nn.Module):
    def forward(self, grad, x, gate, up, gated, lifted):
        sigmoid = gated.float().sigmoid()
        grad_gated = (grad.float() * lifted * sigmoid * (1 + gated * (1 - sigmoid))).to(x.dtype)
        grad_lifted = (grad.float() * gated * sigmoid).to(x.dtype)
        return torch.addmm(grad_gated @ gate, grad_lifted, up), grad_gated.T @ x, grad_lifted.T @ x


def get_inputs(tokens=2048, width=4096, hidden=14336):
    x = torch.randn(tokens, width, dtype=DTYPE)
    gate, up = (torch.randn(hidden, width, dtype=DTYPE) / width**0.5 for _ in range(2))
    return [torch.randn(tokens, hidden, dtype=DTYPE), x, gate, up, x @ gate.T, x @ up.T]
