"""The gradients of causal attention with grouped queries, from its saved output and each row's log-sum-exp."""

import torch
from torch import nn

DTYPE = torch.bfloat16
KEY_HEADS = 8
GROUP = 4  # query heads for each key head
DEPTH = 128
SIZES = {"tokens": [2048, 1]}
STRUCTURED = {"q": None, "k": None, "logsumexp": None}  # they must agree, or the exponential overflows


class Model(nn.Module):
    def forward(self, grad, q, k, v, out, logsumexp):
        weights = ((q @ k.mT).float() / DEPTH**0.5 - logsumexp).exp().tril()
        delta = (grad.float() * out).sum(-1, keepdim=True)
        grad_scores = (weights * (grad @ v.mT - delta) / DEPTH**0.5).tril().to(q.dtype)
        grad_k = (grad_scores.mT @ q).sum(1, keepdim=True)
        grad_v = (weights.to(q.dtype).mT @ grad).sum(1, keepdim=True)
        return grad_scores @ k, grad_k, grad_v


def get_inputs(tokens=2048):
    grad, q, k, v = (torch.randn(KEY_HEADS, group, tokens, DEPTH, dtype=DTYPE) for group in (GROUP, GROUP, 1, 1))
    future = torch.ones(tokens, tokens, dtype=torch.bool).triu(1)
    scores = (q.float() @ k.float().mT / DEPTH**0.5).masked_fill(future, -torch.inf)
    return [grad, q, k, v, scores.softmax(-1).to(DTYPE) @ v, scores.logsumexp(-1, keepdim=True)]
