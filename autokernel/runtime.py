"""Builds, caches and launches kernels given as source text: `cpp_kernel` for the CPU, `cuda_kernel` for a GPU.

This file is copied into every exported library, so it imports nothing from autokernel.
"""

from __future__ import annotations

import ctypes
import functools
import hashlib
import operator
import os
import platform
import re
import shutil
import struct
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

Launcher = Callable[..., None]
Defines = Mapping[str, object]


class BuildError(RuntimeError):
    """A kernel's source does not build. The message holds the compiler's own, with its lines."""


class MissingToolError(RuntimeError):
    """This machine lacks the compiler or the package that a kernel needs."""


def cpp_kernel(source: str, name: str, *, defines: Defines | None = None, flags: Sequence[str] = ()) -> Launcher:
    """Return `launch(*args)` for the C++ function `name`, which is built at the first call.

    Pointer parameters take CPU tensors or None; the others take ints and floats. `#pragma omp` uses torch's threads.
    """

    def first_call(*args: Any) -> None:
        nonlocal call
        call = _bind_cpp(source, name, [*_define_flags(defines), *flags])
        call(*args)

    call: Launcher = first_call
    return lambda *args: call(*args)


def cuda_kernel(source: str, name: str, *, defines: Defines | None = None, flags: Sequence[str] = ()) -> Launcher:
    """Return `launch(grid, block, *args, shared=0)` for the `__global__` function `name`, built at the first call.

    It runs on torch's current stream. Pointer parameters take CUDA tensors or None; ints and floats are converted
    to the parameters' types. `shared` is the dynamic shared memory in bytes, and may exceed 48 KB.
    """

    def first_call(*args: Any) -> None:
        nonlocal call
        call = _bind_cuda(source, name, defines or {}, flags)
        call(*args)

    call: Launcher = first_call
    return lambda grid, block, *args, shared=0: call(grid, block, args, shared)


def torch_stream() -> Any:
    """A context in which CuPy's own launches go to torch's current stream, as CUDA graph capture needs."""
    import cupy

    stream = torch.cuda.current_stream()
    if hasattr(cupy.cuda.Stream, "from_external"):
        return cupy.cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, stream.cuda_stream)))
    return cupy.cuda.ExternalStream(stream.cuda_stream)  # before CuPy 14


# Building


