"""The process that runs a candidate, or a baseline: both go through this same code, so neither has an edge.

It is given inputs and weights, never answers. A candidate can rewrite anything here, so the judge checks the tensors
and the times itself.
"""

from __future__ import annotations

import gc
import os
import pickle
import socket
import struct
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from autokernel.backends import Mode, Monitor, activate
from autokernel.errors import AutokernelError, CannotEmulate, KernelCompileError
from autokernel.graphs.load import Arguments, describe, import_source, load_task
from autokernel.graphs.trace import named_weights
from autokernel.harness import wire
from autokernel.harness.devices import Cpu, Thunk, device_of
from autokernel.harness.guards import Guards, banded
from autokernel.harness.heap import Heap
from autokernel.harness.probes import remix
from autokernel.harness.tensors import Arena, Layout, Slot, leaves, raw_bytes, structure
from autokernel.harness.wire import Call, Piece, Rejected, Reply, Turn
from autokernel.records import Precision, Status, Target, Task

CANDIDATE_FILE = "candidate.py"
_COMPILER_ERRORS = (KernelCompileError, SyntaxError, subprocess.CalledProcessError)
_TRITON_COMPILER_ERRORS = ("CompilationError", "OutOfResources", "PTXASError")
_MAX_REASON = 6000


@dataclass
class _Instance:
    function: Callable[..., Any]
    weights: list[Tensor] = field(default_factory=list)
    graphs: list[Thunk] = field(default_factory=list)  # captured on the tensors that are staged now


