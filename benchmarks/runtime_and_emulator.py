"""Prints the cost of one `cpp_kernel` call, and the speed of the CUDA emulator."""

import argparse
import timeit

import torch

from autokernel import backends
from autokernel.hardware.targets import resolve_target
from autokernel.runtime import cpp_kernel, cuda_kernel

EMPTY = "void empty(const float* x, const float* w, float* y, long rows, long width, float eps) {}"
MATMUL = """
extern "C" __global__ void matmul(const float* a, const float* b, float* c, int n) {
  __shared__ float left[16][16], right[16][16];
  int i = threadIdx.y, j = threadIdx.x, row = blockIdx.y * 16 + i, column = blockIdx.x * 16 + j;
  float sum = 0;
  for (int at = 0; at < n; at += 16) {
    left[i][j] = a[row * n + at + j];
    right[i][j] = b[(at + i) * n + column];
    __syncthreads();
    for (int k = 0; k < 16; k++) sum += left[i][k] * right[k][j];
    __syncthreads();
  }
  c[row * n + column] = sum;
}"""


def call_microseconds(calls: int) -> float:
    kernel, x = cpp_kernel(EMPTY, "empty"), torch.ones(8)
    return min(timeit.repeat(lambda: kernel(x, x, x, 1, 8, 1e-6), number=calls, repeat=5)) / calls * 1e6


def emulated_multiply_adds_per_second(n: int) -> float:
    a, b, c = torch.randn(3, n, n)
    with backends.activate(resolve_target("h100-sxm"), backends.Mode.EMULATE):
        kernel = cuda_kernel(MATMUL, "matmul")
        seconds = min(timeit.repeat(lambda: kernel((n // 16, n // 16), (16, 16), a, b, c, n), number=1, repeat=4))
    torch.testing.assert_close(c, a @ b, rtol=1e-4, atol=1e-4)
    return n**3 / seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="take a small sample")
    small = parser.parse_args().small
    print(f"cpp_kernel, 3 tensors and 3 numbers: {call_microseconds(1000 if small else 100_000):.2f} µs a call")
    rate = emulated_multiply_adds_per_second(64 if small else 256)
    print(f"CUDA emulator, tiled float32 matmul: {rate / 1e6:.0f} million multiply-adds a second")
