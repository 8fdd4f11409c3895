"""A task made ready for judging: its model with secret weights, its inputs, and what is peculiar about it."""

from __future__ import annotations

import random
from contextlib import suppress
from functools import cached_property

import torch

from autokernel.errors import TaskError
from autokernel.graphs.load import Arguments, LoadedTask, load_task
from autokernel.graphs.sizes import Sized, constant_sweep, span_sweep
from autokernel.harness.devices import device_of
from autokernel.harness.probes import WIDE, Weights, is_data, remix, reorder
from autokernel.harness.reference import Reference, Traits
from autokernel.harness.remote import secret, send_by_value
from autokernel.harness.tensors import duplicate, raw_bytes, same_bytes
from autokernel.records import Precision, Target

FLAG_WARNINGS = {
    "degenerate": "The task's output does not depend on its input, so a speedup on it means little.",
    "random": "The task draws random numbers. A candidate must draw the same ones from PyTorch's generator.",
    "stateful": "The task changes its own state when called. Each call is judged from a newly built model.",
    "unstable": "PyTorch itself is far from the float64 result on this task, so the allowance is wide.",
    "own_dtype_reference": "The answers come from the task's own dtype: it is too large for float64, or cannot use it.",
}


class Problem:
    """Raises TaskError for a broken task."""

    def __init__(self, sized: Sized, target: Target, precision: Precision) -> None:
        self.key = f"{secret():x}"
        self.sized = sized
        self.target = target
        self.precision = precision
        self.device = device_of(target)
        with self.device.seeded(secret()):
            self.loaded = load_task(sized.task)
        self.reference = Reference(self.loaded, self.device, Traits())
        self.shapes_vary = False  # the outputs' shapes depend on the inputs' values
        self._draws_on_device = target.gpu is not None and target.present
        self._repeats = False
        first, second = self.draw(), self.draw()
        pairs = zip(first.tensors(), second.tensors(), strict=False)
        self._repeats = all(same_bytes(raw_bytes(one), raw_bytes(other)) for one, other in pairs)
        self.input_bytes = sum(len(raw_bytes(tensor)) for tensor in first.tensors())
        changeable = self.reference.structured.changeable(first).tensors()
        self.has_data = any(map(is_data, changeable))
        if self._repeats and first.tensors() and not changeable:
            raise TaskError(
                f"Task {sized.original.name} draws the same inputs every time, and STRUCTURED lets none be changed.",
                "Draw them from PyTorch's global generator, without seeding it.",
            )
        send_by_value(self.loaded, first)

    @property
    def weight_bytes(self) -> int:
        return sum(weight.nbytes for weight in self.reference.weights.values())

    def draw(self, sizes: dict[str, int] | None = None, loaded: LoadedTask | None = None) -> Arguments:
        """New inputs from a secret seed, even if `get_inputs` seeds itself."""
        with self.device.seeded(secret()):
            inputs = self._get_inputs(loaded or self.loaded, sizes or self.sized.declared)
        if any(tensor.layout is not torch.strided or tensor.is_quantized for tensor in inputs.tensors()):
            raise TaskError(
                f"Task {self.loaded.task.name} has a sparse or quantized input.",
                "Pass its indices and values as dense tensors.",
            )
        inputs = inputs.map(lambda tensor: tensor.detach().resolve_conj().resolve_neg())
        if self._repeats or any(str(tensor.device) != self.device.name for tensor in inputs.tensors()):
            inputs = inputs.map(lambda tensor: duplicate(tensor, self.device.name))
        return self.reference.structured.change(inputs, self._varied) if self._repeats else inputs

    @cached_property
    def traits(self) -> Traits:
        return self.reference.survey(self.draw(), self.target, self.precision)

    @cached_property
    def flags(self) -> tuple[str, ...]:
        traits = self.traits
        answer = self.reference.answer(self.draw())
        answer.widened = True  # a plain comparison is enough here
        degenerate = True
        for inputs in (drawn := self.draw(), self.reference.structured.change(drawn, WIDE.apply)):
            if degenerate:
                with suppress(TaskError):  # the wider inputs may be outside the task's domain
                    outputs = self.reference.outputs(inputs, answer.seed)
                    self.shapes_vary |= [output.shape for output in outputs] != [each.shape for each in answer.layouts]
                    degenerate = not self.shapes_vary and answer.fault(outputs) is None
        found = {
            "degenerate": degenerate,
            "random": traits.random,
            "stateful": traits.stateful,
            "unstable": not answer.stable,
            "own_dtype_reference": traits.own_dtype,
        }
        return tuple(flag for flag, holds in found.items() if holds)

    def other_sizes(self) -> list[Sized]:
        if self.loaded.sizes:
            points = span_sweep(self.sized.original, self.loaded.sizes, random.Random(secret()))
            return [Sized(point.original, point.declared, self.sized.constants) for point in points]
        return self._constant_sweep

    def other_weights(self, how: Weights) -> Reference:
        return Reference(self.loaded, self.device, self.traits, how)

    @cached_property
    def _constant_sweep(self) -> list[Sized]:
        return constant_sweep(self.sized)

    def _varied(self, inputs: Arguments) -> Arguments:
        inputs = inputs.map(duplicate)
        if self.has_data:
            remix(inputs.tensors(), secret())
        else:
            with self.device.seeded(secret()):
                reorder(inputs.tensors())
        return inputs

    def _get_inputs(self, loaded: LoadedTask, sizes: dict[str, int]) -> Arguments:
        if self._draws_on_device:  # gigabytes are drawn in milliseconds there
            try:
                with torch.device(self.device.name):
                    return loaded.inputs(**sizes)
            except TaskError:
                self._draws_on_device = False
        return loaded.inputs(**sizes)
