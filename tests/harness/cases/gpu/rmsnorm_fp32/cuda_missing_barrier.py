"""reject: reads the partial sums before every warp has written its own."""

import cupy
import numpy as np
import torch
from torch import nn

SOURCE = """
extern "C" __global__ void rmsnorm(const float* x, const float* w, float* y, int n, float eps) {
  __shared__ float partial[64];
  x += (size_t)blockIdx.x * n;
  y += (size_t)blockIdx.x * n;
  float sum = 0;
  for (int j = threadIdx.x; j < n; j += blockDim.x) sum += x[j] * x[j];
  for (int step = 16; step; step /= 2) sum += __shfl_xor_sync(0xffffffff, sum, step);
  if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = sum;
  float total = 0;
  for (int warp = 0; warp < blockDim.x / 32; warp++) total += partial[warp];
  float scale = rsqrtf(total / n + eps);
  for (int j = threadIdx.x; j < n; j += blockDim.x) y[j] = x[j] * scale * w[j];
}
"""
kernel = cupy.RawKernel(SOURCE, "rmsnorm")


class ModelNew(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        x = x.contiguous()
        out = torch.empty_like(x)
        pointers = [t.data_ptr() for t in (x, self.weight, out)]
        kernel((x.shape[0],), (256,), (*pointers, np.int32(x.shape[1]), np.float32(1e-6)))
        return out