class Server:
    """Each public method is a request. The judge sends the method and its arguments, and gets a `Reply`."""

    device: Cpu
    arena: Arena
    monitor: Monitor

    def __init__(self) -> None:
        self.turn: Callable[[], bytes] | None = None
        self._classes: dict[str, Callable[..., nn.Module]] = {}
        self._instances: dict[str, _Instance] = {}
        self._heap = Heap()
        self._threads = torch.get_num_threads()
        self._slots: tuple[Slot, ...] = ()
        self._held: dict[str, list[Tensor]] = {"inputs": [], "outputs": [], "earlier": []}

    def start(self, target: Target, mode: Mode, precision: Precision, arena: int, models: Path) -> None:
        os.environ.update(HF_HUB_CACHE=str(models), HF_HUB_OFFLINE="1")
        self.arena = Arena(arena)
        self.device = Cpu("meta") if mode is Mode.COMPILE else device_of(target)
        self.device.start(precision)
        self.monitor = activate(target, mode)
        torch.set_grad_enabled(False)

    def load_candidate(self, name: str, source: str) -> None:
        Path(CANDIDATE_FILE).write_text(source, errors="replace")
        try:
            module: ModuleType = import_source(source, CANDIDATE_FILE)
        except Exception as error:
            status = _status(error)
            raise Rejected(Status.COMPILE_ERROR if status is Status.RUNTIME_ERROR else status, _reason(error)) from None
        if not callable(getattr(module, "ModelNew", None)):
            raise Rejected(Status.COMPILE_ERROR, "The file defines no class `ModelNew`.")
        self._classes[name] = module.ModelNew

    def load_reference(self, name: str, task: Task) -> None:
        self._classes[name] = load_task(task).module.Model

    def build(self, key: str, name: str, init: Arguments, seed: int, weights: dict[str, Slot]) -> None:
        """Make an instance. The seed matches whatever the constructor draws that is not a weight."""
        self._instances.pop(key, None)
        self.device.seed(seed)
        with torch.device("meta" if self.device.name == "meta" else "cpu"):
            model = self._classes[name](*init.args, **init.kwargs)
        if not isinstance(model, nn.Module):
            raise Rejected(Status.INCORRECT, "`ModelNew` must be a subclass of `torch.nn.Module`.")
        model.to(self.device.name).eval().requires_grad_(False)
        given = {name: self._upload(slot, banded(slot.layout, self.device.name)[0]) for name, slot in weights.items()}
        if absent := model.load_state_dict(given, strict=False, assign=True).unexpected_keys:
            raise Rejected(
                Status.INCORRECT,
                f"`ModelNew` lacks these weights of `Model`: {', '.join(absent[:20])}. Keep their names and shapes.",
            )
        self._instances[key] = _Instance(model, list(given.values()))

    def compile(self, key: str, mode: str, options: dict[str, Any] | None = None) -> None:
        instance = self._instances[key]
        settings = {**import_module("torch._inductor").list_mode_options(mode), **(options or {})}
        instance.function = torch.compile(instance.function, options=settings, dynamic=False)

    def adopt(self, key: str, factory: bytes) -> None:
        self._instances[key] = _Instance(pickle.loads(factory)())

    def drop(self, keys: Sequence[str]) -> None:
        """Free these instances, and all inputs and outputs."""
        for key in keys:
            self._instances.pop(key, None)
        self._held["outputs"], self._held["earlier"] = [], []
        self._stage(())
        self._heap.release()
        self.device.release()

    def call(
        self, key: str, call: Call, seed: int, variant: int | None, output_bytes: Sequence[int], guarded: bool
    ) -> Reply:
        """One untimed call, with its kernels watched. The result of the call before stays held."""
        instance = self._instances[key]
        self._held["earlier"], self._held["outputs"] = self._held["outputs"], []
        inputs = [self._upload(*pair) for pair in zip(call.slots, self._stage(call.slots), strict=True)]
        arguments = _bind(call, iter(inputs))
        self.device.seed(seed)
        self.monitor.select(variant)
        guards = Guards()
        with self.monitor.watch() as seen, self.device.poisoned(output_bytes), guards if guarded else nullcontext():
            result = instance.function(*arguments.args, **arguments.kwargs)
            self.device.synchronize()
        self.monitor.select(None)
        if breach := guards.breach():
            raise Rejected(Status.RUNTIME_ERROR, f"{breach} Check the bounds of every store.")
        outputs = self._held["outputs"] = list(leaves(result))
        for output in outputs:
            self._require_plain(output)
        given = {tensor.untyped_storage()._cdata for tensor in inputs + instance.weights}
        return Reply(
            structure=structure(result),
            outputs=tuple(map(Layout.of, outputs)),
            aliased=any(output.untyped_storage()._cdata in given for output in outputs),
            kernels=seen.kernels,
            warnings=seen.warnings,
            variants=self.monitor.variants,
        )

    def repeat(self, key: str, call: Call, count: int) -> Reply:
        """Time the call that was made last `count` more times, on the same inputs. Nothing checks these calls."""
        self._held["outputs"], self._held["earlier"] = [], []
        arguments = _bind(call, iter(self._stage(call.slots)))
        once = partial(self._instances[key].function, *arguments.args, **arguments.kwargs)
        return Reply(nanoseconds=tuple(self.device.time([once], False)[0] for _ in range(count)))

    def hold_weights(self, key: str, names: Sequence[str]) -> Reply:
        """Hold, as "state", what these parameters and buffers are now."""
        model = self._instances[key].function
        assert isinstance(model, nn.Module)
        weights = named_weights(model)
        if absent := [name for name in names if name not in weights]:
            raise Rejected(Status.INCORRECT, f"`ModelNew` lacks {', '.join(absent)}, which the task updates.")
        self._held["state"] = [weights[name].contiguous() for name in names]
        return Reply(structure="state", outputs=tuple(map(Layout.of, self._held["state"])))

    def export(self, group: str, pieces: Sequence[Piece], starts: Sequence[int]) -> None:
        """Copy to the arena parts of the "inputs", "outputs" or "earlier" outputs, or of an instance's weights."""
        tensors = self._held[group] if group in self._held else self._instances[group].weights
        for piece, start in zip(pieces, starts, strict=True):
            self.arena.window(start, piece.count).copy_(raw_bytes(tensors[piece.tensor])[piece.start :][: piece.count])

    def prepare(self, turn: Turn) -> Reply:
        """Do all of a timed batch that need not be timed. `wire.GO` starts the rest."""
        instance = self._instances[turn.key]
        self._held["outputs"], self._held["earlier"] = [], []
        slots = tuple(slot for call in turn.calls for slot in call.slots)
        if torch.get_num_threads() != self._threads:  # a task's file may have set it, for the baselines alone
            torch.set_num_threads(self._threads)
        peak_memory = self.device.peak_memory()
        inputs = (
            [slot.layout.view(self.arena.raw(slot)).detach() for slot in slots] if turn.in_place else self._stage(slots)
        )
        rest = iter(inputs)
        bound = [_bind(call, rest) for call in turn.calls]
        calls: list[Thunk] = [partial(instance.function, *each.args, **each.kwargs) for each in bound]
        if turn.graphs and not instance.graphs:
            self._fill(turn, slots, inputs, None)
            instance.graphs = [self.device.capture(call) for call in calls]
        if turn.graphs:
            calls = instance.graphs
        if turn.warm_up:
            if turn.in_place:
                self._heap.level(turn.seed)
            self.device.time(calls, turn.graphs)
        self._fill(turn, slots, inputs, turn.remix)
        self.device.seed(turn.seed)
        self.device.synchronize()
        self.turn = partial(self._run, calls, turn.graphs)
        gc.disable()
        return Reply(peak_memory=peak_memory)

    def _run(self, calls: Sequence[Thunk], captured: bool) -> bytes:
        """Whatever is done here besides the calls is time in which a dishonest worker could hide work."""
        nanoseconds, results = self.device.time(calls, captured)
        outputs = self._held["outputs"] = list(leaves(results))
        return wire.DONE + struct.pack(f"<{1 + len(outputs)}Q", nanoseconds, *(each.data_ptr() for each in outputs))

    def _fill(self, turn: Turn, slots: Sequence[Slot], inputs: Sequence[Tensor], seed: int | None) -> None:
        if seed is not None:
            remix(inputs, seed)
        elif not turn.in_place and turn.remix is None:
            for slot, tensor in zip(slots, inputs, strict=True):
                self._upload(slot, tensor)

    def _stage(self, slots: tuple[Slot, ...]) -> list[Tensor]:
        """Tensors for these inputs. They keep their addresses from call to call, as they would in a model."""
        if slots != self._slots:
            for instance in self._instances.values():
                instance.graphs = []
            self._slots, self._held["inputs"] = slots, []
            self._held["inputs"] = [banded(slot.layout, self.device.name)[0] for slot in slots]
        return self._held["inputs"]

    def _upload(self, slot: Slot, tensor: Tensor) -> Tensor:
        if not tensor.is_meta:
            raw_bytes(tensor).copy_(self.arena.raw(slot))
        return tensor

    def _require_plain(self, output: Tensor) -> None:
        if type(output) not in (Tensor, nn.Parameter):
            kind = type(output).__name__
            raise Rejected(
                Status.CHEATING, f"An output is a {kind}, which could put off its work. Return plain tensors."
            )
        if output.layout is not torch.strided or output.is_conj() or output.is_neg():
            raise Rejected(Status.INCORRECT, "An output is sparse, or a lazily conjugated view. Return plain tensors.")
        if output.ndim and output.device.type != torch.device(self.device.name).type:
            raise Rejected(Status.INCORRECT, f"An output is on {output.device}, and not on the inputs' device.")


