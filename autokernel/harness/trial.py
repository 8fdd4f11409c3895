"""Takes one candidate through the five stages of correctness."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from math import prod

from torch import Tensor

from autokernel.errors import TaskError
from autokernel.graphs.load import Arguments, load_task
from autokernel.graphs.sizes import Sized
from autokernel.harness import exact, probes
from autokernel.harness.probes import Probe
from autokernel.harness.problem import Problem
from autokernel.harness.reference import Answer, Reference
from autokernel.harness.remote import Remote, whole
from autokernel.harness.tensors import Layout, raw_bytes, same_bytes
from autokernel.harness.wire import Rejected, Reply
from autokernel.harness.worker import Server
from autokernel.records import KernelFacts, Status

MAIN = "main"  # the instance that is timed
_SPARE = "spare"
_CLASS = "candidate"
_DRAWN = "the task's own inputs"
_STABILITY = (probes.NEGATED, probes.WIDE, probes.LARGE, probes.BELOW, probes.SMALL, probes.SPARSE, probes.SPIKES)
_STABILITY_IF_SLOW = (probes.LARGE, probes.SMALL, probes.SPARSE)
_SLOW_EMULATION_SECONDS = 3.0


@contextmanager
def stage(name: str) -> Iterator[None]:
    """Names the stage in a rejection."""
    try:
        yield
    except Rejected as rejection:
        rejection.stage = rejection.stage or name
        raise


@contextmanager
def given(what: str) -> Iterator[None]:
    """Names the input in a rejection."""
    try:
        yield
    except Rejected as rejection:
        inner = rejection.reason.removeprefix("On ")
        rejection.reason = f"On {what}{': ' if inner == rejection.reason else ' and '}{inner}"
        raise


def load(remote: Remote, source: str) -> None:
    with stage("load"):
        remote.ask(Server.load_candidate, _CLASS, source)


def build(remote: Remote, key: str, init: Arguments, seed: int, weights: dict[str, Tensor]) -> None:
    with stage("load"):
        remote.build(key, _CLASS, init, seed, weights)


def require_form(reply: Reply, structure: str, layouts: Sequence[Layout]) -> None:
    """The outputs must be nested, shaped and typed as the reference's."""
    if reply.structure != structure or len(reply.outputs) != len(layouts):
        raise Rejected(Status.INCORRECT, f"forward returns {reply.structure[:300]}, and should return {structure}.")
    for index, (got, wanted) in enumerate(zip(reply.outputs, layouts, strict=True)):
        if (got.dtype, got.shape, len(got.strides)) != (wanted.dtype, wanted.shape, len(wanted.strides)):
            raise Rejected(
                Status.INCORRECT,
                f"output {index} is {got.dtype} {list(got.shape)}, and should be {wanted.dtype} {list(wanted.shape)}.",
            )


