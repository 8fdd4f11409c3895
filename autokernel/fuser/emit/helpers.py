"""Picks from a file of C++ helpers just those that a kernel uses."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from importlib import resources


@functools.cache
def _sections(file: str) -> list[tuple[set[str], str]]:
    """Each section starts with `//# NAME...`, the names that it defines, and may use only earlier sections."""
    parts = re.split(r"^//# (.*)\n", resources.files(__package__).joinpath(file).read_text("utf-8"), flags=re.MULTILINE)
    return [(set(names.split()), text.strip()) for names, text in zip(parts[1::2], parts[2::2], strict=True)]


def _words(source: str) -> set[str]:
    return set(re.findall(r"\w+", re.sub(r"//.*", "", source)))


def defined_in(files: Sequence[str]) -> list[str]:
    return [name for file in files for names, _ in _sections(file) for name in names]


def with_helpers(files: Sequence[str], kernel: str) -> str:
    used, chosen = _words(kernel), [kernel]
    for names, text in reversed([section for file in files for section in _sections(file)]):
        if names & used:
            used |= _words(text)
            chosen.append(text)
    return "\n\n".join(reversed(chosen))
