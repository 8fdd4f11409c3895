"""Compiles a model with a library's kernels spliced in ahead of Inductor, which compiles the rest."""

from __future__ import annotations

import functools
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar, cast

import torch
from torch import fx, nn

from autokernel.errors import InputError
from autokernel.graphs.dynamo import UNTRACEABLE, lower
from autokernel.graphs.ops import tensors_of
from autokernel.graphs.workload import allows_tf32
from autokernel.hardware.targets import resolve_target
from autokernel.library.folder import Library, read_library
from autokernel.library.op import KernelOp, note_change
from autokernel.library.splice import match, splice
from autokernel.records import Evidence, Precision, digest

Model = TypeVar("Model", bound=Callable[..., Any])


class Splicer:
    """A Dynamo backend that holds one library's kernels."""

    def __init__(self, library: Library, unmeasured: bool = False) -> None:
        self.library = library
        self.unmeasured = unmeasured
        self.spliced = 0
        self.obstacles: dict[str, None] = {}  # why kernels were passed over, in order
        package = f"_autokernel_library_{digest(f'{library.path}{library.manifest.files}')[:12]}"
        if package not in sys.modules:
            sys.modules[package] = ModuleType(package)
            sys.modules[package].__path__ = [str(library.path / "kernels")]
        self.ops = [KernelOp(kernel, package) for kernel in library.kernels]

    def __call__(
        self,
        module: fx.GraphModule,
        example_inputs: Sequence[Any],
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> Callable[..., Any]:
        from torch._inductor.compile_fx import compile_fx

        patches = {**torch._inductor.list_mode_options(mode or self.library.manifest.compile_mode), **(options or {})}
        tensors = [each for each in example_inputs if isinstance(each, torch.Tensor)]
        training = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        if training:
            self.obstacles["gradients are on, and these kernels are for inference: use torch.no_grad()"] = None
        rewritten = module if training else self._rewrite(module, example_inputs)
        compiled = cast(Callable[..., Any], compile_fx(rewritten, list(example_inputs), config_patches=patches))
        return _noting_training(compiled) if training else compiled

    def _rewrite(self, module: fx.GraphModule, example_inputs: Sequence[Any]) -> fx.GraphModule:
        if not self.ops:
            return module
        try:
            lowered, weights = lower(module, example_inputs)
        except UNTRACEABLE as failure:
            self.obstacles[f"a graph is left alone: {failure}"] = None
            return module
        pairs = [
            (region, op)
            for region, op in match(lowered.graph, weights, self.ops)
            if self._suits(op, {tensor.device for node in region.inputs for tensor in tensors_of(node)})
        ]
        if not pairs:
            return module
        splice(lowered, pairs)
        self.spliced += len(pairs)
        return lowered

    def _suits(self, op: KernelOp, devices: set[torch.device]) -> bool:
        made_for = self.library.manifest.target
        device, *others = devices
        if others or device.type != ("cpu" if made_for.gpu is None else "cuda"):
            obstacle = f"it was made for {made_for.hardware}, and the model runs on {device}"
        elif made_for.gpu and self.library.manifest.precision is Precision.TF32 and not allows_tf32():
            obstacle = 'it was made with --precision tf32: call torch.set_float32_matmul_precision("high")'
        elif self.unmeasured:
            return True
        elif op.kernel.entry.evidence is not Evidence.MEASURED:
            obstacle = (
                "its kernels were only emulated: measure them with `optimize --start-from`, or pass unmeasured=True"
            )
        elif (here := resolve_target(str(device)).hardware) != made_for.hardware:
            obstacle = (
                f"it was measured on {made_for.hardware}, not on this {here}: pass unmeasured=True to use it anyway"
            )
        else:
            return True
        self.obstacles[obstacle] = None
        return False

    def warn_if_idle(self) -> None:
        if self.ops and not self.spliced:
            why = "; ".join(self.obstacles) or "no region has the ops, dtypes and sizes that they were verified for"
            warnings.warn(f"No kernel of {self.library.path} is in use: {why}. torch.compile runs alone.", stacklevel=3)


def _noting_training(compiled: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any) -> Any:
        note_change()
        return compiled(*args)

    return run


def compile_in_place(model: Model, **settings: Any) -> Model:
    """As `Module.compile`, which by itself skips the `forward` of torch's own modules, such as `Sequential`."""
    if not isinstance(model, nn.Module):
        return cast(Model, torch.compile(model, **settings))

    def call(*args: Any, **kwargs: Any) -> Any:
        return model._call_impl(*args, **kwargs)

    # Dynamo keeps its compiled graphs, and counts recompiles, by code object: each model gets its own.
    call.__code__ = call.__code__.replace()
    model._compiled_call_impl = torch.compile(call, **settings)
    return cast(Model, model)


def apply(model: Model, library: str | Path, *, unmeasured: bool = False) -> Model:
    """Compile `model` with the kernels of `library`, in place, and return it. For a function, use the result.

    Kernels that were not measured on this kind of hardware are skipped, unless `unmeasured` is set.
    """
    if not callable(model):
        raise InputError(
            f"Cannot apply a library to a {type(model).__name__}.", "Pass a torch.nn.Module or a function."
        )
    if isinstance(getattr(model, "_orig_mod", None), nn.Module):
        raise InputError("The model is already wrapped by torch.compile.", "Pass the module itself: apply compiles it.")
    return attach(model, Splicer(read_library(library), unmeasured))


def attach(model: Model, splicer: Splicer) -> Model:
    compiled = compile_in_place(model, backend=splicer)
    if not isinstance(model, nn.Module):
        return cast(Model, _watched(model, compiled, splicer))
    model._compiled_call_impl = _watched(model, model._compiled_call_impl, splicer)
    for module in model.modules():  # a tensor made in inference mode has no version to show that it was reloaded
        if any(weight.is_inference() for weight in (*module.parameters(False), *module.buffers(False))):
            module.register_load_state_dict_post_hook(note_change)
    return cast(Model, model)


def _watched(model: Any, compiled: Any, splicer: Splicer) -> Callable[..., Any]:
    """Warn if the first call uses no kernel, and notice when the model enters or leaves training mode."""
    training: bool | None = None

    @functools.wraps(compiled, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        nonlocal training
        if torch.compiler.is_compiling() or training == getattr(model, "training", False):
            return compiled(*args, **kwargs)
        first, training = training is None, getattr(model, "training", False)
        note_change()
        result = compiled(*args, **kwargs)
        if first:
            splicer.warn_if_idle()
        return result

    return call


_splicers: dict[tuple[Path, str, bool], Splicer] = {}


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """`torch.compile(backend="autokernel", options={"library": path})`. Other options go to Inductor."""
    rest = dict(options or {})
    if "library" not in rest:
        raise InputError("The autokernel backend needs a library.", 'Pass options={"library": path} to torch.compile.')
    library, unmeasured = read_library(rest.pop("library")), bool(rest.pop("unmeasured", False))
    identity = library.path, library.manifest.model_dump_json(), unmeasured
    if identity not in _splicers:
        _splicers[identity] = Splicer(library, unmeasured)
    splicer = _splicers[identity]
    compiled = splicer(module, example_inputs, mode, rest)
    if splicer.obstacles:
        splicer.warn_if_idle()
    return compiled