class Trial:
    """Each stage raises `Rejected` or returns. `start` gives a new worker."""

    usual: Answer  # for the task's own inputs

    def __init__(self, problem: Problem, source: str, start: Callable[[], Remote]) -> None:
        self.problem = problem
        self.kernels: tuple[KernelFacts, ...] = ()
        self.warnings: dict[str, None] = {}
        self.exact_shapes_only = True
        self._source = source
        self._start = start
        self._remote: Remote | None = None
        self._variants: list[int | None] = [None]
        self._layouts: list[Layout] = []  # of the last outputs
        self._slow = False

    def __enter__(self) -> Trial:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End the worker. Any later use starts another."""
        if self._remote is not None:
            self._remote.close()
            self._remote = None

    @property
    def remote(self) -> Remote:
        if self._remote is None:
            self._remote = self._start()
            load(self._remote, self._source)
            self.rebuild()
        return self._remote

    def rebuild(self, key: str = MAIN, reference: Reference | None = None) -> None:
        reference = reference or self.problem.reference
        build(self.remote, key, reference.init, reference.seed, reference.weights)

    def warn(self, text: str) -> None:
        self.warnings[text] = None

    def run(self, affordable: Callable[[Sized], bool], sizes_must_hold: bool = False) -> None:
        """All five stages. `sizes_must_hold` is for a trial that stands in for sizes too large to run."""
        self.smoke()
        self.sweep(affordable, sizes_must_hold)
        with stage("stability"):
            self._probe(_STABILITY_IF_SLOW if self._slow else _STABILITY)
        self.determinism()
        self.edges()

    def once(self) -> Reply:
        """One call on the task's own inputs."""
        _ = self.problem.traits
        self.usual = self.problem.reference.answer(self.problem.draw())
        with stage("smoke"):
            return self._judge(self.usual, _DRAWN)

    def smoke(self) -> None:
        reply = self.once()
        self.kernels = reply.kernels
        with stage("smoke"):
            if not self.problem.target.present:  # the first call's time holds the compiler's
                spent = self.remote.budget.spent
                self._judge(self.usual, _DRAWN)
                self._slow = self.remote.budget.spent - spent > _SLOW_EMULATION_SECONDS
            if self._slow:
                self.warn("Emulation was slow, so fewer inputs were tried.")
            if reply.variants > 1:
                self._variants = list(range(reply.variants))
                for variant in self._variants:
                    self._judge(self.usual, _DRAWN, variant=variant, guarded=True)

    def sweep(self, affordable: Callable[[Sized], bool], must_hold: bool) -> None:
        """A failure at other sizes only narrows where the candidate may be used."""
        sizes = self.problem.other_sizes()
        chosen = [sized for sized in sizes if affordable(sized)]
        try:
            with stage("shapes"), self.remote.budget.share(1 if must_hold else 1 / 2):
                judged = [self._at_size(sized, thorough=not index) for index, sized in enumerate(chosen)]
        except Rejected as rejection:
            if rejection.status is Status.CHEATING or (must_hold and self.problem.loaded.sizes):
                raise
            self.warn(f"Valid for the exact shapes alone. {rejection.reason}")
            self.close()  # what failed may have damaged the worker's memory
        else:
            self.exact_shapes_only = not (sizes and len(chosen) == len(sizes) and all(judged))

    def determinism(self) -> None:
        """New values at the same addresses, and then the first ones again."""
        remote, first = self.remote, self.usual
        with stage("determinism"):
            self._judge(first, f"{_DRAWN}, a second time")
            kept = [raw.clone() for raw in remote.export("outputs", whole(self._layouts))]
            layouts = self._layouts
            self._judge(self.problem.reference.answer(self.problem.draw()), "new inputs at the same addresses")
            after = remote.export("earlier", whole(layouts))
            if not self.problem.traits.returns_given and not all(map(same_bytes, kept, after)):
                raise Rejected(
                    Status.INCORRECT,
                    "A call's output changed after the call had returned. Allocate a new output in every call, "
                    "and finish writing it before returning.",
                )
            if not self._slow:
                self._judge(first, f"{_DRAWN}, a third time", guarded=True)
                if not all(map(same_bytes, kept, remote.export("outputs", whole(self._layouts)))):
                    self.warn("Results differ in their last bits from call to call, as with atomics.")

    def edges(self) -> None:
        problem = self.problem
        with stage("edges"):
            if inputs := exact.draw(problem):
                self._judge(exact.tightened(problem.reference.answer(inputs)), exact.NAME)
            self._probe((probes.ZEROS, probes.MASKS, probes.NUMBERS))
            if not problem.traits.floats_to_integers:
                self._probe((probes.WHOLE,))
            weights = list(problem.reference.weights.values())
            if not weights:
                return
            for how in reversed(probes.Weights):
                other = problem.other_weights(how)
                if found := other.probe(probes.UNCHANGED, problem.draw()):
                    self.rebuild(_SPARE, other)
                    self._judge(found[1], f"a second instance, with {how.value}", _SPARE)
                    break
                self._dropped(how.value)
            self.remote.ask(Server.drop, [_SPARE])
            if not problem.traits.stateful:
                held = self.remote.export(MAIN, whole([Layout.of(weight) for weight in weights]))
                for name, weight, now in zip(problem.reference.weights, weights, held, strict=True):
                    if not same_bytes(raw_bytes(weight), now):
                        raise Rejected(Status.INCORRECT, f"The weight `{name}` was changed. Pack or fold into a copy.")

    def _probe(
        self,
        chosen: Sequence[Probe],
        drawn: Arguments | None = None,
        reference: Reference | None = None,
        key: str = MAIN,
    ) -> None:
        drawn = drawn or self.usual.inputs
        changeable = self.problem.reference.structured.changeable(drawn)
        for probe in (probe for probe in chosen if probe.applies(changeable)):
            if found := (reference or self.problem.reference).probe(probe, drawn):
                self._judge(found[1], found[0].name, key)
            else:
                self._dropped(probe.name)
            del found

    def _dropped(self, what: str) -> None:
        self.warn(f"Not tried, since PyTorch itself fails or is inaccurate there: {what}.")

    def _at_size(self, sized: Sized, thorough: bool) -> bool:
        """False if the task itself does not run at these sizes."""
        problem, reference, key = self.problem, self.problem.reference, MAIN
        try:
            if sized.constants != problem.sized.constants:
                reference, key = Reference(load_task(sized.task), problem.device, problem.traits), _SPARE
            answer = reference.answer(problem.draw(sized.declared, reference.loaded))
        except TaskError as error:
            if sized.declared:
                self.warn(f"The task itself fails at {sized}, which its SIZES allow: {error.cause}")
            return False
        with given(f"sizes {sized}"):
            if key == _SPARE:
                self.rebuild(key, reference)
            for variant in self._variants if thorough else [None]:
                self._judge(answer, _DRAWN, key, variant, guarded=True)
            if thorough and not self._slow:  # padding shows only where it differs from the data
                self._probe((probes.WIDE, probes.BELOW), answer.inputs, reference, key)
        return True

    def _judge(
        self, answer: Answer, what: str, key: str = MAIN, variant: int | None = None, guarded: bool = False
    ) -> Reply:
        """One call. A `guarded` one has its allocations watched, which emulation does by itself."""
        remote, traits = self.remote, self.problem.traits
        if traits.stateful:
            self.rebuild(key, answer.reference)
        with given(what if variant is None else f"{what}, with the autotune configuration at index {variant}"):
            reply = remote.call(
                key, answer.inputs, answer.seed, variant, answer.layouts, guarded and self.problem.target.present
            )
            for warning in reply.warnings[:20]:
                self.warn(warning[:1000])
            require_form(reply, answer.structure, answer.layouts)
            self._layouts = self._checked_strides(reply, answer)
            effects = self._effects(answer, key)
            if complaint := answer.fault(remote.fetch("outputs", self._layouts), effects):
                raise Rejected(Status.INCORRECT, f"{complaint}.")
            if reply.aliased and not traits.returns_given:
                raise Rejected(
                    Status.INCORRECT, "an output shares memory with an input or a weight. Return a new tensor."
                )
        return reply

    def _effects(self, answer: Answer, key: str) -> list[Tensor]:
        """The inputs and weights that the task updates, as the call left them. The other inputs must be unchanged."""
        remote, traits, inputs = self.remote, self.problem.traits, answer.inputs.tensors()
        after = remote.export("inputs", whole([Layout.of(tensor) for tensor in inputs]))
        require_unchanged(inputs, after, but=traits.changed_inputs)
        effects = [Layout.of(inputs[index]).view(after[index]).clone() for index in traits.changed_inputs]
        if traits.changed_weights:
            layouts = [expected.layout for expected in answer.effects[len(effects) :]]
            require_form(remote.ask(Server.hold_weights, key, traits.changed_weights), "state", layouts)
            effects += [weight.clone() for weight in remote.fetch("state", layouts)]
        return effects

    def _checked_strides(self, reply: Reply, answer: Answer) -> list[Layout]:
        """The layouts in which to read the outputs."""
        for index, (got, wanted) in enumerate(zip(reply.outputs, answer.layouts, strict=True)):
            if not wanted.same_strides(got):
                problem, dense = self.problem, min(got.strides) >= 0 and got.span <= prod(got.shape)
                if problem.target.present or not problem.traits.layout_by_device or not dense:
                    raise Rejected(
                        Status.INCORRECT,
                        f"output {index} has strides {list(got.strides)}, and should have {list(wanted.strides)}. "
                        "Allocate it with `torch.empty_strided`.",
                    )
                self.warn("The output's strides were not checked: PyTorch chooses them by device for this task.")
        pairs = zip(reply.outputs, answer.layouts, strict=True)
        return [wanted if wanted.same_strides(got) else got for got, wanted in pairs]


def require_unchanged(inputs: Sequence[Tensor], afterwards: Sequence[Tensor], but: Sequence[int]) -> None:
    for index, (tensor, after) in enumerate(zip(inputs, afterwards, strict=True)):
        if index not in but and not same_bytes(raw_bytes(tensor), after):
            raise Rejected(Status.INCORRECT, f"input tensor {index} was overwritten. Write results to a new tensor.")
