"""Gives recurrent layers their result's shape directly. Torch finds it by running every step, which takes minutes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten
_OPS = (aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input)
_ON_META = torch._C.DispatchKey.AutogradMeta


@contextmanager
def recurrent_shapes() -> Iterator[None]:
    """Applies to meta tensors that are traced in this block."""
    for op in _OPS:
        op.py_impl(_ON_META)(_empty_results)
    try:
        yield
    finally:
        for op in _OPS:
            del op.py_kernels[_ON_META]
            op._dispatch_cache.clear()


def _empty_results(sequence: Tensor, state: Tensor | Sequence[Tensor], *settings: Any) -> tuple[Tensor, ...]:
    *_, bidirectional, batch_first = settings
    states = [state] if isinstance(state, Tensor) else state
    _, batch, width = states[0].shape
    output = sequence.new_empty(sequence.shape[1 if batch_first else 0], batch, width * (2 if bidirectional else 1))
    return (output.transpose(0, 1) if batch_first else output, *(each.new_empty(each.shape) for each in states))