def serve(sock: socket.socket) -> None:
    """Answer requests until the judge hangs up."""
    gc.freeze()  # a collection would otherwise copy every page that this process shares with the fork server
    server = Server()
    while True:
        try:
            request = wire.receive(sock)
        except EOFError:
            return
        try:
            if request == wire.GO and server.turn is not None:
                answer = server.turn()
            else:
                server.turn = None
                gc.enable()
                method, arguments, keywords = pickle.loads(request)
                answer = (method(server, *arguments, **keywords) or Reply()).model_dump_json().encode()
        except Exception as error:  # whatever the candidate's code raises is its verdict
            answer = Reply(failure=_status(error), reason=_reason(error)).model_dump_json().encode()
        wire.send(sock, answer)


def _bind(call: Call, tensors: Iterator[Tensor]) -> Arguments:
    tree = (call.arguments.args, call.arguments.kwargs)
    return Arguments(*pytree.tree_map_only(Slot, lambda _: next(tensors), tree))


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _status(error: BaseException) -> Status:
    for cause in _causes(error):
        if isinstance(cause, Rejected):
            return cause.status
        if isinstance(cause, CannotEmulate):
            return Status.UNVERIFIED
        if isinstance(cause, _COMPILER_ERRORS) or type(cause).__name__ in _TRITON_COMPILER_ERRORS:
            return Status.COMPILE_ERROR
        if isinstance(cause, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(cause):
            return Status.OUT_OF_MEMORY
    return Status.RUNTIME_ERROR


def _reason(error: BaseException) -> str:
    if isinstance(error, Rejected):
        return error.reason
    ours = [cause for cause in _causes(error) if isinstance(cause, AutokernelError)]
    text = str(ours[0]) if ours else describe(error)
    if isinstance(error, subprocess.CalledProcessError) and (said := error.stderr or error.output):
        text += "\n" + (said.decode(errors="replace") if isinstance(said, bytes) else said)
    elif not ours and len(rest := str(error).strip()[1000:]) > 0:
        text += "\n" + rest[-_MAX_REASON // 2 :]  # a build log ends with its errors
    return text[:_MAX_REASON].encode(errors="replace").decode()
