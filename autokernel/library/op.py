"""A library's kernel as a custom op, which Inductor calls like any other."""

from __future__ import annotations

import itertools
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.optim.optimizer import register_optimizer_step_post_hook

from autokernel import runtime
from autokernel.errors import LibraryError
from autokernel.graphs.load import blame, copy_exactly, import_source, load_task
from autokernel.graphs.ops import argument, op_name
from autokernel.graphs.task_file import Layout, task_key
from autokernel.graphs.trace import build_on_meta, named_weights, trace_task
from autokernel.library.folder import Kernel
from autokernel.records import digest

_ALIGNMENT = 16  # bytes. Kernels are verified on aligned tensors, and may use 128-bit loads.
_REGISTRY = torch.library.Library("autokernel", "FRAGMENT")  # `define` costs a call far less than `custom_op`
_unseen_changes = 0
_steps: Counter[int] = Counter()  # of optimizers, by the address of the weight


def note_change(*_: object) -> None:
    """Make every op rebuild."""
    global _unseen_changes
    _unseen_changes += 1


def _note_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """Fused optimizers change weights without changing their versions or addresses."""
    for group in optimizer.param_groups:
        if all(type(each) in (nn.Parameter, torch.Tensor) and each.layout is torch.strided for each in group["params"]):
            _steps.update(each.data_ptr() for each in group["params"])
        else:  # sharded or sparse weights have no one address
            note_change()


@cache
def _watch_optimizers() -> None:
    register_optimizer_step_post_hook(_note_step)


@dataclass(frozen=True)
class _Instance:
    stamp: list[float]
    forward: Callable[..., Any]


