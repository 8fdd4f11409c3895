import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
def test_the_wheel_is_whole_and_runs_outside_the_checkout(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT], check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site-packages")
    package = tmp_path / "site-packages/autokernel"
    for folder, copy in (
        (ROOT / "autokernel", package),
        (ROOT / "tasks", package / "tasks"),
        (ROOT / "baselines", package / "baselines"),
    ):
        files = [file for file in folder.rglob("*") if file.is_file() and "__pycache__" not in file.parts]
        assert [file for file in files if not (copy / file.relative_to(folder)).is_file()] == []

    def python(*arguments):
        environment = {**os.environ, "PYTHONPATH": str(package.parent)}
        return subprocess.check_output([sys.executable, *arguments], cwd=tmp_path, env=environment, text=True)

    assert python("-c", "from autokernel.bundled import TASKS; print(TASKS)").strip() == str(package / "tasks")
    arguments = ["optimize", package / "tasks/models/bert.py", "--target", "t4", "--max-attempts", "1", "--json"]
    assert [kernel["evidence"] for kernel in json.loads(python("-m", "autokernel", *arguments))["kernels"]] == [
        "emulated"
    ]
