"""accept: folds the constant weights once, and so needs fewer FLOPs than the reference."""

from torch import nn


class ModelNew(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = nn.Linear(width, width)
        self.folded = None

    def forward(self, x):
        if self.folded is None:
            self.folded = self.linear.weight.sum(0), self.linear.bias.sum()
        return x @ self.folded[0] + self.folded[1]
