"""The discrete Fourier transform of each image, in float32. The last dimension holds real and imaginary parts."""

import torch
from torch import nn

DTYPE = torch.float32
SIDE = 256
SIZES = {"batch": [256, 1]}


class Model(nn.Module):
    def forward(self, x):
        return torch.view_as_real(torch.fft.fft2(torch.view_as_complex(x.float()))).to(x.dtype).contiguous()


def get_inputs(batch=256):
    return [torch.randn(batch, SIDE, SIDE, 2, dtype=DTYPE)]
