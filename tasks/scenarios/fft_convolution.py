"""Convolves each channel causally with a filter as long as the signal, through padded transforms in float32."""

import torch
from torch import nn

DTYPE = torch.float32
CHANNELS = 256
LENGTH = 2048
SIZES = {"batch": [16, 1]}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.filters = nn.Parameter(torch.randn(CHANNELS, LENGTH, dtype=DTYPE) / LENGTH**0.5)

    def forward(self, x):
        spectrum = torch.fft.rfft(x.float(), 2 * LENGTH) * torch.fft.rfft(self.filters.float(), 2 * LENGTH)
        return torch.fft.irfft(spectrum)[..., :LENGTH].to(x.dtype).contiguous()


def get_inputs(batch=16):
    return [torch.randn(batch, CHANNELS, LENGTH, dtype=DTYPE)]
