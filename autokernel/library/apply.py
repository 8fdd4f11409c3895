"""Compiles a model with a library's kernels spliced in ahead of Inductor, which compiles the rest."""

from __future__ import annotations

import functools
import sys
import warnings
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar, cast

import torch
from torch import fx, nn

from autokernel.errors import InputError
from autokernel.graphs.dynamo import UNTRACEABLE, lower
from autokernel.graphs.ops import tensors_of
from autokernel.graphs.passes import Pass, compile_passes, relies_on_guards, spell_as_tasks, spell_for_inductor
from autokernel.graphs.stand_in import STAND_INS
from autokernel.graphs.workload import allows_tf32
from autokernel.hardware.targets import resolve_target
from autokernel.library.folder import Library, Manifest, read_library
from autokernel.library.op import KernelOp, note_change
from autokernel.library.splice import match, splice
from autokernel.records import Evidence, Precision, digest

Model = TypeVar("Model", bound=Callable[..., Any])
MOST_GRAPHS = 64


class Splicer:
    """A Dynamo backend that holds one library's kernels."""

    def __init__(self, library: Library, unmeasured: bool = False) -> None:
        self.library = library
        self.unmeasured = unmeasured
        self.spliced = 0
        self.obstacles: dict[str, None] = {}  # why kernels were passed over, in order
        self.awaits_backward = False  # a forward pass is compiled, and its backward pass not yet
        package = f"_autokernel_library_{digest(f'{library.path}{library.manifest.files}')[:12]}"
        if package not in sys.modules:
            sys.modules[package] = ModuleType(package)
            sys.modules[package].__path__ = [str(library.path / "kernels")]
        self.ops = [KernelOp(kernel, package) for kernel in library.kernels]
        LIVE.add(self)

    def __call__(
        self,
        module: fx.GraphModule,
        example_inputs: Sequence[Any],
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> Callable[..., Any]:
        from torch._inductor.compile_fx import compile_fx

        patches = inductor_options(self.library.manifest, mode, options)
        if self.library.manifest.usage.training and self.ops:
            return compile_passes(module, example_inputs, self._compile_pass, patches)
        tensors = [each for each in example_inputs if isinstance(each, torch.Tensor)]
        training = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        if training:
            self.obstacles["gradients are on: use torch.no_grad(), or make a library with --training"] = None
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
        return lowered if self._splice(lowered, weights, "inference", decomposed=False) else module

    def _compile_pass(self, module: fx.GraphModule, which: Pass, inductor: Callable[[], Any]) -> Any:
        spell_as_tasks(module)
        self._splice(module, (), which, decomposed=True)
        spell_for_inductor(module)
        awaited, self.awaits_backward = self.awaits_backward, which == "forward"
        if awaited and which == "backward":
            self.warn_if_idle()
        return inductor()

    def _splice(self, module: fx.GraphModule, weights: Collection[fx.Node], which: Pass, decomposed: bool) -> bool:
        pairs = [
            (region, op)
            for region, op in match(module.graph, weights, self.ops)
            if self._suits(op, {tensor.device for node in region.inputs for tensor in tensors_of(node)})
            and not (which == "backward" and relies_on_guards(region.nodes))
        ]
        if pairs:
            splice(module, pairs, decomposed)
        self.spliced += len(pairs)
        return bool(pairs)

    def _suits(self, op: KernelOp, devices: set[torch.device]) -> bool:
        made_for = self.library.manifest.target
        device, *others = devices
        gpu = STAND_INS[-1] if STAND_INS else "cuda"
        if others or device.type != ("cpu" if made_for.gpu is None else gpu):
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
        if self.ops and not self.spliced and not self.awaits_backward:
            why = "; ".join(self.obstacles) or self._mismatch()
            warnings.warn(f"No kernel of {self.library.path} is in use: {why}. torch.compile runs alone.", stacklevel=3)

    def _mismatch(self) -> str:
        if any(op.passed_over for op in self.ops):
            return "the sizes or strides are not those that they were verified for: optimize with this --input-shape"
        usage = self.library.manifest.usage
        flags = ["--training"] * usage.training + [f"--autocast {usage.autocast}"] * bool(usage.autocast)
        made = f"with {' '.join(flags)}" if flags else "for inference without autocast"
        return f"no region has the ops, dtypes and sizes that they were verified for (it was made {made})"


LIVE: weakref.WeakSet[Splicer] = weakref.WeakSet()  # those that something in this process still uses


def inductor_options(manifest: Manifest, mode: str | None, options: Mapping[str, Any] | None) -> dict[str, Any]:
    """The settings that the library was measured with, under those that the user gives now."""
    modes = torch._inductor.list_mode_options()
    if mode is not None and mode not in modes:
        raise InputError(f"{mode!r} is not a mode of torch.compile.", f"Use one of {', '.join(modes)}.")
    given = {name.replace("-", "_"): setting for name, setting in (options or {}).items()}
    known = set(torch._inductor.list_options())
    if unknown := sorted(given.keys() - known):
        raise InputError(f"Inductor has no option {unknown[0]!r}.", "torch._inductor.list_options() lists them.")
    if gone := sorted(manifest.inductor_options.keys() - known):
        warnings.warn(f"The library was measured with {', '.join(gone)}, which this Inductor lacks.", stacklevel=3)
    recorded = {name: setting for name, setting in manifest.inductor_options.items() if name in known}
    if mode is None:
        return {**modes.get(manifest.compile_mode, {}), **recorded, **given}
    return {**recorded, **modes[mode], **given}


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
    model._compiled_call_impl = _with_room(torch.compile(call, **settings))
    return cast(Model, model)


def _with_room(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """Each span of sizes takes a graph, and past Dynamo's default of 8 the model would run eagerly."""

    @functools.wraps(compiled, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return compiled(*args, **kwargs)
        limit = torch._dynamo.config.recompile_limit
        torch._dynamo.config.recompile_limit = max(limit, MOST_GRAPHS)
        try:
            return compiled(*args, **kwargs)
        finally:
            torch._dynamo.config.recompile_limit = limit

    return call


def apply(
    model: Model,
    library: str | Path,
    *,
    unmeasured: bool = False,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
    dynamic: bool | None = None,
    fullgraph: bool = False,
) -> Model:
    """Compile `model` with the kernels of `library`, in place, and return it. For a function, use the result.

    Kernels that were not measured on this kind of hardware are skipped, unless `unmeasured` is set. The other
    arguments are `torch.compile`'s. `mode` and `options` override those that the library was measured with.
    """
    if not callable(model):
        raise InputError(
            f"Cannot apply a library to a {type(model).__name__}.", "Pass a torch.nn.Module or a function."
        )
    if isinstance(getattr(model, "_orig_mod", None), nn.Module):
        raise InputError("The model is already wrapped by torch.compile.", "Pass the module itself: apply compiles it.")
    splicer = Splicer(read_library(library), unmeasured)
    inductor_options(splicer.library.manifest, mode, options)  # a mistake shows now, and not in the first call
    chosen = functools.partial(splicer, mode=mode, options=options)
    return attach(model, splicer, backend=chosen, dynamic=dynamic, fullgraph=fullgraph)


def attach(model: Model, splicer: Splicer, **settings: Any) -> Model:
    compiled = compile_in_place(model, **{"backend": splicer, **settings})
    if not isinstance(model, nn.Module):
        return cast(Model, _watched(model, compiled, splicer))
    model._compiled_call_impl = _watched(model, model._compiled_call_impl, splicer)
    if (encoder := _encoder(model)) is not model:
        compile_in_place(encoder, **{"backend": splicer, **settings})
    # A tensor made in inference mode has no version to show that it was reloaded.
    for module in cast(nn.Module, model).modules():
        if any(weight.is_inference() for weight in (*module.parameters(False), *module.buffers(False))):
            module.register_load_state_dict_post_hook(note_change)
    return cast(Model, model)


def _encoder(model: Any) -> Any:
    """The part that transformers' `generate` calls by itself, or else the model."""
    has_one = getattr(getattr(model, "config", None), "is_encoder_decoder", False) and hasattr(model, "get_encoder")
    return model.get_encoder() if has_one else model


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

    call.splicer = splicer  # type: ignore[attr-defined]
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
    compiled = splicer(module, example_inputs, rest.pop("mode", mode), rest)  # torch.compile refuses the two together
    if splicer.obstacles or any(op.passed_over for op in splicer.ops):
        splicer.warn_if_idle()
    return compiled
