"""The discrete Fourier transform of each row, in float32. The last dimension holds real and imaginary parts."""

import torch
from torch import nn

DTYPE = torch.float32
LENGTH = 1024
SIZES = {"batch": [16384, 1]}


class Model(nn.Module):
    def forward(self, x):
        return torch.view_as_real(torch.fft.fft(torch.view_as_complex(x.float()))).to(x.dtype).contiguous()


def get_inputs(batch=16384):
    return [torch.randn(batch, LENGTH, 2, dtype=DTYPE)]
