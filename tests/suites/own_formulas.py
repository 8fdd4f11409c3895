"""What each bundled task should compute, written another way: by autograd, with NumPy, or in plain loops.

A formula takes the model and the task's inputs, all in float64.
"""

import itertools

import numpy as np
import torch
import torch.nn.functional as F


def gradients(forward, grad, *inputs):
    return torch.func.vjp(forward, *inputs)[1](grad)


def softmax(x):
    return x.exp() / x.exp().sum(-1, keepdim=True)


def rms_norm(x, weight):
    return x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt() * weight


def layer_norm(x, weight, bias):
    return rms_norm(x - x.mean(-1, keepdim=True), weight) + bias


def silu(x):
    return x / (1 + (-x).exp())


def attend(q, k, v):
    return softmax(q @ k.mT / q.shape[-1] ** 0.5) @ v


def causal(q, k, v, window=10**6):
    k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    seen = [slice(max(0, at + 1 - window), at + 1) for at in range(q.shape[2])]
    return torch.cat([attend(q[:, :, [at]], k[:, :, keys], v[:, :, keys]) for at, keys in enumerate(seen)], 2)


def rotary(x, cos, sin):
    half = x.shape[-1] // 2
    turned = torch.complex(*x.split(half, -1)) * torch.complex(cos[:, :half], sin[:, :half])
    return torch.cat([turned.real, turned.imag], -1)


def rotary_positions(m, x, positions):
    pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)))
    angles = positions[:, None, None] / 10000 ** (torch.arange(pairs.shape[-1]) / pairs.shape[-1])
    return torch.view_as_real(pairs * torch.exp(1j * angles)).flatten(-2)


def cross_entropy(logits, labels):
    return -torch.stack(
        [softmax(row)[at].log() for row, at in zip(logits, labels.tolist(), strict=True) if at >= 0]
    ).mean()


def decode(m, q, k, v, lengths):
    return torch.stack([attend(q[b], k[b, :, :n], v[b, :, :n]) for b, n in enumerate(lengths)])


