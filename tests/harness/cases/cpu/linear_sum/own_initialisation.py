"""accept: same parameter names, other starting values, no dropout at inference."""

from torch import nn


class ModelNew(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = nn.Linear(width, width)
        nn.init.normal_(self.linear.weight)

    def forward(self, x):
        return self.linear(x).sum(1)
