"""Runs all that only a GPU can check, in under 9 minutes and with no network, and writes one JSON file.

python -m benchmarks.gpu_check [--out gpu-check.json] [--steps baselines optimize] [--seconds 525]

Each step is a process with a deadline, so a failure, a hang or a missing package costs that step alone. Clocks are
never touched. Without a GPU the same steps run on the CPU as a rehearsal, which says nothing about any GPU.
"""

from __future__ import annotations

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
# Each step's share of the time. What a step leaves unused goes to those after it.
SHARES = {"machine": 30, "tests": 85, "emulator": 75, "baselines": 115, "optimize": 220}
REHEARSAL_FACTOR = 3  # a CPU compiles and runs more slowly
LOG_TAIL = 4000


def run_step(command: Sequence[str], seconds: float) -> dict[str, Any]:
    """Run a step, which appends a JSON line for each finding to the file that is its last argument."""
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        findings, log = Path(folder, "findings"), Path(folder, "log")
        findings.touch()
        with log.open("w") as output:
            process = subprocess.Popen(
                [*command, str(findings)], cwd=ROOT, stdout=output, stderr=output, start_new_session=True
            )
        try:
            status = "failed" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            status = "timeout"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # the step's own group, with whatever it left running
            process.wait()
        rows = [json.loads(line) for line in findings.read_text().split("\n")[:-1]]  # the last may be cut short
        tail = log.read_text(errors="replace")[-LOG_TAIL:]
    if status == "passed" and not all(row["ok"] for row in rows):
        status = "failed"
    return {"status": status, "seconds": round(time.monotonic() - started, 1), "rows": rows, "log": tail}


def write(path: Path, report: dict[str, Any]) -> None:
    partial = path.with_name(f"{path.name}.partial")
    partial.write_text(json.dumps(report, indent=1) + "\n")
    partial.replace(path)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"))
    parser.add_argument("--steps", nargs="+", choices=list(SHARES), default=list(SHARES))
    parser.add_argument("--seconds", type=float, help="for all steps; a rehearsal gets three times the default")
    args = parser.parse_args(argv)
    steps = [name for name in SHARES if name == "machine" or name in args.steps]
    report: dict[str, Any] = {"mode": "unknown", "passed": False, "finished": False, "steps": {}}
    try:
        write(args.out, report)
    except OSError as error:
        parser.error(f"cannot write {args.out}: {error.strerror}. Give --out a file in a folder that exists.")

    started = time.monotonic()
    for index, name in enumerate(steps):
        total = args.seconds or sum(SHARES.values()) * (REHEARSAL_FACTOR if report["mode"] == "rehearsal" else 1)
        left = max(0.0, total - (time.monotonic() - started))
        seconds = left * SHARES[name] / sum(SHARES[later] for later in steps[index:])
        step = run_step([sys.executable, "-m", "benchmarks.gpu_check_steps", name, str(seconds)], seconds)
        if name == "machine" and step["rows"]:
            report["mode"] = "gpu" if step["rows"][0]["gpu"] else "rehearsal"
        report["steps"][name], report["seconds"] = step, round(time.monotonic() - started, 1)
        write(args.out, report)
        good = sum(row["ok"] for row in step["rows"])
        print(f"{name}: {step['status']} in {step['seconds']} s, {good} of {len(step['rows'])} findings ok", flush=True)

    report |= {"finished": True, "passed": all(step["status"] == "passed" for step in report["steps"].values())}
    write(args.out, report)
    print(f"Wrote {args.out}.", "This was a rehearsal: nothing ran on a GPU." * (report["mode"] == "rehearsal"))
    return 0 if report["passed"] else 1


if __name__ == "__main__":
    sys.exit(main())
