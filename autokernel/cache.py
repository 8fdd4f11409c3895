"""Where things are kept from run to run. `runtime.py` is copied into exports, so it has the same rule of its own."""

import os
from pathlib import Path


def cache_folder(name: str) -> Path:
    return Path(os.environ.get("AUTOKERNEL_CACHE") or "~/.cache/autokernel").expanduser().absolute() / name
