"""The gradient of the mean loss for the logits. Padding has the label -100, and gets none."""

import torch
from torch import nn

DTYPE = torch.bfloat16
CLASSES = 128256
SIZES = {"tokens": [1024, 1]}
STRUCTURED = {"labels": None}


class Model(nn.Module):
    def forward(self, grad, logits, labels):
        counted = labels != -100
        is_label = torch.arange(CLASSES, device=labels.device) == labels[:, None]
        scale = grad.float() * counted / counted.sum()
        return ((logits.float().softmax(-1) - is_label.float()) * scale[:, None]).to(logits.dtype)


def get_inputs(tokens=1024):
    labels = torch.randint(CLASSES, (tokens,))
    labels[1::8] = -100
    return [torch.rand((), dtype=DTYPE) + 0.5, torch.randn(tokens, CLASSES, dtype=DTYPE), labels]