class KernelOp:
    """Takes a region's weights and then its inputs, and returns a list of its outputs."""

    def __init__(self, kernel: Kernel, package: str) -> None:
        self.kernel = kernel
        self.package = package
        self.loaded = load_task(kernel.task)
        self.key = task_key(self.loaded)
        model, inputs = build_on_meta(self.loaded, {})
        weights = named_weights(model)
        self.weight_names = list(weights)
        self.weight_layouts = [Layout.of(weight) for weight in weights.values()]
        self.timed_layouts = [Layout.of(tensor) for tensor in inputs.args]
        self._statistics = self._running_statistics()
        self.hits = self.misses = self.passed_over = 0
        self._instances: dict[tuple[int, ...], _Instance] = {}
        self._plans: dict[tuple[Any, ...], list[tuple[int, ...]] | None] = {}

    @cached_property
    def spans(self) -> dict[tuple[int, int], tuple[str, int, int]]:
        """For each (input, dimension) that was verified at more than one size: the size's name, least and greatest."""
        found = {}
        for name, span in ({} if self.kernel.entry.exact_shapes_only else self.loaded.sizes).items():
            for index, layout in enumerate(self._layouts_at({name: span[0] + 1})):
                for dim, size in enumerate(layout.shape):
                    if size != self.timed_layouts[index].shape[dim]:
                        found[index, dim] = name, min(span), max(span)
        return found

    def _layouts_at(self, sizes: dict[str, int]) -> list[Layout]:
        with torch.device("meta"):
            return [Layout.of(tensor) for tensor in self.loaded.inputs(**sizes).args]

    def covers(self, layouts: Sequence[Layout]) -> bool:
        """Whether the kernel was verified for weights and inputs of these sizes and strides."""
        weights, inputs = layouts[: len(self.weight_names)], layouts[len(self.weight_names) :]
        sizes = {}
        for (index, dim), (name, least, greatest) in self.spans.items():
            sizes[name] = inputs[index].shape[dim]
            if not least <= sizes[name] <= greatest:
                return False
        return list(weights) == self.weight_layouts and list(inputs) == self._layouts_at(sizes)

    @cached_property
    def overload(self) -> torch._ops.OpOverload:
        # Inductor's caches see only the op's name, so the name follows the code and the task.
        stem = f"{self.kernel.entry.name}_{digest(self.kernel.source + self.kernel.task.source)[:8]}"
        names = (f"k_{stem}_{count}" for count in itertools.count())
        name = next(name for name in names if not hasattr(torch.ops.autokernel, name))
        _REGISTRY.define(f"{name}(Tensor[] weights, Tensor[] inputs) -> Tensor[]", tags=[torch.Tag.needs_exact_strides])
        _REGISTRY.impl(name, self._call, "CompositeExplicitAutograd")
        torch.library.register_fake(f"autokernel::{name}", self._reference, lib=_REGISTRY)
        _watch_optimizers()
        return getattr(torch.ops.autokernel, name).default

    @cached_property
    def _model_class(self) -> type[nn.Module]:
        with blame(LibraryError, f"The kernel {self.kernel.path} does not load"):
            return import_source(self.kernel.source, self.kernel.path, self.package).ModelNew

    def _reference(self, weights: list[torch.Tensor], inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        model = SimpleNamespace(**dict(zip(self.weight_names, weights, strict=True)))  # all that `forward` reads
        return _as_list(self.loaded.module.Model.forward(model, *inputs))

    def _call(self, weights: list[torch.Tensor], inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        layouts = tuple([(tensor.shape, tensor.stride()) for tensor in (*weights, *inputs)])
        if layouts not in self._plans:
            self._plans[layouts] = self._plan(weights, inputs)
        strides = self._plans[layouts]
        if strides is None:
            self.misses += 1
            return self._reference(weights, inputs)
        self.hits += 1
        inputs = [copy_exactly(tensor) if tensor.data_ptr() % _ALIGNMENT else tensor for tensor in inputs]
        outputs = _as_list(self._instance(weights, inputs[0].device)(*inputs))
        return [
            output if output.stride() == wanted else _restrided(output, wanted)
            for output, wanted in zip(outputs, strides, strict=True)
        ]

    def _plan(self, weights: list[torch.Tensor], inputs: list[torch.Tensor]) -> list[tuple[int, ...]] | None:
        """The output strides that Inductor was promised, or None for a call outside what was verified."""
        if not self.covers([Layout.of(tensor) for tensor in (*weights, *inputs)]):
            return None
        with FakeTensorMode():
            fakes = [
                torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)
                for tensor in (*weights, *inputs)
            ]
            return [output.stride() for output in self._reference(fakes[: len(weights)], fakes[len(weights) :])]

    def _running_statistics(self) -> list[int]:
        """Which weights are a batch norm's running statistics, which it updates without a change of version."""
        if "batch_norm" not in self.kernel.task.source:
            return []
        nodes = list(trace_task(self.loaded).graph.graph.nodes)
        norms = [node for node in nodes if op_name(node) == "batch_norm"]
        running = {argument(norm, name) for norm in norms for name in ("running_mean", "running_var")}
        return [index for index, node in enumerate(nodes[: len(self.weight_names)]) if node in running]

    def _stamp(self, weights: list[torch.Tensor], owners: list[torch.Tensor]) -> list[float]:
        """Numbers that change when the weights do. Reading a GPU's statistics would wait for it, so they are left."""
        if not weights:
            return []
        stamp: list[float] = [
            _unseen_changes,
            *(float(weights[at].sum()) for at in self._statistics if weights[at].is_cpu),
        ]
        for weight, owner in zip(weights, owners, strict=True):
            stamp += 0 if weight.is_inference() else weight._version, weight.data_ptr(), _steps.get(owner.data_ptr(), 0)
        return stamp

    def _instance(self, weights: list[torch.Tensor], device: torch.device) -> Callable[..., Any]:
        """One `ModelNew` for each set of weights, since it may have packed or folded them."""
        owners = [weight if weight._base is None else weight._base for weight in weights]
        identity = (device.index or 0, *map(id, owners))
        stamp = self._stamp(weights, owners)
        known = self._instances.get(identity)
        if known is not None and known.stamp == stamp:
            return known.forward
        if known is None:
            for owner in owners:
                weakref.finalize(owner, self._instances.pop, identity, None)
        with torch.random.fork_rng(devices=[]):  # a constructor's draws must not shift the user's random numbers
            model: nn.Module = self._model_class()
        model.eval()
        # `.data` shares the storage, and holds no reference that would keep the weight itself alive.
        shared = [copy_exactly(weight) if weight.data_ptr() % _ALIGNMENT else weight.data for weight in weights]
        model.requires_grad_(False).load_state_dict(
            dict(zip(self.weight_names, shared, strict=True)), False, assign=True
        )
        forward = model.to(device).forward
        if device.type == "cuda" and "cupy" in self.kernel.source:
            forward = _on_torch_stream(forward)
        self._instances[identity] = _Instance(stamp, forward)
        return forward


def _on_torch_stream(forward: Callable[..., Any]) -> Callable[..., Any]:
    """CuPy launches on a stream of its own by default, which a CUDA graph would not capture."""

    def call(*inputs: torch.Tensor) -> Any:
        with runtime.torch_stream():
            return forward(*inputs)

    return call


def _as_list(result: torch.Tensor | Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [result] if isinstance(result, torch.Tensor) else list(result)


def _restrided(tensor: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    """Inductor asserts the strides that it was promised, even those of dimensions of size 1."""
    if all(size == 1 or old == new for size, old, new in zip(tensor.shape, tensor.stride(), strides, strict=True)):
        return tensor.as_strided(tensor.shape, strides)
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)
