"""Packs a model for a sandboxed worker, which can read installed packages but none of the user's files."""

from __future__ import annotations

import io
import os
import pickle
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle
import torch

from autokernel.errors import NotConfirmed
from autokernel.graphs.load import describe, is_installed

_SECRET_NAME = re.compile("KEY|TOKEN|SECRET|PASSWORD|CREDENTIAL", re.IGNORECASE)


class _Pickler(cloudpickle.Pickler):
    """Leaves out the environment's secrets, which a module of settings that the model reads may hold too."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.secrets = [text for name, text in os.environ.items() if _SECRET_NAME.search(name) and len(text) >= 12]

    def persistent_id(self, thing: object) -> str | None:
        return "secret" if isinstance(thing, str) and any(secret in thing for secret in self.secrets) else None


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, device: str | None) -> None:
        super().__init__(file)
        self.device = device

    def find_class(self, module: str, name: str) -> Any:
        if self.device and (module, name) == ("torch.storage", "_load_from_bytes"):
            return lambda data: torch.load(io.BytesIO(data), self.device, weights_only=False)
        return super().find_class(module, name)

    def persistent_load(self, _: object) -> str:
        return ""


def pack(thing: object) -> bytes:
    """Pickle `thing`, with the user's own classes and functions by value, so that their files need not run again."""
    buffer = io.BytesIO()
    pickler = _Pickler(buffer)
    try:
        with _by_value():
            pickler.dump(thing)
            pickler.dump(list(pickler.globals_ref.values()))
    except Exception as failure:  # a `__getstate__` of the user's can raise anything
        raise NotConfirmed(f"the model cannot be pickled for the sandbox ({describe(failure)})") from failure
    return buffer.getvalue()


def unpack(packed: bytes, device: str | None = None) -> Any:
    """With a `device`, every tensor is put there, also those that a function has closed over."""
    unpickler = _Unpickler(io.BytesIO(packed), device)
    thing = unpickler.load()
    for namespace in unpickler.load():  # Dynamo finds a function's globals by importing its module
        if name := namespace.get("__name__"):
            vars(sys.modules.setdefault(name, ModuleType(name))).update(namespace)
    return thing


@contextmanager
def _by_value() -> Iterator[None]:
    registered = cloudpickle.list_registry_pickle_by_value()
    own = [module for name, module in list(sys.modules.items()) if name not in registered and _is_users(name, module)]
    for module in own:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in own:
            cloudpickle.unregister_pickle_by_value(module)


def _is_users(name: str, module: object) -> bool:
    namespace = vars(module) if type(module) is ModuleType else {}
    file = namespace.get("__file__")
    if namespace.get("__name__") != name or not isinstance(file, str) or Path(file).suffix != ".py":
        return False
    return name.startswith("_autokernel_file_") or not is_installed(file)
