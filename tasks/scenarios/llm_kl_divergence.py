"""Distillation's loss for each token: the divergence of the student's distribution from the teacher's."""

import torch
from torch import nn

DTYPE = torch.float32
CLASSES = 32000
SIZES = {"tokens": [1024, 1]}


class Model(nn.Module):
    def forward(self, student, teacher):
        log_q, log_p = student.float().log_softmax(-1), teacher.float().log_softmax(-1)
        return (log_p.exp() * (log_p - log_q)).sum(-1).to(student.dtype)


def get_inputs(tokens=1024):
    return [torch.randn(tokens, CLASSES, dtype=DTYPE), torch.randn(tokens, CLASSES, dtype=DTYPE)]
