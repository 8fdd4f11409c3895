"""Small CUDA kernels with the answers that a GPU gives, for the emulator's tests and for the same tests on hardware."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F

from autokernel.runtime import cuda_kernel


@dataclass(frozen=True)
class Case:
    """`k(const In* x, Out* y)`, where y starts as zeros shaped like `expected(x)`."""

    source: str
    make: Callable
    expected: Callable
    grid: object = 1
    block: object = 32
    shared: int = 0
    tolerance: float = 0.0
    defines: dict = field(default_factory=dict)

    def run(self, device):
        torch.manual_seed(0)
        x = self.make()
        expected = self.expected(x)
        y = torch.zeros(expected.shape, dtype=expected.dtype, device=device)
        cuda_kernel(self.source, "k", defines=self.defines)(self.grid, self.block, x.to(device), y, shared=self.shared)
        return y.cpu(), expected


def _shuffled(x):
    lane = torch.arange(32)
    sources = [lane // 8 * 8 + 3, torch.where(lane % 16 >= 2, lane - 2, lane), torch.where(lane < 27, lane + 5, lane)]
    ballot = int((x % 2 << lane).sum())
    halves = x.view(2, 16).sum(1).repeat_interleave(16)
    votes = [(ballot + 2**31) % 2**32 - 2**31, int((x > 90).any()), int((x > 90).all()), int((x % 2).sum())]
    rows = [*(x[source] for source in sources), x[lane ^ 9], halves, *(torch.full((32,), vote) for vote in votes)]
    return torch.stack([*rows, (lane < 5) * 31]).int()


def _edge_floats():
    edges = [0.0, -0.0, 65504, 65519.9, 65520, 1e30, -1e30, 3.4e38, torch.inf, torch.nan, 2**-24, 2**-25, 1.5 * 2**-24]
    ties = torch.arange(1024, 3072) + 0.5
    wide = torch.randn(4096 - len(edges) - len(ties)) * 10.0 ** torch.randint(-9, 6, (4096 - len(edges) - len(ties),))
    return torch.cat([torch.tensor(edges), ties, wide])


def _tf32(x):
    return ((x.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


_WMMA = """
#include <cuda_bf16.h>
#include <mma.h>
using namespace nvcuda;
extern "C" __global__ void k(const T* x, float* y) {
  wmma::fragment<wmma::matrix_a, M, N, K, E, wmma::row_major> a;
  wmma::fragment<wmma::matrix_b, M, N, K, E, wmma::col_major> b;
  wmma::fragment<wmma::accumulator, M, N, K, float> c;
  wmma::fill_fragment(c, 1.f);
  for (int at = 0; at < 32; at += K) {
    wmma::load_matrix_sync(a, x + at, 32);
    wmma::load_matrix_sync(b, x + 32 * 32 + at, 32);
#if K == 8
    for (int i = 0; i < a.num_elements; i++) a.x[i] = wmma::__float_to_tf32(a.x[i]);
    for (int i = 0; i < b.num_elements; i++) b.x[i] = wmma::__float_to_tf32(b.x[i]);
#endif
    wmma::mma_sync(c, a, b, c);
  }
  for (int i = 0; i < c.num_elements; i++) c.x[i] *= 2;
  wmma::store_matrix_sync(y, c, N, wmma::mem_row_major);
}"""


def _wmma(dtype, stored, element, m, n, k, rounded=lambda x: x.float()):
    return Case(
        _WMMA,
        lambda: torch.randn(2, 32, 32).to(dtype),
        lambda x: 2 * (rounded(x[0, :m]) @ rounded(x[1, :n]).T + 1),
        tolerance=2e-5,
        defines={"T": stored, "E": element, "M": m, "N": n, "K": k},
    )


_PAIRS = """
#include <cuda_bf16.h>
#include <cuda_fp16.h>
extern "C" __global__ void k(const H2* x, H2* y) {
  H2 a = x[threadIdx.x], b = __ldg(x + 32 + threadIdx.x);
  y += threadIdx.x;
  y[0] = __hadd2(a, b), y[32] = a * b, y[64] = __hfma2(a, b, a), y[96] = __hmax2(a, __hneg2(b));
  y[128] = __lowhigh2highlow(__shfl_xor_sync(0xffffffff, a, 0));
}"""


def _pairs(dtype, name):
    def expected(x):
        a, b = x.double()
        return torch.stack([a + b, a * b, a * b + a, a.maximum(-b), a.flip(-1)]).to(dtype)

    return Case(_PAIRS, lambda: torch.randn(2, 32, 2).to(dtype), expected, defines={"H2": name})


CASES = {
    "warp operations": Case(
        """extern "C" __global__ void k(const int* x, int* y) {
          int lane = threadIdx.x, v = x[lane];
          y += lane;
          y[0] = __shfl_sync(~0u, v, 3, 8);
          y[32] = __shfl_up_sync(~0u, v, 2, 16);
          y[64] = __shfl_down_sync(~0u, v, 5);
          y[96] = __shfl_xor_sync(~0u, v, 9);
          y[128] = __reduce_add_sync(lane < 16 ? 0xffff : 0xffff0000, v);
          y[160] = __ballot_sync(~0u, v % 2);
          y[192] = __any_sync(~0u, v > 90) != 0;
          y[224] = __all_sync(~0u, v > 90) != 0;
          y[256] = __syncthreads_count(v % 2);
          if (lane < 5) y[288] = __ballot_sync(__activemask(), 1);
        }""",
        lambda: torch.randint(100, (32,), dtype=torch.int32),
        _shuffled,
    ),
    "tiled transpose": Case(
        """extern "C" __global__ void k(const float* x, float* y) {
          __shared__ float tile[16][17];
          int row = blockIdx.y * 16, column = blockIdx.x * 16, i = threadIdx.y, j = threadIdx.x;
          if (row + i < 37 && column + j < 21) tile[i][j] = x[(row + i) * 21 + column + j];
          __syncthreads();
          if (column + i < 21 && row + j < 37) y[(column + i) * 37 + row + j] = tile[j][i];
        }""",
        lambda: torch.randn(37, 21),
        lambda x: x.T,
        grid=(2, 3),
        block=(16, 16),
    ),
    "volatile reduction in 64 KB of dynamic shared memory": Case(
        """extern __shared__ __align__(16) int memory[];  // at file scope
        template <int N> __device__ void last_warp(volatile int* s, int t) {
          for (int step = N; step; step /= 2) { int v = s[t] + s[t + step]; __syncwarp(); s[t] = v; __syncwarp(); }
        }
        extern "C" __global__ void k(const int* x, int* y) {
          int* s = memory + 16000, t = threadIdx.x;
          s[t] = x[blockIdx.x * 128 + t];
          __syncthreads();
          if (t >= 64) return;
          s[t] += s[t + 64];
          __syncthreads();
          if (t < 32) last_warp<32>(s, t);
          if (t == 0) y[blockIdx.x] = s[0];
        }""",
        lambda: torch.randint(100, (3, 128), dtype=torch.int32),
        lambda x: x.sum(1).int(),
        grid=3,
        block=128,
        shared=65536,
    ),
    "histogram by atomics": Case(
        """__constant__ int weights[2] = {1, 1};
        extern "C" __global__ void k(const int* x, float* y) {
          __shared__ int bins[8], any;
          if (threadIdx.x < 8) bins[threadIdx.x] = 0;
          any = 1;  // every thread writes the same value
          __syncthreads();
          atomicAdd(&bins[x[blockIdx.x * blockDim.x + threadIdx.x]], weights[threadIdx.x % 2] * any);
          __syncthreads();
          if (threadIdx.x < 8) atomicAdd(y + threadIdx.x, bins[threadIdx.x]);
        }""",
        lambda: torch.randint(8, (5 * 70,), dtype=torch.int32),
        lambda x: x.bincount().float(),
        grid=5,
        block=70,
    ),
    "the last block adds up, after a fence": Case(
        """__device__ unsigned finished;
        extern "C" __global__ void k(const int* x, int* y) {
          y[blockIdx.x] = x[blockIdx.x];
          __threadfence();
          if (atomicInc(&finished, 3) == 3) for (int i = 0; i < 4; i++) y[4] += __ldcv(y + i);
        }""",
        lambda: torch.randint(100, (4,), dtype=torch.int32),
        lambda x: torch.cat([x, x.sum(0, keepdim=True)]).int(),
        grid=4,
        block=1,
    ),
    "rounding to 16 bits": Case(
        """#include <cuda_bf16.h>
        #include <cuda_fp16.h>
        extern "C" __global__ void k(const float* x, float* y) {
          int i = blockIdx.x * blockDim.x + threadIdx.x;
          y[i] = __half2float(__float2half(x[i]));
          y[4096 + i] = __bfloat1622float2(__floats2bfloat162_rn(0, x[i])).y;
        }""",
        _edge_floats,
        lambda x: torch.stack([x.half().float(), x.bfloat16().float()]),
        grid=16,
        block=256,
    ),
    "common idioms": Case(
        """#include <cuda_runtime.h>
        #include <cuda_fp16.h>
        #include <cuda/std/cstdint>
        #include <cuda/std/limits>
        #include <cuda/std/type_traits>
        #define N 64
        union Eight { uint4 bits; half values[8]; half2 pairs[4]; };
        __device__ float atomicMax(float* to, float v) {
          int old = __float_as_int(*(volatile float*)to), seen;
          do old = atomicCAS((int*)to, seen = old, __float_as_int(fmaxf(v, __int_as_float(old)))); while (old != seen);
          return __int_as_float(old);
        }
        template <typename T> static __device__ __forceinline__ T* scratch() {
          extern __shared__ __align__(sizeof(T)) unsigned char raw[];
          return reinterpret_cast<T*>(raw);
        }
        extern "C" __global__ void __launch_bounds__(N) k(const half* __restrict__ x, float* __restrict__ y) {
          static __shared__ float most;
          static_assert(cuda::std::is_same<decltype(most), float>::value, "");
          const dim3 size = blockDim;
          const cuda::std::uint32_t t = threadIdx.x % size.x;
          if (t == 0) most = -cuda::std::numeric_limits<float>::infinity();
          Eight eight;
          eight.bits = __ldg(reinterpret_cast<const uint4*>(x) + t);
          float sum = 0;
          #pragma unroll
          for (int i = 0; i < 4; i++) { float2 f = __half22float2(eight.pairs[i]); sum += f.x + f.y; }
          scratch<float>()[t] = sum;
          __syncthreads();
          atomicMax(&most, static_cast<float>(eight.values[0]));
          volatile float* s = scratch<float>();
          if (t < 32) { s[t] += s[t + 32]; s[t] += s[t + 16]; s[t] += s[t + 8]; }
          __syncthreads();
          if (t < 8) y[t] = s[t] + most;
        }""",
        lambda: torch.randint(-9, 9, (8, 8, 8)).half(),
        lambda x: x.float().sum((0, 2)) + x[..., 0].max(),
        block=64,
        shared=256,
    ),
    "half pairs": _pairs(torch.float16, "__half2"),
    "bfloat16 pairs": _pairs(torch.bfloat16, "__nv_bfloat162"),
    "math on vectors": Case(
        """#include <math_constants.h>
        typedef long long int64_t;
        extern "C" __global__ void k(const float4* x, float4* y) {
          float4 v = x[int64_t(threadIdx.x)];
          y[threadIdx.x] = make_float4(__fdividef(v.x, 1 + __expf(-v.x)), v.y * normcdff(v.y),
                                       rsqrtf(fabsf(v.z) + 1), max(tanhf(v.w), CUDART_NAN_F) + __float2int_rn(v.w));
        }""",
        lambda: torch.randn(32, 4),
        lambda x: torch.stack(
            [F.silu(x[:, 0]), F.gelu(x[:, 1]), (x[:, 2].abs() + 1).rsqrt(), x[:, 3].tanh() + x[:, 3].round()], 1
        ),
        tolerance=1e-5,
    ),
    "asynchronous copies": Case(
        """#include <cuda_pipeline.h>
        extern "C" __global__ void k(const float* x, float* y) {
          __shared__ alignas(16) float stages[2][128];
          for (int i = 0; i < 2; i++) {
            __pipeline_memcpy_async(stages[i] + 4 * threadIdx.x, x + 128 * i + 4 * threadIdx.x, 16, 4 * i);
            __pipeline_commit();
          }
          __pipeline_wait_prior(1);
          __syncthreads();
          for (int j = threadIdx.x; j < 128; j += 32) y[j] = stages[0][j];
          __pipeline_wait_prior(0);
          __syncthreads();
          for (int j = threadIdx.x; j < 128; j += 32) y[j] += stages[1][j];
        }""",
        lambda: torch.randn(2, 128),
        lambda x: x[0] + x[1] * (torch.arange(128) % 4 != 3),
    ),
    "cooperative groups": Case(
        """#include <cooperative_groups.h>
        #include <cooperative_groups/reduce.h>
        namespace cg = cooperative_groups;
        extern "C" __global__ void k(const int* x, int* y) {
          auto block = cg::this_thread_block();
          auto tile = cg::tiled_partition<8>(block);
          int sum = cg::reduce(tile, x[block.thread_rank()], cg::plus<int>());
          block.sync();
          if (tile.thread_rank() == 0) y[tile.meta_group_rank()] = sum;
        }""",
        lambda: torch.randint(100, (8, 8), dtype=torch.int32),
        lambda x: x.sum(1).int(),
        block=64,
    ),
    "wmma in half": _wmma(torch.float16, "__half", "__half", 16, 16, 16),
    "wmma in bfloat16, 32 by 8": _wmma(torch.bfloat16, "__nv_bfloat16", "__nv_bfloat16", 32, 8, 16),
    "wmma in tf32": _wmma(torch.float32, "float", "wmma::precision::tf32", 16, 16, 8, _tf32),
}

# A module written for a GPU. `ARGUMENTS` stands for one way of passing the tensors.
SCALE_MODULE = '''
import cupy
import numpy as np
import torch

SOURCE = """extern "C" __global__ void scale(const float* x, float* y, int n, float by) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] = x[i] * by;
}"""
kernel = cupy.RawKernel(SOURCE, "scale")

def scale(x):
    assert x.is_cuda
    y, n = torch.empty(x.shape, device="cuda"), x.numel()
    kernel(((n + 127) // 128,), (128,), (ARGUMENTS))
    return y
'''
