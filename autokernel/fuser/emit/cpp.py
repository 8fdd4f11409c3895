"""C++ for the CPU. Every value is a vector; one that is the same in all lanes, such as a row's mean, is repeated."""

from __future__ import annotations

import re
from collections.abc import Container, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch

from autokernel.fuser import ir
from autokernel.fuser.emit.helpers import defined_in, with_helpers
from autokernel.fuser.emit.writer import C_WORDS, UNARY, Emitted, Text, Writer, c_literal, stored, times, wrapped
from autokernel.fuser.ir import Axis, Const, Expr, Index, Kind, Load, Op, Position, Reduce, Scalar, Store
from autokernel.fuser.nests import Machine, loads
from autokernel.fuser.schedule import Pass

_HELPERS = "cpp_helpers.h"
_VECTORS = {Kind.BOOL: "Mask", Kind.INT: "Ints", Kind.FLOAT: "Floats"}
_ELEMENTS = {
    torch.float32: "float",
    torch.float16: "unsigned short",
    torch.bfloat16: "unsigned short",
    torch.bool: "unsigned char",
    torch.uint8: "unsigned char",
    torch.int8: "signed char",
    torch.int16: "short",
    torch.int32: "int",
    torch.int64: "long long",
}
_FROM_LIBM = frozenset(("pow", "fmod", "atan2", "tan", "asin", "acos", "atan", "sinh", "cosh"))
_COSTLY = _FROM_LIBM | {"exp", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos", "sqrt", "rsqrt", "div"}
_SMALLEST_STREAM = 2**16  # smaller tensors stay in the cache
_LONGEST_KEPT_ROW = 2**18  # beyond this a row of floats leaves the second-level cache, and is better computed again


def _decode(dtype: torch.dtype, raw: str) -> str:
    if dtype in (torch.float32, torch.int64):
        return raw
    return f"to_ints(as<int>({raw}))" if ir.KINDS[dtype] is Kind.INT else f"from_{str(dtype).removeprefix('torch.')}({raw})"


def _encode(dtype: torch.dtype, value: str) -> str:
    if dtype in (torch.float32, torch.int64):
        return value
    is_integer = ir.KINDS[dtype] is Kind.INT
    return f"as<{_ELEMENTS[dtype]}>(({value}).low)" if is_integer else f"to_{str(dtype).removeprefix('torch.')}({value})"


def _cost(values: Sequence[Expr]) -> int:
    """Roughly, in vector instructions."""
    is_costly = (x.name in _COSTLY or x.args[0].kind is Kind.INT for x in values if isinstance(x, Op))
    return sum(8 if costly else 1 for costly in is_costly)


class CppWriter(Writer):
    machine = Machine(min_tasks=4, rows_per_task=256, min_columns=8192)
    reserved = (*C_WORDS, *defined_in(_HELPERS), "n", "v", "tile", "end", "slot")
    lanes: Axis | None = None  # the axis along which the lanes of the current loop run

    def declare(self, name: str, kind: Kind, source: str) -> None:
        self.line(f"{_VECTORS[kind]} {name} = {source};")

    def computed_index(self, value: Expr) -> str:
        return f"{self.variable(value)}[0]"

    def _scalar(self, value: Const | Scalar) -> Text:
        if isinstance(value, Scalar):
            return Text(self.size(value.value, "count", value.kind))
        return Text(literal := c_literal(value), UNARY if literal.startswith("-") else UNARY + 1)

    def _step(self, index: Index, name: str) -> str:
        return self.size(index.stride(self.lanes), f"{name}_stride") if self.lanes else "0"

    def _by_lane(self, index: Index, name: str) -> tuple[list[Expr], list[str]]:
        """The computed terms that differ from lane to lane, and all that the lanes add to the first one's index."""
        computed = [value for value in index.computed if self.lanes in value.axes]
        factors = [self.size(dict(index.terms)[value], f"{name}_stride") for value in computed]
        parts = [
            self.variable(value) + f" * to_ints({factor})" * (factor != "1")
            for value, factor in zip(computed, factors, strict=True)
        ]
        step = self._step(index, name)
        return computed, parts + [f"steps({step})"] * (step != "0")

    def leaf(self, value: Const | Scalar | Position | Load) -> Text:
        if isinstance(value, Const | Scalar):
            is_flag = isinstance(value, Const) and value.kind is Kind.BOOL
            function = "to_ints" if value.kind is Kind.INT else "splat"
            return Text(f"{function}({-int(value.value) if is_flag else self._scalar(value).source})")
        name = value.buffer.name if isinstance(value, Load) else "index"
        computed, by_lane = self._by_lane(value.index, name)
        if isinstance(value, Position):
            first = f"to_ints({self.offset(value.index, name, computed)})"
            return Text(f"({' + '.join([first, *by_lane])})" if by_lane else first)
        address, step = self.address(value.buffer, value.index, computed), self._step(value.index, name)
        is_long = value.buffer.dtype is torch.int64
        if computed:
            raw = f"gather({address}, {' + '.join(by_lane)}, n)"
        elif step == "0":
            raw = f"{'to_ints' if is_long else 'splat'}({self.pointers[value.buffer]}[{self.offset(value.index, name)}])"
        elif is_long:
            raw = f"load_ints({address}, {step}, n)"
        else:
            raw = f"load({address}, n)" if step == "1" else f"load_strided({address}, {step}, n)"
        return Text(_decode(value.buffer.dtype, raw))

    def operation(self, value: Op) -> Text:
        name, args = value.name, value.args
        if self.is_infix(value) or name in ("quot", "rounded_sub"):
            plain = [isinstance(arg, Const | Scalar) and arg.kind is Kind.FLOAT for arg in args]
            left, right = (
                self._scalar(arg) if isinstance(arg, Const | Scalar) and plain == [k == 0, k == 1] else self.value(arg)
                for k, arg in enumerate(args)
            )
            if name == "rounded_sub":
                return self.infix("sub", Text(f"rounded({left.source})"), right)
            return self.infix("div" if name == "quot" else name, left, right)
        if name in ("neg", "not"):
            return Text(f"{'-' if name == 'neg' else '~'}{self.value(args[0]).at_least(UNARY + 1)}", UNARY)
        if name == "convert":
            text = self.value(args[0])
            source = f"-{text.at_least(UNARY + 1)}" if args[0].kind is Kind.BOOL else text.source
            to_float = "as<float>" if args[0].kind is Kind.BOOL else "to_floats"
            return Text(f"{'to_ints' if value.kind is Kind.INT else to_float}({source})")
        if value.dtype is not None:
            return Text(_decode(value.dtype, _encode(value.dtype, self.value(args[0]).source)))
        if name in _FROM_LIBM:
            return Text(f"from_libm({name}f, {', '.join(self.value(arg).source for arg in args)})")
        if name in ("max", "min"):
            bound = args[1]
            if value.kind is Kind.FLOAT and isinstance(bound, Const) and bound.value == bound.value:
                return self.call("at_least" if name == "max" else "at_most", args[::-1])
            return self.call(f"{name}imum", args)
        return self.call(name, args)

    def _store(self, store: Store) -> None:
        raw = _encode(store.buffer.dtype, self.value(stored(store)).source)
        address, step = self.address(store.buffer, store.index), self._step(store.index, store.buffer.name)
        if store.buffer.dtype is torch.int64:
            self.line(f"store_ints({address}, {step}, {raw}, {'n' if self.lanes else 1});")
        elif self.lanes is None:
            self.line(f"store({address}, {raw}, 1);")
        elif step == "1":
            self.line(f"store_result({address}, {raw}, n);")
        else:
            self.line(f"store_strided({address}, {step}, {raw}, n);")

    def _loop(self, axis: Axis) -> str:
        name = self.axis_names[axis]
        return f"for (long long {name} = 0; {name} < {self.size(axis.size)}; {name}++)"

    @contextmanager
    def _vectors(self, axis: Axis, span: str) -> Iterator[None]:
        with self.block(f"for_lanes({span}, LANES({self.axis_names[axis]}) {{", "});"):
            self.lanes = axis
            yield
            self.lanes = None

    def _accumulator(self, reduction: Reduce) -> tuple[str, str]:
        """Its type, and its initial value."""
        if reduction.name == "sum" and reduction.kind is Kind.FLOAT:
            return "Sum", "{}"
        combine = {"sum": "plus", "prod": "multiply", "max": "maximum", "min": "minimum", "peak": "at_least"}
        start = self.value(ir.identity(reduction.name, reduction.kind)).source
        return f"Running<{_VECTORS[reduction.kind]}, {combine[reduction.name]}>", f"{{{start}}}"

    def _computed_in(self, sweep: Pass, reused: Container[Expr] = ()) -> list[Expr]:
        parts = ir.walk(sweep.roots, lambda value: not isinstance(value, Reduce) and value not in reused)
        return [value for value in parts if value.axes & set(sweep.columns)]

    def _worth_keeping(self) -> dict[Expr, int]:
        """Costly values that a later pass needs again, each with the pass that computes it first."""
        kept: dict[Expr, int] = {}
        first_seen: dict[Expr, int] = {}
        for number, sweep in enumerate(self.kernel.passes):
            if self.sizes.typical(ir.extent(sweep.columns)) <= _LONGEST_KEPT_ROW:
                reached = ir.walk(sweep.roots, lambda value: value not in first_seen and not isinstance(value, Reduce))
                for value in reached:
                    inside = ir.walk([value], lambda part: part not in kept and not isinstance(part, Reduce))
                    if value in first_seen and _cost([part for part in inside if part in first_seen]) >= 8:
                        kept[value] = first_seen[value]
                first_seen = dict.fromkeys(self._computed_in(sweep), number) | first_seen
        return kept

    def _prefetch(self, accesses: Sequence[Load | Store], ahead: Axis | None) -> None:
        """Fetch what the next step along `ahead` will touch or, with no such axis, what lies further on."""
        assert self.lanes is not None
        for access in accesses:
            index, buffer = access.index, access.buffer
            is_stream = index.axes >= set(self.kernel.rows) and self.sizes.typical(buffer.span) >= _SMALLEST_STREAM
            if is_stream and index.stride(self.lanes) == 1 and not index.computed:
                distance = self.size(index.stride(ahead)) if ahead else "AHEAD"
                test, write = ("PREFETCH && !STREAM", 1) if isinstance(access, Store) else ("PREFETCH", 0)
                self.line(f"if ({test}) __builtin_prefetch({self.address(buffer, index)} + {distance}, {write}, 2);")

    def _prefetch_along(self, sweep: Pass, kept: dict[Expr, int]) -> None:
        """Memory would idle while a row is worked on in the cache, so the busiest later pass fetches the next row."""
        kernel = self.kernel

        def work(each: Pass) -> int:
            reused = {value for value, first in kept.items() if first < kernel.passes.index(each)}
            return _cost([value for value in self._computed_in(each, reused) if value not in reused])

        alike = [each for each in kernel.passes if each.columns == sweep.columns]
        if len(alike) == 1 or not kernel.rows or self.sizes.typical(ir.extent(sweep.columns)) > _LONGEST_KEPT_ROW // 2:
            self._prefetch([*loads(self._computed_in(sweep)), *sweep.stores], None)
        elif sweep is max(alike[1:], key=work):
            self._prefetch([*loads(kernel.roots), *kernel.all_stores], kernel.rows[-1])

    def _along(self, kept: dict[Expr, int], arrays: dict[Expr, str]) -> None:
        """One row, with the lanes on its columns."""
        for number, sweep in enumerate(self.kernel.passes):
            self.hoist(sweep.roots, sweep.columns)
            totals = {reduction: self.names.new("running") for reduction in sweep.reductions}
            for reduction, name in totals.items():
                self.line("{0} {2}{1};".format(*self._accumulator(reduction), name))
            earlier = {value for value, first in kept.items() if first < number}
            in_arrays = [value for value in self._computed_in(sweep, earlier) if value in earlier or kept.get(value) == number]
            if in_arrays:
                self.line("slot = 0;")
            *outer, inner = sweep.columns
            with ExitStack() as loops:
                for axis in outer:
                    loops.enter_context(self.block(f"{self._loop(axis)} {{"))
                self.hoist(sweep.roots if not earlier else (), [inner])
                loops.enter_context(self._vectors(inner, f"0, {self.size(inner.size)}"))
                self._prefetch_along(sweep, kept)
                for value in in_arrays:
                    if value in earlier:
                        self.known[value] = f"{arrays[value]}[slot]"
                    else:
                        self.line(f"{arrays[value]}[slot] = {self.variable(value)};")
                for reduction, name in totals.items():
                    self.line(f"{name}.add({self.value(reduction.body).source}, n);")
                for store in sweep.stores:
                    self._store(store)
                if in_arrays:
                    self.line("slot++;")
            for reduction, name in totals.items():
                self.known[reduction] = self.name_for(reduction)
                self.declare(self.known[reduction], reduction.kind, f"{name}.whole()")
        for store in self.kernel.stores:
            self._store(store)

    @contextmanager
    def _tile(self, roots: Sequence[Expr]) -> Iterator[None]:
        axis = self.kernel.rows[-1]
        self.hoist(roots, [axis])
        with self._vectors(axis, "tile, end"):
            if self.kernel.passes:
                self.line(f"int v = ({self.axis_names[axis]} - tile) / W;")
            yield

    def _across(self) -> None:
        """A tile of neighbouring rows, with the lanes on the rows. What outlives a loop over the tile is an array."""
        kernel, lanes = self.kernel, self.kernel.rows[-1]
        size = self.size(lanes.size)
        self.line(f"long long end = tile + {self._tile_size} < {size} ? tile + {self._tile_size} : {size};")
        for sweep in kernel.passes:
            totals = {reduction: self.names.new("running") for reduction in sweep.reductions}
            per_row = [value for value in self.invariants(sweep.roots, sweep.columns) if lanes in value.axes]
            arrays = {value: self.name_for(value) for value in per_row}
            for value, name in arrays.items():
                self.line(f"{_VECTORS[value.kind]} {name}[ROWS / W];")
            for reduction, name in totals.items():
                self.line(f"{self._accumulator(reduction)[0]} {name}[ROWS / W];")
            with self._tile(per_row):
                for value, name in arrays.items():
                    self.line(f"{name}[v] = {self.value(value).source};")
                for reduction, name in totals.items():
                    self.line(f"{name}[v] = {self._accumulator(reduction)[1]};")
            self.known.update({value: f"{name}[v]" for value, name in arrays.items()})
            with ExitStack() as loops:
                for axis in sweep.columns:
                    loops.enter_context(self.block(f"{self._loop(axis)} {{"))
                loops.enter_context(self._tile(sweep.roots))
                self._prefetch([*loads(self._computed_in(sweep)), *sweep.stores], sweep.columns[-1])
                for reduction, name in totals.items():
                    self.line(f"{name}[v].add({self.value(reduction.body).source});")
                for store in sweep.stores:
                    self._store(store)
            self.known.update({reduction: f"{name}[v].by_lane()" for reduction, name in totals.items()})
        if kernel.stores:
            with self._tile([store.value for store in kernel.stores]):
                if not kernel.passes:
                    ahead = kernel.rows[-2] if kernel.transposes else None
                    self._prefetch([*loads(kernel.roots), *kernel.stores], ahead)
                for store in kernel.stores:
                    self._store(store)

    @property
    def _tile_size(self) -> str:
        return "ROWS" if self.kernel.passes else "STRIP" if self.kernel.transposes else "TILE"

    def _body(self) -> None:
        kernel = self.kernel
        kept = {} if kernel.across else self._worth_keeping()
        arrays = {value: self.names.new("kept") for value in kept}
        for value, name in arrays.items():
            *outer, inner = kernel.passes[kept[value]].columns
            length = times(self.size(ir.extent(outer)), f"({self.size(inner.size)} / W + 1)")
            self.line(f"auto {name} = new {_VECTORS[value.kind]}[{length}];")
        if arrays:
            self.line("long long slot;")
        loops = [self._loop(axis) for axis in kernel.rows]
        if kernel.across:
            loops[-1] = f"for (long long tile = 0; tile < {self.size(kernel.rows[-1].size)}; tile += {self._tile_size})"
        if kernel.transposes:  # down a narrow strip, so that each line of the crossing tensor is used up while cached
            loops[-2:] = loops[-1], loops[-2]
        if loops:
            self.line(f"#pragma omp for schedule(static) nowait{f' collapse({len(loops)})' * (len(loops) > 1)}")
        for loop in loops[:-1]:
            self.line(loop)
        with self.block(f"{loops[-1]} {{") if loops else ExitStack():
            self._across() if kernel.across else self._along(kept, arrays)
        for name in arrays.values():
            self.line(f"delete[] {name};")
        if any("store_result" in line for line in self.lines):
            self.line("finish_stores();")

    def emit(self) -> Emitted:
        kernel = self.kernel
        with self.block("{") if kernel.rows else ExitStack():
            self._body()
        if kernel.rows:
            work = ir.extent(kernel.rows) * max(map(ir.extent, self.column_sets), key=self.sizes.typical, default=1)
            # Shared parameters would be read from memory again after every store.
            own = ", ".join([*self.pointers.values(), *self.scalars.values()])
            enough = f"{self.size(work.expand(), 'elements')} >= PARALLEL_FROM"
            self.lines.insert(0, f"  #pragma omp parallel if ({enough}) firstprivate({own})")
        parameters = [
            f"{'const ' * (buffer in kernel.reads)}{_ELEMENTS[buffer.dtype]}* __restrict {name}"
            for buffer, name in self.pointers.items()
        ]
        parameters += [f"{_ELEMENTS[ir.DTYPES[kind]]} {name}" for (_, kind), name in self.scalars.items()]
        function = "\n".join([*wrapped(f'extern "C" void {self.name}(', parameters, ") {"), *self.lines, "}"])
        source = with_helpers(_HELPERS, function)
        tune = {name: options for name, options in _TUNE.items() if re.search(rf"\b{name}\b", source)}
        definition = f'{self.name.upper()} = r"""\n{source}\n"""\n'
        definition += f'{self.name} = cpp_kernel({self.name.upper()}, "{self.name}", defines=CONSTANTS)'
        imports = ("from autokernel.runtime import cpp_kernel",)
        return Emitted(definition, wrapped(f"{self.name}(", self.arguments(), ")"), tune, imports)


_TUNE = {
    "PARALLEL_FROM": [16384, 4096, 65536, 262144],
    "TILE": [4096, 1024, 16384],
    "STRIP": [64, 16, 32, 128],
    "ROWS": [256, 64, 1024],
    "PREFETCH": [1, 0],
    "AHEAD": [1024, 256, 4096],
    "STREAM": [0, 1],
}
