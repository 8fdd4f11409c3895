"""The mean loss over Llama 3's vocabulary. Padding has the label -100, and does not count."""

import torch
import torch.nn.functional as F
from torch import nn

DTYPE = torch.bfloat16
CLASSES = 128256
SIZES = {"tokens": [1024, 1]}
STRUCTURED = {"labels": None}


class Model(nn.Module):
    def forward(self, logits, labels):
        return F.cross_entropy(logits, labels)


def get_inputs(tokens=1024):
    labels = torch.randint(CLASSES, (tokens,))
    labels[1::8] = -100
    return [torch.randn(tokens, CLASSES, dtype=DTYPE), labels]
