"""The user's model with its inputs, and how a model file and the command line describe them."""

from __future__ import annotations

import inspect
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from autokernel.errors import InputError, ModelError
from autokernel.graphs.load import Arguments, blame, copy_exactly, import_source, read_source
from autokernel.records import ModelFile

MAX_INPUT_ELEMENTS = 2**33
_ALIASES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16", "fp64": "float64"}
_SHAPE = re.compile(r"(?:(?P<name>[A-Za-z_]\w*)=)?[(\[]?(?P<sizes>\d+(?:[,x]\d+)*),?[)\]]?(?::(?P<dtype>[\w.]+))?")
_SHAPE_HELP = "Write it as 8,128 or as 'ids=1,128:int64;mask=1,128'."


@dataclass(frozen=True)
class Workload:
    name: str
    model: Callable[..., Any]  # a module or a function
    inputs: Arguments

    def run(self, model: Callable[..., Any] | None = None) -> Any:
        """Call the model, or a compiled form of it, on copies of the inputs, since a model may write to them."""
        inputs = self.inputs.map(copy_exactly)
        with torch.no_grad():
            if model is not None:
                return model(*inputs.args, **inputs.kwargs)
            shapes = ", ".join(f"{list(tensor.shape)} {str(tensor.dtype)[6:]}" for tensor in inputs.tensors())
            fix = f"Its inputs were: {shapes or 'no tensors'}. Check their shapes and dtypes against the model."
            with blame(ModelError, f"{self.name} fails on its inputs", fix):
                return self.model(*inputs.args, **inputs.kwargs)


def allows_tf32() -> bool:
    """Whether the user's code has let a GPU round float32 products to TF32."""
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def parse_dtype(text: str) -> torch.dtype:
    name = text.lower().removeprefix("torch.")
    dtype = getattr(torch, _ALIASES.get(name, name), None)
    if not isinstance(dtype, torch.dtype):
        raise InputError(f"{text!r} is not a dtype.", "Use a name such as float32, bfloat16, float16 or int64.")
    return dtype


def parse_inputs(text: str) -> Arguments:
    """Random inputs for one `--input-shape`. Integers are 0 or 1, which is valid as ids, labels and masks alike."""
    args = []
    kwargs: dict[str, torch.Tensor] = {}
    for part in "".join(text.split()).strip(";").split(";"):
        found = _SHAPE.fullmatch(part)
        if not found:
            raise InputError(f"Cannot read {part!r} in --input-shape {text!r}.", _SHAPE_HELP)
        shape = [int(size) for size in re.split("[,x]", found["sizes"])]
        if not 0 < prod(shape) <= MAX_INPUT_ELEMENTS:
            raise InputError(f"--input-shape {part} has {prod(shape):,} elements.", "A tensor may have 1 to 2^33.")
        dtype = parse_dtype(found["dtype"] or "float32")
        with blame(InputError, f"Cannot make a tensor for --input-shape {part}", "Use smaller sizes."):
            real = dtype.is_floating_point or dtype.is_complex
            tensor = torch.randn(shape).to(dtype) if real else torch.randint(0, 2, shape).to(dtype)
        if found["name"] in kwargs or (kwargs and not found["name"]):
            raise InputError(f"{part!r} in --input-shape repeats a name, or has none after one that has.", _SHAPE_HELP)
        if found["name"]:
            kwargs[found["name"]] = tensor
        else:
            args.append(tensor)
    return Arguments(tuple(args), kwargs)


def load_workload(file: ModelFile, device: str) -> Workload:
    """Run a model file, and put its model, in eval mode, and its inputs on `device`."""
    dtype = parse_dtype(file.dtype) if file.dtype else None
    if dtype and not dtype.is_floating_point:
        raise InputError(f"--dtype {file.dtype} is no floating-point type.", "Use float32, bfloat16 or float16.")
    source = read_source(file.path, ModelError)
    folder = str(file.path.resolve().parent)
    if folder not in sys.path:
        sys.path.insert(0, folder)  # as Python does for a script
    argv, sys.argv = sys.argv, [str(file.path)]  # a script that parses its flags must not see ours
    try:
        with torch.device("meta" if device == "meta" else "cpu"), torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            inputs = parse_inputs(file.input_shape) if file.input_shape is not None else None
            with blame(ModelError, f"{file.path} does not load"):
                module = import_source(source, file.path.resolve())
            model = _build(module, file)
            inputs = inputs or _file_inputs(module, file.path)
    finally:
        sys.argv = argv
    with blame(ModelError, f"Cannot move the model of {file.path} to {device}"):
        if isinstance(model, nn.Module):
            model.to(device=device, dtype=dtype).eval()
        inputs = inputs.map(lambda tensor: tensor.to(device, dtype if tensor.is_floating_point() else None))
    return Workload(file.path.name, model, inputs)


def _file_inputs(module: ModuleType, path: Path) -> Arguments:
    if not callable(getattr(module, "get_inputs", None)):
        raise ModelError(
            f"{path} does not say what the model's inputs are.",
            "Add `def get_inputs(): return [torch.randn(8, 128)]` to it, or pass --input-shape 8,128.",
        )
    with blame(ModelError, f"get_inputs() in {path} failed"):
        takes = inspect.signature(module.get_inputs).parameters  # a task is a model file too, and may declare SIZES
        sizes = {name: module.SIZES[name][0] for name in takes if name in getattr(module, "SIZES", ())}
        inputs = Arguments.of(module.get_inputs(**sizes))
    if not inputs.args and not inputs.kwargs:
        raise ModelError(f"get_inputs() in {path} returned nothing.", "Return a list, a dict or a tensor.")
    return inputs


def _build(module: ModuleType, file: ModelFile) -> Callable[..., Any]:
    if file.class_name is None and callable(getattr(module, "get_model", None)):
        with blame(ModelError, f"get_model() in {file.path} failed"):
            model: Callable[..., Any] = module.get_model()
        if not callable(model) or inspect.isclass(model):
            raise ModelError(f"get_model() in {file.path} returned {model!r}.", "Return a built module, or a function.")
        return model
    chosen = _choose_class(module, file)
    with blame(ModelError, f"get_init_inputs() in {file.path} failed"):
        init = Arguments.of(getattr(module, "get_init_inputs", tuple)())
    fix = "Add `get_init_inputs()`, which returns its arguments, or `get_model()`, which returns it built."
    with blame(ModelError, f"Cannot build {chosen.__name__} from {file.path}", fix):
        return chosen(*init.args, **init.kwargs)


def _choose_class(module: ModuleType, file: ModelFile) -> type[nn.Module]:
    visible = {
        name: each for name, each in vars(module).items() if inspect.isclass(each) and issubclass(each, nn.Module)
    }
    own = [name for name, each in visible.items() if each.__module__ == module.__name__]
    listed = ", ".join(own) or "none"
    if file.class_name is not None:
        if file.class_name not in visible:
            raise ModelError(
                f"{file.path} has no module class {file.class_name}.", f"Its classes for --class-name: {listed}."
            )
        return visible[file.class_name]
    if "Model" in visible:
        return visible["Model"]
    if not own:
        raise ModelError(f"{file.path} defines no model.", "Define a torch.nn.Module class in it, or `get_model()`.")
    if len(own) > 1:
        raise ModelError(
            f"{file.path} has several module classes: {listed}.", "Choose one with --class-name, or add `get_model()`."
        )
    return visible[own[0]]
