"""A worker's environment variables and build caches."""

from __future__ import annotations

import os
import site
from pathlib import Path

from autokernel.cache import cache_folder
from autokernel.harness.sandbox import paths

_INHERITED = """
    PATH LD_LIBRARY_PATH CC CXX CPATH CPLUS_INCLUDE_PATH LIBRARY_PATH OMP_NUM_THREADS MKL_NUM_THREADS
    CUDA_HOME CUDA_PATH CUDA_VISIBLE_DEVICES CUDA_DEVICE_ORDER TORCH_CUDA_ARCH_LIST TRITON_PTXAS_PATH
    TRITON_LIBCUDA_PATH ROCM_PATH HIP_VISIBLE_DEVICES ROCR_VISIBLE_DEVICES HSA_OVERRIDE_GFX_VERSION PYTHONHOME
    ATEN_CPU_CAPABILITY
"""
_USER = "autokernel"
_INDUCTOR = (
    f"torchinductor_{_USER}"  # Inductor keeps precompiled headers under this name in TMPDIR, whatever it is told
)
MODULES = ".modules"  # the folder in scratch that ends the worker's `sys.path`

_FIXED = {
    # Freed memory stays with the process. Otherwise page faults move an op's time tenfold from process to process.
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_MMAP_THRESHOLD_": str(1 << 40),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 40),
    "OMP_WAIT_POLICY": "PASSIVE",  # idle threads that spin would slow the worker whose turn it is
    "LANG": "C.UTF-8",
    "USER": _USER,
    "PYTHONUNBUFFERED": "1",
}
CONFINED_ON_A_GPU = {"TORCHINDUCTOR_COMPILE_THREADS": "1"}  # its pool of Triton compilers needs /dev/shm


def for_server(folder: Path) -> dict[str, str]:
    inherited = {name: os.environ[name] for name in _INHERITED.split() if name in os.environ}
    user_packages = site.getuserbase()  # where `pip install --user` puts them, which Python would derive from HOME
    return {**inherited, **_FIXED, "HOME": str(folder), "TMPDIR": str(folder), "PYTHONUSERBASE": user_packages}


def for_worker(scratch: Path, caches: Path) -> dict[str, str]:
    folders = {
        "HOME": scratch,
        "TMPDIR": scratch,
        "XDG_CACHE_HOME": caches / ".cache",
        "AUTOKERNEL_CACHE": caches / "autokernel",
        "TORCHINDUCTOR_CACHE_DIR": caches / _INDUCTOR,
        "TORCH_EXTENSIONS_DIR": caches / "extensions",
        "TRITON_CACHE_DIR": caches / "triton",
        "CUPY_CACHE_DIR": caches / "cupy",
        "CUDA_CACHE_PATH": caches / "cuda",
    }
    search_path = os.pathsep.join(map(str, [*paths.search_path(), scratch / MODULES]))  # for Pythons that it starts
    return {name: str(folder) for name, folder in folders.items()} | {"PYTHONPATH": search_path}


def trusted_caches() -> Path:
    """The build caches that last from run to run. Only trusted workers write to them."""
    return cache_folder("workers")


def share_trusted(scratch: Path) -> Path:
    """Sets up a trusted worker's scratch folder, and returns where its caches are."""
    caches = trusted_caches()
    (caches / _INDUCTOR).mkdir(parents=True, exist_ok=True)
    (scratch / _INDUCTOR).symlink_to(caches / _INDUCTOR)
    return caches


def borrow_trusted(scratch: Path) -> Path:
    """Fills a private Inductor cache with links to the trusted one's files, and returns the folder to make readable.

    Inductor writes by renaming, which replaces a link and leaves the original alone.
    """
    source = trusted_caches() / _INDUCTOR
    for folder, subfolders, files in os.walk(source):
        subfolders[:] = [name for name in subfolders if name != "locks"]
        private = scratch / _INDUCTOR / os.path.relpath(folder, source)
        private.mkdir()
        for name in files:
            os.symlink(f"{folder}/{name}", f"{private}/{name}")
    return source
