"""Writes and reads a library's folder."""

from __future__ import annotations

import json
import re
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Annotated

from pydantic import Field, ValidationError

from autokernel import runtime
from autokernel.errors import InputError, LibraryError, MachineError
from autokernel.graphs.load import read_source
from autokernel.records import Backend, Evidence, Precision, Record, Speedup, Target, Task, Winner, digest

FORMAT = 1
MANIFEST = "autokernel.json"
# In the folder a kernel imports the copy of the runtime beside it, so that it also runs without autokernel.
_INSTALLED_RUNTIME, _COPIED_RUNTIME = "from autokernel.runtime import", "from .runtime import"
_RESTORE = "Restore it from version control, or write it again with `autokernel export RUN`."


class KernelEntry(Record):
    """The kernel in `kernels/NAME.py`, which solves `tasks/NAME.py`."""

    name: Annotated[str, Field(pattern=r"^\w+$")]
    backend: Backend
    proposer: str
    evidence: Evidence
    exact_shapes_only: bool
    time_ms: float | None
    speedup: Speedup


class Manifest(Record):
    format: int = FORMAT
    model: str
    target: Target
    precision: Precision = Precision.DEFAULT
    compile_mode: str = "default"  # the torch.compile mode in which the model was measured
    speedup: Speedup = Speedup()  # of the whole model
    versions: dict[str, str] = Field(default_factory=dict)
    kernels: tuple[KernelEntry, ...] = ()
    files: dict[str, str] = Field(default_factory=dict)  # the SHA-256 of each, with newlines as \n


@dataclass(frozen=True)
class Kernel:
    entry: KernelEntry
    task: Task
    path: Path
    source: str  # as it stands in the folder

    @property
    def candidate_source(self) -> str:
        return self.source.replace(_COPIED_RUNTIME, _INSTALLED_RUNTIME)


@dataclass(frozen=True)
class Library:
    path: Path
    manifest: Manifest
    kernels: list[Kernel]


def kernel_name(task: Task) -> str:
    return re.sub(r"\W", "_", task.name, flags=re.ASCII)


def check_destination(path: Path) -> None:
    """Refuse a place where writing a library would fail, or would overwrite something else."""
    if path.exists() and not (path.is_dir() and ((path / MANIFEST).is_file() or not any(path.iterdir()))):
        raise InputError(f"{path} exists and is not a kernel library.", "Give --out a new or empty folder.")
    try:
        with tempfile.TemporaryDirectory(dir=next(each for each in (path, *path.absolute().parents) if each.exists())):
            pass
    except OSError as failure:
        raise InputError(f"Cannot write to {path}: {failure.strerror}.", "Give --out another folder.") from None


def write_library(path: Path, manifest: Manifest, winners: Sequence[Winner]) -> Library:
    """Write the winners to `path`. Of an earlier library there, only the files that it listed are replaced."""
    check_destination(path)
    files = {"kernels/__init__.py": "", "kernels/runtime.py": read_source(Path(runtime.__file__))}
    entries = []
    for winner in winners:
        name, verdict = kernel_name(winner.task), winner.verdict
        assert verdict.evidence is not None
        files[f"tasks/{name}.py"] = winner.task.source
        files[f"kernels/{name}.py"] = winner.candidate.source.replace(_INSTALLED_RUNTIME, _COPIED_RUNTIME)
        entries.append(
            KernelEntry(
                name=name,
                backend=winner.candidate.backend,
                proposer=winner.candidate.proposer.partition("@")[0].partition(" ")[0],  # no URL or command line
                evidence=verdict.evidence,
                exact_shapes_only=verdict.exact_shapes_only,
                time_ms=verdict.time_ms,
                speedup=verdict.speedup,
            )
        )
    files = {name: text.replace("\r\n", "\n") for name, text in files.items()}
    filled = {
        "kernels": tuple(entries),
        "files": {name: digest(text) for name, text in files.items()},
        "versions": _versions(),
    }
    files[MANIFEST] = manifest.model_copy(update=filled).model_dump_json(indent=2) + "\n"
    try:
        _replace(path, files)
    except OSError as failure:
        fix = "Free some space, then run `autokernel export RUN`."
        raise MachineError(f"Cannot write the library to {path}: {failure.strerror}.", fix) from None
    return read_library(path)


def _replace(path: Path, files: dict[str, str]) -> None:
    """Write everything aside first, so that a full disk leaves the earlier library whole."""
    path.mkdir(parents=True, exist_ok=True)
    try:
        stale = set(_read_manifest(path).files) - set(files)
    except LibraryError:
        stale = set()
    with tempfile.TemporaryDirectory(dir=path) as aside:
        for index, text in enumerate(files.values()):
            Path(aside, str(index)).write_text(text, encoding="utf-8")
        for index, name in enumerate(files):
            (path / name).parent.mkdir(exist_ok=True)
            shutil.move(Path(aside, str(index)), path / name)
    for name in stale:
        if re.fullmatch(r"(kernels|tasks)/\w+\.py", name):
            (path / name).unlink(missing_ok=True)


def _versions() -> dict[str, str]:
    found = {}
    for package in ("autokernel", "torch", "triton"):
        try:
            found[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            continue
    return found


def _read_manifest(path: Path) -> Manifest:
    try:
        fields = json.loads((path / MANIFEST).read_bytes())
        if isinstance(fields, dict) and isinstance(fields.get("format"), int) and fields["format"] > FORMAT:
            raise LibraryError(
                f"{path} has format {fields['format']}; this release reads {FORMAT}.", "Upgrade autokernel."
            )
        return Manifest.model_validate(fields)
    except OSError as failure:
        fix = "Give the folder that `autokernel optimize` printed as its library."
        raise LibraryError(f"{path} is not a kernel library: {MANIFEST}: {failure.strerror}.", fix) from None
    except ValidationError as failure:
        first = failure.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise LibraryError(f"{path / MANIFEST} is damaged: {place}: {first['msg']}.", _RESTORE) from None
    except ValueError as failure:
        raise LibraryError(f"{path / MANIFEST} is not JSON: {failure}.", _RESTORE) from None


def read_library(path: str | Path) -> Library:
    """Read a library, and check that each file is the one that was verified. Runs none of its code."""
    path = Path(path).absolute()
    manifest = _read_manifest(path)

    def read(name: str) -> str:
        if not (path / name).is_file():
            raise LibraryError(f"The library {path} lacks {name}.", _RESTORE)
        text = read_source(path / name, LibraryError)
        if digest(text) != manifest.files.get(name):
            raise LibraryError(f"{path / name} has changed since it was verified.", _RESTORE)
        return text

    read("kernels/runtime.py")
    kernels = [
        Kernel(
            entry,
            Task(name=entry.name, source=read(f"tasks/{entry.name}.py")),
            path / f"kernels/{entry.name}.py",
            read(f"kernels/{entry.name}.py"),
        )
        for entry in manifest.kernels
    ]
    return Library(path, manifest, kernels)
