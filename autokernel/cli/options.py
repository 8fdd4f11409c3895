"""The flags that several commands share. None stands for "not given", so that `autokernel.toml` can fill it in."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from autokernel.errors import InputError
from autokernel.records import Backend, ModelFile, Precision


def _model(text: str, **more: Any) -> Any:
    return Option(help=text, rich_help_panel="Model", **more)


def _llm(text: str, **more: Any) -> Any:
    return Option(help=text, rich_help_panel="LLM", **more)


def _budget(text: str) -> Any:
    return Option(help=text, rich_help_panel="Budget, for the whole run")


Json = Annotated[bool, Option("--json", help="Print one JSON object on stdout.")]
RunsDir = Annotated[Path | None, Option(help="Where runs and their database are kept.", show_default="./runs")]
RunName = Annotated[str | None, Argument(metavar="RUN", help="A run's id, or part of it. Default: the newest.")]
Out = Annotated[Path | None, Option(help="The library's folder.", show_default="in the run's folder")]

Model = Annotated[str, Argument(metavar="MODEL", help="A Python file with get_model() or a module class.")]
ClassName = Annotated[str | None, _model("The module class to use, if the file has several.")]
InputShape = Annotated[list[str] | None, _model("In place of get_inputs(): 8,128 or 'ids=1,128:int64;mask=1,128'.")]
Dtype = Annotated[str | None, _model("Cast the model and its inputs, such as to bfloat16.")]

TargetName = Annotated[
    str | None, Option("--target", help="cpu, cuda, cuda:N, or a GPU such as h100-sxm.", show_default="a GPU, else cpu")
]
BackendName = Annotated[
    Backend | None, Option("--backend", help="The kernels' language.", show_default="triton, or cpp")
]
PrecisionName = Annotated[Precision | None, Option("--precision", help="tf32 loosens baselines, bound and kernels.")]
Timeout = Annotated[float | None, Option(help="Seconds for all of one candidate's work.", show_default="120")]
NoSandbox = Annotated[bool, Option("--no-sandbox", help="Go on where some protection of the sandbox cannot be had.")]
LockClocks = Annotated[
    bool, Option("--lock-clocks", help="Lock the GPU's clocks. Affects its other users; needs root.")
]
StartFrom = Annotated[list[str] | None, Option(help="A library, a kernel file, or REGION=FILE. May repeat.")]

Llm = Annotated[list[str] | None, _llm("anthropic:MODEL, openai:MODEL, either with @URL, or command:CMD. May repeat.")]
Prices = Annotated[list[str] | None, _llm("MODEL=INPUT,OUTPUT in US dollars per million tokens.")]
Effort = Annotated[str | None, _llm("Passed to the service as it is, such as low or high.")]
OutputTokens = Annotated[int | None, _llm("The longest reply.")]
ContextTokens = Annotated[int | None, _llm("The model's context window.")]

Minutes = Annotated[float | None, _budget("Time. Default: 30.")]
MaxCost = Annotated[float | None, _budget("US dollars.")]
MaxAttempts = Annotated[int | None, _budget("Candidates, from any proposer.")]


def model_file(model: str, class_name: str | None, shapes: list[str] | None, dtype: str | None) -> ModelFile:
    if model.startswith("hf:"):
        raise InputError(
            "Models cannot be named from the Hugging Face hub yet.",
            "Write a file whose get_model() calls from_pretrained(), and whose get_inputs() returns its inputs.",
        )
    if shapes and len(shapes) > 1:
        raise InputError("A run takes one --input-shape.", "Part a call's inputs with semicolons: '8,128;8,128:int64'.")
    return ModelFile(path=Path(model), class_name=class_name, input_shape=shapes[0] if shapes else None, dtype=dtype)


def sandbox(no_sandbox: bool) -> bool | None:
    return False if no_sandbox else None


def prices(given: list[str] | None) -> dict[str, dict[str, str]] | None:
    found = {}
    for text in given or ():
        model, _, amounts = text.rpartition("=")
        if not model or amounts.count(",") != 1:
            raise InputError(f"Cannot read --price {text}.", "Write MODEL=INPUT,OUTPUT, such as my-model=3,15.")
        found[model] = dict(zip(("input", "output"), amounts.split(","), strict=True))
    return found or None
