"""Writes small tasks, runs the fuser's candidates for them, and compares with float64 torch."""

import copy
import textwrap
from contextlib import nullcontext

import torch
from torch.utils import _pytree as pytree

from autokernel import backends, fuser
from autokernel.graphs.load import import_source, load_task
from autokernel.hardware.targets import resolve_target
from autokernel.records import Backend, Task

TOLERANCES = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


def make_task(body, inputs, *, sizes=None, init="pass", top="", init_inputs=""):
    """`inputs` maps each argument to its expression. A `body` of one line is the expression to return."""
    body = textwrap.dedent(body).strip()
    body = body if "return " in body else f"return {body}"
    source = f"""
import math
import torch
import torch.nn.functional as F
from torch import nn, randint, randn

{f"SIZES = {sizes}" if sizes is not None else ""}
{top}

class Model(nn.Module):
    def __init__(self, {init_inputs}):
        super().__init__()
{textwrap.indent(textwrap.dedent(init), " " * 8)}

    def forward(self, {", ".join(inputs)}):
{textwrap.indent(body, " " * 8)}

def get_inputs({", ".join(sizes or ())}):
    return [{", ".join(inputs.values())}]

def get_init_inputs():
    return [{init_inputs}]
"""
    return Task(name="case", source=source)


def target_for(backend):
    return resolve_target("cpu" if backend is Backend.CPP else "h100-sxm")


def propose(task, backend=Backend.CPP):
    (candidate,) = fuser.propose(task, target_for(backend), backend)
    return candidate


def build(task, source):
    """The reference with random weights, and the candidate with the same."""
    loaded = load_task(task)
    model = loaded.build()
    for name, weight in model.state_dict().items():
        if weight.is_floating_point():
            weight.uniform_(0.5, 1.5) if "running_var" in name else weight.normal_(0, 0.7)
    new = import_source(source, f"<candidate {hash(source)}>").ModelNew(*loaded.init_args().args)
    new.load_state_dict(model.state_dict())
    return model, new.eval()


def running(backend):
    return nullcontext() if backend is Backend.CPP else backends.activate(target_for(backend), backends.Mode.EMULATE)


def widened(value):
    return value.double() if isinstance(value, torch.Tensor) and value.is_floating_point() else value


def assert_matches(model, new, inputs, *, tolerance=None, scaled=True):
    """Same structure, dtypes and strides as eager; fresh memory; and values near those of float64."""
    before = pytree.tree_map_only(torch.Tensor, torch.clone, inputs)
    with torch.no_grad():
        got, spec = pytree.tree_flatten(new(*inputs))
        eager, eager_spec = pytree.tree_flatten(model(*inputs))
        exact = pytree.tree_leaves(copy.deepcopy(model).double()(*pytree.tree_map(widened, inputs)))
    assert spec == eager_spec
    torch.testing.assert_close(inputs, before, rtol=0, atol=0, equal_nan=True)
    given = {x.untyped_storage().data_ptr() for x in pytree.tree_leaves(inputs) if isinstance(x, torch.Tensor)}
    for number, (ours, theirs, truth) in enumerate(zip(got, eager, exact, strict=True)):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), f"output {number}"
        strides = [[s for s, n in zip(x.stride(), x.shape, strict=True) if n > 1] for x in (ours, theirs)]
        assert strides[0] == strides[1], f"output {number}"
        assert ours.numel() == 0 or ours.untyped_storage().data_ptr() not in given
        limit = (tolerance or TOLERANCES[ours.dtype]) if ours.is_floating_point() else 0
        scale = truth.double().nan_to_num(0, 0, 0).abs().mean().item() if scaled and truth.numel() else 0.05
        torch.testing.assert_close(
            ours,
            truth.to(ours.dtype),
            rtol=limit,
            atol=limit * max(scale, 1e-30),
            equal_nan=True,
            msg=lambda text, number=number: f"output {number}: {text}",
        )


def check(task, backend, *points, tolerance=None, scaled=True):
    """Check one candidate at the task's own sizes and at each of `points`: other sizes, or a resized task."""
    candidate = propose(task, backend)
    torch.manual_seed(0)
    with running(backend):
        own = build(task, candidate.source)
        for point in ({}, *points):
            resized = isinstance(point, Task)
            inputs = load_task(point).inputs() if resized else load_task(task).inputs(**point)
            pair = build(point, candidate.source) if resized else own
            assert_matches(*pair, inputs.args, tolerance=tolerance, scaled=scaled)
    return candidate


def compiled_facts(task, backend, target="h100-sxm"):
    """What each of the candidate's kernels compiles to at the task's real sizes."""
    target, loaded = resolve_target(target), load_task(task)
    (candidate,) = fuser.propose(task, target, backend)
    with backends.activate(target, backends.Mode.COMPILE) as monitor, torch.no_grad():
        module = import_source(candidate.source, f"<compiled {hash(candidate.source)}>")
        with torch.device("meta"):
            new, inputs = module.ModelNew(*loaded.init_args().args).eval(), loaded.inputs()
        with monitor.watch() as seen:
            new(*inputs.args)
    return seen