def build_library(source: str, name: str, flags: Sequence[str]) -> Path:
    """Compile C++ to a shared library, or find it in the cache. Safe when several processes build at once."""
    compiler = shutil.which(os.environ.get("CXX") or "g++") or shutil.which("c++")
    if compiler is None:
        raise MissingToolError("No C++ compiler was found. Install g++, or set CXX to a compiler's path.")
    stat = os.stat(compiler)
    key = repr((source, list(flags), os.path.realpath(compiler), stat.st_size, stat.st_mtime_ns, _processor()))
    stem = re.sub(r"\W+", "_", name)[:60]
    library = _cache_folder() / f"{stem}-{hashlib.sha256(key.encode()).hexdigest()[:32]}.so"
    if library.exists():
        return library
    with tempfile.TemporaryDirectory(dir=library.parent) as folder:
        Path(folder, f"{stem}.cpp").write_text(source, encoding="utf-8")
        command = [compiler, "-shared", "-fPIC", "-pipe", f"{stem}.cpp", *flags, "-o", "built.so"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise BuildError(f"{name} does not compile:\n{done.stderr.strip()[:4000]}")
        with open(Path(folder, "built.so"), "rb") as built:
            os.fsync(built.fileno())
        os.replace(built.name, library)
    return library


def _cache_folder() -> Path:
    folder = Path(os.environ.get("AUTOKERNEL_CACHE") or "~/.cache/autokernel").expanduser().absolute() / "kernels"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise MissingToolError(f"Cannot create {folder}: {error}. Set AUTOKERNEL_CACHE to another folder.") from error
    return folder


@functools.cache
def _processor() -> str:
    """What `-march=native` depends on. Machines that share a home folder must not share binaries."""
    info = Path("/proc/cpuinfo")
    first = info.read_text().split("\n\n")[0] if os.access(info, os.R_OK) else ""
    fields = re.findall(r"^(?:model name|flags|Features|CPU part)\s*:.*", first, re.MULTILINE)
    return " ".join([platform.machine(), *(fields or [platform.node()])])


def _define_flags(defines: Defines | None) -> list[str]:
    return [f"-D{key}={int(value) if isinstance(value, bool) else value}" for key, value in (defines or {}).items()]


# Arguments. A parameter's type is written as its `struct` format letter, after a "*" if it is a pointer.

_ALL_DTYPES = frozenset(value for value in vars(torch).values() if isinstance(value, torch.dtype))
_FLOAT_DTYPES = {
    "e": {torch.float16},
    "E": {torch.bfloat16},
    "f": {torch.float32, torch.complex64},
    "d": {torch.float64, torch.complex128},
}


def accepted_dtypes(letter: str) -> frozenset[torch.dtype]:
    """The tensors that a pointer to this type may address. Unsigned and 16-bit integers also carry raw bits."""
    if letter in _FLOAT_DTYPES:
        return frozenset(_FLOAT_DTYPES[letter])
    if letter in "hHiIqQ":
        sized = {dtype for dtype in _ALL_DTYPES if dtype.itemsize == struct.calcsize(letter)}
        return frozenset(dtype for dtype in sized if letter in "hHIQ" or not dtype.is_floating_point)
    return _ALL_DTYPES


def _wrong_count(name: str, expected: int, given: int) -> TypeError:
    return TypeError(f"{name} takes {expected} arguments, but was given {given}")


def _wrong_tensor(name: str, index: int, tensor: torch.Tensor, dtypes: frozenset[torch.dtype], place: str) -> TypeError:
    if tensor.dtype in dtypes:
        return TypeError(f"Argument {index + 1} of {name} must be on {place}, but is on {tensor.device}")
    names = " or ".join(sorted(map(str, dtypes)))
    return TypeError(f"Argument {index + 1} of {name} points to {names}, but the tensor is {tensor.dtype}")


# C++

# The compiler itself reports the parameter types, so typedefs and macros need no parsing. Arguments travel in one
# packed buffer, because ctypes charges for each argument and lets ints overflow silently.
_CPP_ENTRY = r"""
#include <omp.h>
#include <type_traits>
namespace ak_entry {
template <class ak_T> constexpr char ak_letter() {
  if constexpr (std::is_same_v<ak_T, bool>) return '?';
  else if constexpr (std::is_same_v<ak_T, float>) return 'f';
  else if constexpr (std::is_same_v<ak_T, double>) return 'd';
  else if constexpr (!std::is_integral_v<ak_T>) return 'x';
  else return (std::is_signed_v<ak_T> ? " bh i   q" : " BH I   Q")[sizeof(ak_T)];
}
template <class ak_R, class... ak_T> const char* ak_types(ak_R (*)(ak_T...)) {
  static char ak_text[3 * sizeof...(ak_T) + 1];
  char* ak_at = ak_text;
  ((*ak_at++ = std::is_pointer_v<ak_T> ? '*' : ' ',
    *ak_at++ = ak_letter<std::remove_cv_t<std::remove_pointer_t<ak_T>>>(), *ak_at++ = ' '), ...);
  return ak_text;
}
template <class ak_T> ak_T ak_take(const char*& ak_at) {
  static_assert(std::is_pointer_v<ak_T> || ak_letter<ak_T>() != 'x', "parameters must be pointers, ints or floats");
  ak_T ak_value;
  __builtin_memcpy(&ak_value, ak_at, sizeof(ak_T));
  ak_at += sizeof(ak_T);
  return ak_value;
}
template <class ak_R, class... ak_T> void ak_call(ak_R (*ak_kernel)(ak_T...), const char* ak_at) {
  struct ak_InOrder { ak_InOrder(ak_R (*ak_f)(ak_T...), ak_T... ak_values) { ak_f(ak_values...); } };
  omp_set_num_threads(ak_take<int>(ak_at));
  ak_InOrder{ak_kernel, ak_take<ak_T>(ak_at)...};
}
}
extern "C" const char* autokernel_types() { return ak_entry::ak_types(KERNEL); }
extern "C" void autokernel_call(const char* ak_at) { ak_entry::ak_call(KERNEL, ak_at); }
"""


def _cpp_flags() -> list[str]:
    native = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
    # Naming torch's own OpenMP library first keeps the compiler's copy, and a second thread pool, out of the process.
    package = Path(torch.__file__).parent
    openmp = [*package.glob("lib/libgomp*.so*"), *package.parent.glob("torch.libs/libgomp*.so*")][:1]
    exact_math = ["-fno-math-errno", "-fno-trapping-math"]  # these change no value, and let loops vectorize
    linking = ["-Wl,--as-needed,--no-undefined,-Bsymbolic", *map(str, openmp)]
    return ["-std=gnu++17", "-O3", native, "-fopenmp", "-fno-strict-aliasing", *exact_math, *linking]


def _bind_cpp(source: str, name: str, flags: Sequence[str]) -> Launcher:
    path = build_library(source + _CPP_ENTRY.replace("KERNEL", name), name, [*_cpp_flags(), *flags])
    library = ctypes.CDLL(str(path))
    types = ctypes.CFUNCTYPE(ctypes.c_char_p)(("autokernel_types", library))().decode().split()
    function = library.autokernel_call
    function.restype, function.__name__ = None, name
    letters = ["Q" if kind[0] == "*" else kind for kind in types]
    pack = struct.Struct("=i" + "".join(letters)).pack
    pointers = [(index, accepted_dtypes(kind[1])) for index, kind in enumerate(types) if kind[0] == "*"]
    count, threads, tensor_type = len(types), torch.get_num_threads, torch.Tensor

    def launch(*args: Any) -> None:
        if len(args) != count:
            raise _wrong_count(name, count, len(args))
        values = list(args)
        for index, dtypes in pointers:
            value = args[index]
            if isinstance(value, tensor_type):
                if value.dtype not in dtypes or not value.is_cpu:
                    raise _wrong_tensor(name, index, value, dtypes, "the CPU")
                values[index] = value.data_ptr()
            elif value is None:
                values[index] = 0
        try:
            packed = pack(threads(), *values)
        except (struct.error, OverflowError) as error:
            given = ", ".join("tensor" if isinstance(value, tensor_type) else repr(value) for value in args)
            raise TypeError(f"The arguments ({given}) do not fit the parameters of {name}: {error}") from None
        function(packed)

    return launch


# CUDA

_CUDA_TYPES = {
    "?": "bool",
    "b": "char|signed char|int8_t",
    "B": "unsigned char|uint8_t",
    "h": "short|int16_t",
    "H": "unsigned short|uint16_t",
    "i": "int|int32_t",
    "I": "unsigned|unsigned int|uint32_t",
    "q": "long|long int|long long|long long int|int64_t|ptrdiff_t",
    "Q": "unsigned long|unsigned long long|unsigned long long int|uint64_t|size_t",
    "e": "half|__half",
    "E": "nv_bfloat16|__nv_bfloat16",
    "f": "float",
    "d": "double",
}
_CUDA_LETTERS = {spelling: letter for letter, spellings in _CUDA_TYPES.items() for spelling in spellings.split("|")}


def cuda_include_folders() -> list[Path]:
    """Where NVIDIA's wheels keep their headers. With them NVRTC needs no system toolkit."""
    patterns = ("cu1[3-9]", "cuda_runtime", "cuda_nvcc", "cuda_cccl")
    roots = [root for entry in sys.path for pattern in patterns for root in Path(entry, "nvidia").glob(pattern)]
    folders = [root / below for root in roots for below in ("include", "include/cccl")]
    return list(dict.fromkeys(folder for folder in folders if folder.is_dir()))


def _cuda_types(source: str, name: str, defines: Defines) -> list[str]:
    """Read a kernel's parameter types from its declaration; "x" is a type that the text alone does not settle."""
    text = re.sub(r"//[^\n]*|/\*.*?\*/", " ", source, flags=re.DOTALL)
    function = re.escape(name.partition("<")[0].rpartition("::")[2])
    declaration = re.search(rf"__global__[^;{{}}]*?\b{function}\s*\(([^()]*)\)", text)
    if declaration is None:
        raise BuildError(f"The source declares no `__global__ void {name}(...)`")
    aliases = [
        *((alias, meaning) for meaning, alias in re.findall(r"\btypedef\s+([^;{]+?)\s+(\w+)\s*;", text)),
        *re.findall(r"\busing\s+(\w+)\s*=\s*([^;]+);", text),
        *re.findall(r"#\s*define\s+(\w+)[ \t]+(.+)", text),
    ]
    meanings = {alias: meaning for alias, meaning in aliases if all(a != alias or m == meaning for a, m in aliases)}
    meanings |= {key: str(value) for key, value in defines.items()}
    types = []
    for parameter in re.split(r",(?![^<>]*>)", declaration[1]):
        if parameter.strip() in ("", "void"):
            continue
        spelling = re.sub(r"(?<=[\s*])\w+\s*$", "", parameter.strip().replace("[]", "* name"))
        for _ in range(4):  # an alias of an alias
            spelling = re.sub(r"\w+", lambda word: meanings.get(word[0], word[0]), spelling)
        words = re.sub(r"\b(const|volatile|__restrict__|__restrict|__grid_constant__|std::)|\*", " ", spelling).split()
        letter = _CUDA_LETTERS.get(" ".join(words), "x") if spelling.count("*") < 2 else "x"
        types.append("*" + letter if "*" in spelling else letter)
    return types


def _bind_cuda(source: str, name: str, defines: Defines, flags: Sequence[str]) -> Launcher:
    try:
        import cupy
        import numpy
    except ImportError as error:
        major = (torch.version.cuda or "13").partition(".")[0]
        raise MissingToolError(f"CUDA kernels launch through CuPy: pip install cupy-cuda{major}x") from error

    types = _cuda_types(source, name, defines)
    options = ("-std=c++17", *(f"-I{folder}" for folder in cuda_include_folders()), *_define_flags(defines), *flags)
    kernel = cupy.RawModule(code=source, options=options, name_expressions=[name]).get_function(name)
    pointers = [(index, accepted_dtypes(kind[1])) for index, kind in enumerate(types) if kind[0] == "*"]
    scalars = [(index, numpy.dtype(kind).type) for index, kind in enumerate(types) if kind in "?bBhHiIqQefd"]
    integers = [index for index, kind in enumerate(types) if kind in "bBhHiIqQ"]
    unsettled = [index for index, kind in enumerate(types) if kind in "xE"]
    shared_limits: dict[int, int] = {}  # by device
    device_of = torch._C.TensorBase.get_device
    if hasattr(cupy, "emulated"):  # autokernel's stand-in: CPU or meta tensors play the GPU's
        current_device, current_stream = (lambda: -1), (lambda device: 0)
    else:
        current_device, current_stream = torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream

    def launch(grid: int | Sequence[int], block: int | Sequence[int], args: Sequence[Any], shared: int) -> None:
        if len(args) != len(types):
            raise _wrong_count(name, len(types), len(args))
        values, device = list(args), current_device()
        for index, dtypes in pointers:
            value = args[index]
            if isinstance(value, torch.Tensor):
                if value.dtype not in dtypes or device_of(value) != device:
                    raise _wrong_tensor(name, index, value, dtypes, "the current GPU")
                values[index] = value.data_ptr()
        for index in integers:
            values[index] = operator.index(args[index])  # numpy would truncate a float
        for index, convert in scalars:
            values[index] = convert(values[index])
        for index in unsettled:
            if not isinstance(args[index], numpy.generic | numpy.ndarray):
                raise TypeError(f"The type of parameter {index + 1} of {name} is unclear: pass a numpy scalar")
        if shared > shared_limits.get(device, 0):  # kernels of one source share the limit, so it only ever rises
            limit = max(shared, kernel.max_dynamic_shared_size_bytes)
            kernel.max_dynamic_shared_size_bytes = shared_limits[device] = limit
        grid = (grid,) if isinstance(grid, int) else tuple(grid)
        block = (block,) if isinstance(block, int) else tuple(block)
        if all(grid):  # an empty tensor gives an empty grid, which CuPy would round up to one block
            kernel(grid, block, values, shared_mem=shared, stream=SimpleNamespace(ptr=current_stream(device)))

    return launch
