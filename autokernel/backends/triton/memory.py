"""The memory that an emulated launch can reach: checked, counted, and undoable.

Each tensor's storage gets an address range of its own, far from the others, so no overrun lands in a neighbour.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from autokernel.errors import CannotEmulate

SPACING = 44  # bits of address for each storage, which starts in the middle of them


class BadAccess(Exception):
    """`lane` counts through the flattened addresses that were accessed."""

    def __init__(self, lane: int, what: str) -> None:
        self.lane = lane
        self.what = what


@dataclass(frozen=True)
class _Storage:
    name: str
    real: int  # its address in this process
    base: int  # its address as the kernel sees it
    bytes: np.ndarray
    element_size: int


class Memory:
    def __init__(self, tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
        self.storages: list[_Storage] = []
        self.bytes_read = 0
        self.bytes_written = 0
        self.polls = 0  # atomic and volatile reads
        self.changes = 0  # stores, and atomics that changed a value
        self._undo: list[tuple[np.ndarray, np.ndarray, np.ndarray]] | None = None
        self._by_identity: dict[int, _Storage] = {}
        for name, tensor in tensors:
            storage = tensor.untyped_storage()
            if not tensor.is_cpu:
                raise CannotEmulate(f"`{name}` is on {tensor.device}, and emulation needs CPU tensors.")
            if storage._cdata not in self._by_identity:
                real, size = storage.data_ptr(), storage.nbytes()
                content = np.frombuffer((ctypes.c_char * size).from_address(real), np.uint8)
                base = (2 * len(self.storages) + 3 << SPACING - 1) + real % 16
                self.storages.append(_Storage(name, real, base, content, tensor.element_size()))
                self._by_identity[storage._cdata] = self.storages[-1]

    def address(self, argument: Any) -> int:
        """Where the kernel sees a tensor, or a tensor that Triton has given another type."""
        tensor = argument if isinstance(argument, torch.Tensor) else argument.base
        base = self._by_identity[tensor.untyped_storage()._cdata].base
        return base + int(tensor.storage_offset()) * tensor.element_size()

    def adopt(self, addresses: np.ndarray) -> np.ndarray:
        """Pointers made from integers: the kernel's own addresses, or the host's `data_ptr()`."""
        adopted = addresses.astype(np.int64)
        for storage in self.storages:
            inside = (addresses >= storage.real) & (addresses <= storage.real + len(storage.bytes))
            adopted[inside] += storage.base - storage.real
        if ((adopted != 0) & (np.abs(adopted[..., None] - [s.base for s in self.storages]) > 1 << 32).all(-1)).any():
            raise CannotEmulate("follows a pointer to memory that is not among its arguments.")
        return adopted

    @contextmanager
    def transaction(self, undoable: bool) -> Iterator[None]:
        """If the block does not finish, take back its writes and its counts."""
        self._undo, counts = [] if undoable else None, (self.bytes_read, self.bytes_written)
        try:
            yield
        except BaseException:
            for array, index, before in reversed(self._undo or []):
                array[index] = before
            self.bytes_read, self.bytes_written = counts
            raise

    def load(self, addresses: np.ndarray, dtype: np.dtype) -> np.ndarray:
        """Addresses are flat here and below."""
        values = np.empty(len(addresses), dtype)
        for lanes, array, index in self._locate(addresses, dtype):
            values[lanes] = array.take(index).view(dtype)
        return values

    def store(self, addresses: np.ndarray, values: np.ndarray) -> None:
        self.changes += 1
        for lanes, array, index in self._locate(addresses, values.dtype):
            self._write(array, index, values[lanes])

    def update(
        self, addresses: np.ndarray, dtype: np.dtype, function: Callable[[np.ndarray, np.ndarray], np.ndarray]
    ) -> np.ndarray:
        """Set each address in turn to `function(old values, their lanes)`, and return the old values."""
        self.polls += 1
        found = np.empty(len(addresses), dtype)
        for lanes, array, index in self._locate(addresses, dtype):
            numbers = np.arange(len(addresses))[lanes]
            for turn in _turns(index):
                found[numbers[turn]] = before = array[index[turn]].view(dtype)
                after = function(before, numbers[turn])
                self.changes += bool((after != before).any())
                self._write(array, index[turn], after)
        return found

    def _write(self, array: np.ndarray, index: np.ndarray, values: np.ndarray) -> None:
        if self._undo is not None:
            self._undo.append((array, index, array.take(index)))
        array[index] = values.view(array.dtype)

    def _locate(self, addresses: np.ndarray, dtype: np.dtype) -> Iterator[tuple[Any, np.ndarray, np.ndarray]]:
        """For each storage that is touched: the lanes that touch it, its elements, and their index into those."""
        if not len(addresses):
            return
        low, high, size = int(addresses.min()), int(addresses.max()), dtype.itemsize
        first, last = low >> SPACING, high >> SPACING
        for number in [first] if first == last else np.unique(addresses >> SPACING):
            lanes = slice(None) if first == last else np.flatnonzero(addresses >> SPACING == number)
            numbers = range(len(addresses)) if first == last else lanes
            if not 1 <= number <= len(self.storages):
                raise BadAccess(numbers[0], "an address that belongs to no argument")  # type: ignore[index]
            storage = self.storages[number - 1]
            offsets = addresses[lanes] - storage.base
            count = len(storage.bytes) // size
            if low < storage.base or high >= storage.base + count * size:
                outside = np.flatnonzero((offsets < 0) | (offsets >= count * size))
                if len(outside):
                    element = offsets[outside[0]] // size
                    what = f"element {element} of `{storage.name}`, whose storage has {count}: out of bounds"
                    raise BadAccess(numbers[outside[0]], what)  # type: ignore[index]
            if size != storage.element_size and len(odd := np.flatnonzero(offsets % size)):
                raise BadAccess(numbers[odd[0]], f"`{storage.name}` at a misaligned address")  # type: ignore[index]
            offsets >>= size.bit_length() - 1
            yield lanes, storage.bytes[: count * size].view(f"u{size}"), offsets


def _turns(index: np.ndarray) -> list[np.ndarray]:
    """Split lanes into the fewest turns in which no element is touched twice."""
    order = np.argsort(index, kind="stable")
    earlier = np.arange(len(index)) - np.searchsorted(index[order], index[order])
    return np.split(order[np.argsort(earlier, kind="stable")], np.cumsum(np.bincount(earlier))[:-1])
