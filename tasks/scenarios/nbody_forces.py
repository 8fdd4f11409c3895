"""Each body's acceleration under the softened gravity of all the others, in float32."""

import torch
from torch import nn

DTYPE = torch.float32
SOFTENING = 0.01
SIZES = {"bodies": [4096, 2]}
STRUCTURED = {"masses": torch.abs}


class Model(nn.Module):
    def forward(self, positions, masses):
        offsets = positions.float()[None] - positions.float()[:, None]
        pull = masses * (offsets.square().sum(-1) + SOFTENING) ** -1.5
        return (offsets * pull[..., None]).sum(1).to(positions.dtype)


def get_inputs(bodies=4096):
    return [torch.randn(bodies, 3, dtype=DTYPE), torch.rand(bodies, dtype=DTYPE) + 0.5]