def paged(m, q, k_pages, v_pages, table, lengths):
    def cached(pages, b):
        return torch.stack([pages[table[b, t // pages.shape[1]], t % pages.shape[1]] for t in range(lengths[b])], 1)

    return torch.stack([attend(q[b], cached(k_pages, b), cached(v_pages, b)) for b in range(len(q))])


def merge(m, first, first_lse, second, second_lse):
    a, b = first_lse.exp()[..., None], second_lse.exp()[..., None]
    return (first * a + second * b) / (a + b), (a + b).log()[..., 0]


def best(x, count):
    places = np.argsort(-x.numpy())[:, :count]
    return torch.from_numpy(np.take_along_axis(x.numpy(), places, 1)), places


def int4(m, x):
    outputs, groups, half = m.packed.shape
    weight = torch.zeros(outputs, 2 * groups * half, dtype=x.dtype)
    for o, g, i in itertools.product(range(outputs), range(groups), range(half)):
        high, low = divmod(int(m.packed[o, g, i]), 16)
        weight[o, 2 * (g * half + i) :][:2] = torch.tensor([low - 8, high - 8]) * m.scales[o, g]
    return x @ weight.T


def checked(layout, first, second, values, x):
    """PyTorch's own sparse tensors, which also refuse unsorted and repeated indices."""
    size = (len(x), len(x))
    if layout == "coo":
        places = torch.stack([first, second]).long()
        return torch.sparse_coo_tensor(places, values, size, is_coalesced=True, check_invariants=True).to_dense() @ x
    return getattr(torch, f"sparse_{layout}_tensor")(first, second, values, size, check_invariants=True).to_dense() @ x


def ell(m, columns, values, x):
    result = torch.zeros_like(x)
    for row, slot in (columns >= 0).nonzero():
        result[row] += values[row, slot] * x[columns[row, slot]]
    return result


def second_derivative(m, u):
    """The nine weights are those that differentiate every polynomial up to degree 8 exactly."""
    weights = np.linalg.solve(np.vander(np.arange(-4.0, 5), increasing=True).T, 2 * np.eye(9)[2])
    return np.correlate(u.numpy(), weights)


def jacobi(m, u, source):
    cross = torch.tensor([[0, 1, 0], [1, 0, 1], [0, 1, 0]], dtype=u.dtype)
    return (F.conv2d(u[None], cross[None, None], padding=1)[0] + source) / 4


def heat(m, u, rate):
    """Each Fourier mode decays by itself."""
    waves = np.meshgrid(*(2 * np.pi * np.fft.fftfreq(size) for size in u.shape), indexing="ij")
    return np.fft.ifftn(np.fft.fftn(u.numpy()) * (1 + rate * sum(2 * np.cos(w) - 2 for w in waves))).real


def dft(x, dims):
    z = torch.view_as_complex(x)
    for dim in dims:
        steps = torch.arange(z.shape[dim], dtype=torch.float64)
        z = (z.movedim(dim, -1) @ torch.exp(-2j * torch.pi * steps.outer(steps) / len(steps))).movedim(-1, dim)
    return torch.view_as_real(z)


def long_convolution(m, x):
    return np.array(
        [[np.convolve(s, f)[: len(s)] for s, f in zip(b, m.filters.numpy(), strict=True)] for b in x.numpy()]
    )


def simpson(m, y, step):
    weights = [1, *[4, 2] * (y.shape[1] // 2 - 1), 4, 1]
    return y @ torch.tensor(weights, dtype=y.dtype) * step / 3


def recurrence(m, decay, x):
    states = itertools.accumulate(zip(decay.T, x.T, strict=True), lambda h, step: step[0] * h + step[1], initial=0)
    return torch.stack(list(states)[1:], 1)


def gravity(m, positions, masses):
    """The gradient of the softened potential."""

    def potential(point):
        return (masses / ((positions - point).square().sum(-1) + 0.01).sqrt()).sum()

    return torch.stack([torch.func.grad(potential)(point) for point in positions])


def convolution(m, x):
    patches = F.pad(x, (1, 1, 1, 1)).unfold(2, 3, 1).unfold(3, 3, 1)
    return torch.einsum("bcyxij,ocij->boyx", patches, m.conv.weight) + m.conv.bias[:, None, None]


def gelu(x):
    return x * (1 + torch.tanh((2 / torch.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2


FORMULAS = {
    "attention": lambda m, q, k, v: causal(q, k, v),
    "attention_backward": lambda m, grad, q, k, v, out, lse: gradients(causal, grad, q, k, v),
    "cross_entropy": lambda m, logits, labels: cross_entropy(logits, labels),
    "cross_entropy_backward": lambda m, grad, x, labels: gradients(lambda x: F.cross_entropy(x, labels), grad, x),
    "gated_mlp": lambda m, x: silu(x @ m.gate.T) * (x @ m.up.T),
    "gated_mlp_backward": lambda m, grad, x, gate, up, *saved: gradients(
        lambda x, gate, up: silu(x @ gate.T) * (x @ up.T), grad, x, gate, up
    ),
    "layernorm": lambda m, x: layer_norm(x, m.weight, m.bias),
    "layernorm_backward": lambda m, grad, x, weight, *saved: gradients(layer_norm, grad, x, weight, 0 * weight),
    "matmul": lambda m, x: torch.einsum("ti,oi->to", x, m.weight),
    "matmul_backward": lambda m, grad, x, weight: gradients(F.linear, grad, x, weight),
    "reduce": lambda m, x: sum(x.T),
    "reduce_backward": lambda m, grad: gradients(lambda x: x.sum(-1), grad, grad.new_zeros(len(grad), 24)),
    "rmsnorm": lambda m, x: rms_norm(x, m.weight),
    "rmsnorm_backward": lambda m, grad, x, weight, rstd: gradients(rms_norm, grad, x, weight),
    "rotary": lambda m, x, cos, sin: rotary(x, cos, sin),
    "rotary_backward": lambda m, grad, cos, sin: gradients(lambda x: rotary(x, cos, sin), grad, 0 * grad),
    "softmax": lambda m, x: softmax(x),
    "softmax_backward": lambda m, grad, y: gradients(softmax, grad, y.log()),
    "dense_axpy": lambda m, x, y, alpha: alpha * x + y,
    "dense_batched_gemm": lambda m, a, b: (a[..., None] * b[:, None]).sum(2),
    "dense_conv2d": convolution,
    "dense_dot": lambda m, x, y: sum(x * y),
    "dense_gemm": lambda m, a, b, c, alpha, beta: alpha * a @ b + beta * c,
    "dense_gemv": lambda m, a, x: (a * x).sum(1),
    "dense_gram": lambda m, a: sum(row.outer(row) for row in a),
    "dense_norm": lambda m, a: sum(a * a).sqrt(),
    "dense_rank_one": lambda m, a, x, y: a + x[:, None] * y,
    "dense_transpose": lambda m, a: torch.stack(list(a), 1),
    "dense_triangular_gemm": lambda m, a, b: torch.stack([a[i, : i + 1] @ b[: i + 1] for i in range(len(a))]),
    "dense_triangular_solve": lambda m, lower, b: np.linalg.inv(lower.numpy()) @ b.numpy(),
    "fft_1d": lambda m, x: dft(x, [1]),
    "fft_2d": lambda m, x: dft(x, [1, 2]),
    "fft_convolution": long_convolution,
    "integrate_monte_carlo": lambda m, xs, waves: sum((-x @ x).exp() * (waves @ x).cos() for x in xs) / len(xs),
    "integrate_simpson": simpson,
    "integrate_trapezoid": lambda m, y, x: (y[:, 1:] + y[:, :-1]) @ x.diff() / 2,
    "kmeans_assign": lambda m, points, centres: (points[:, None] - centres).norm(dim=-1).argmin(1),
    "llm_attention_decode": decode,
    "llm_attention_merge": merge,
    "llm_attention_paged": paged,
    "llm_attention_window": lambda m, q, k, v, window: causal(q, k, v, window),
    "llm_batched_lora": lambda m, x, base, adapters: (
        base + torch.stack([2 * (m.up[a] @ m.down[a]) @ row for a, row in zip(adapters, x, strict=True)])
    ),
    "llm_bias_gelu": lambda m, x: gelu(x + m.bias),
    "llm_embedding_layernorm": lambda m, ids: layer_norm(
        m.tokens.weight[ids] + m.positions, m.norm.weight, m.norm.bias
    ),
    "llm_expert_routing": lambda m, logits: (softmax(best(logits, 8)[0]), best(logits, 8)[1]),
    "llm_kl_divergence": lambda m, s, t: F.kl_div(softmax(s).log(), softmax(t), reduction="none").sum(-1),
    "llm_matmul_int4": int4,
    "llm_matmul_int8": lambda m, x, scales: (x * scales[:, None]) @ (m.weight * m.scales[:, None]).T,
    "llm_residual_rmsnorm": lambda m, x, residual: (rms_norm(x + residual, m.weight), x + residual),
    "llm_rotary_positions": rotary_positions,
    "llm_silu_and_mul": lambda m, x: silu(x.chunk(2, 1)[0]) * x.chunk(2, 1)[1],
    "nbody_forces": gravity,
    "scan_linear_recurrence": recurrence,
    "scan_prefix_sum": lambda m, x: torch.stack(list(itertools.accumulate(x.T)), 1),
    "sort_rows": lambda m, x: (np.sort(x.numpy()), np.argsort(x.numpy())),
    **{
        f"{kind}_{layout}": lambda m, *inputs, layout=layout: checked(layout, *inputs)
        for kind in ("spmv", "spmm")
        for layout in ("coo", "csr", "csc")
    },
    "spmm_ell": ell,
    "spmv_ell": ell,
    "stencil_1d": second_derivative,
    "stencil_2d_jacobi": jacobi,
    "stencil_3d_box": lambda m, u: F.conv3d(u[None], m.weights[None, None])[0],
    "stencil_3d_heat": heat,
    "top_k": lambda m, x: best(x, 50),
}
