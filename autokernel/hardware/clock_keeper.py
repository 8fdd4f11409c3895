"""Locks a GPU's clock for as long as its parent lives. Run as a script, so it imports nothing of ours.

A lock outlives the process that set it. So a note on disk records it, and each keeper holds a shared lock on that
note: the last keeper to leave restores the clock, and a note that nobody holds was left by a keeper that was killed.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pynvml

SHARE_OF_TOP_CLOCK = 0.75  # under load a GPU cannot hold its top clock within its power limit
STEP_MHZ = 15  # clocks move in steps of at most this
SETTLE_SECONDS = 2.0
_IDLE = 0x01


class NotHeld(Exception):
    """NVML accepted a lock that the GPU does not follow."""


def open_device(uuid: str) -> Any:
    pynvml.nvmlInit()
    try:
        return pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
    except pynvml.NVMLError:
        return pynvml.nvmlDeviceGetHandleByUUID(f"MIG-{uuid}")


def clock_reasons(device: Any) -> int:
    try:
        return int(pynvml.nvmlDeviceGetCurrentClocksEventReasons(device))
    except pynvml.NVMLError:  # its name before driver 535
        return int(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(device))


def _note(uuid: str) -> Path:
    """Not under AUTOKERNEL_CACHE: runs with different caches must see each other's locks."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()  # a restart ends every lock
    return Path.home() / ".cache" / "autokernel" / "clocks" / f"{uuid}.{boot}"


@contextlib.contextmanager
def _turn(note: Path) -> Iterator[None]:
    """Lets one process at a time lock or restore."""
    note.parent.mkdir(parents=True, exist_ok=True)
    with (note.parent / "turn").open("a") as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)
        yield


def locked_mhz(uuid: str) -> int | None:
    try:
        return int(_note(uuid).read_text())
    except (OSError, ValueError):
        return None


def restore_if_unheld(uuid: str) -> None:
    if not (note := _note(uuid)).exists():
        return
    with _turn(note), contextlib.suppress(FileNotFoundError, BlockingIOError), note.open() as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        pynvml.nvmlDeviceResetGpuLockedClocks(open_device(uuid))
        note.unlink()


def _steady_mhz(device: Any) -> int:
    memory_mhz = max(pynvml.nvmlDeviceGetSupportedMemoryClocks(device))
    supported = pynvml.nvmlDeviceGetSupportedGraphicsClocks(device, memory_mhz)
    return int(min(supported, key=lambda mhz: abs(mhz - SHARE_OF_TOP_CLOCK * max(supported))))


def _verify(device: Any, wanted: int) -> None:
    deadline = time.monotonic() + SETTLE_SECONDS
    while abs((mhz := pynvml.nvmlDeviceGetClockInfo(device, pynvml.NVML_CLOCK_SM)) - wanted) > STEP_MHZ:
        if time.monotonic() > deadline:
            if mhz < wanted and clock_reasons(device) & _IDLE:
                return  # some GPUs rest below their lock; each verdict records the clock under load
            raise NotHeld(f"it runs at {mhz} MHz, not the {wanted} MHz asked for")
        time.sleep(0.05)


def _hold(uuid: str) -> None:
    device, note = open_device(uuid), _note(uuid)
    mhz = _steady_mhz(device)
    with contextlib.ExitStack() as holding:
        with _turn(note):
            first = not note.exists()
            file = holding.enter_context(note.open("w"))
            fcntl.flock(file, fcntl.LOCK_SH)
            print(mhz, file=file, flush=True)  # before the lock, so that no lock is ever without its note
            try:
                pynvml.nvmlDeviceSetGpuLockedClocks(device, mhz, mhz)
            except pynvml.NVMLError:
                if first:
                    note.unlink()
                raise
        _verify(device, mhz)
        _say(mhz)
        sys.stdin.readline()


def _say(text: object) -> None:
    with contextlib.suppress(BrokenPipeError):
        os.write(sys.stdout.fileno(), f"{text}\n".encode())


def main(uuid: str) -> None:
    """Says the frequency or why there is none, waits for a line or the end of stdin, and says what failed then."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)  # a scheduler signals the parent too, and its end is our cue
    for step in (_hold, restore_if_unheld):
        try:
            step(uuid)
        except (pynvml.NVMLError, NotHeld, OSError, ValueError) as error:
            _say(error)


if __name__ == "__main__":
    main(sys.argv[1])
