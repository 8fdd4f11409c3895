"""The GPU check keeps what it has found, whatever becomes of a step."""

import json
import sys

import pytest

from benchmarks import gpu_check

FINDS = "import sys, time; print('{\"ok\": %s}', file=open(sys.argv[1], 'a'), flush=True); "


@pytest.mark.parametrize(
    ("code", "status"),
    [
        (FINDS % "true", "passed"),
        (FINDS % "false", "failed"),
        (FINDS % "true" + "import a_package_that_is_missing", "failed"),
        (
            FINDS % "true" + "print('{\"ok', end='', file=open(sys.argv[1], 'a'), flush=True); time.sleep(600)",
            "timeout",
        ),
    ],
)
def test_a_step_keeps_its_findings(code, status):
    step = gpu_check.run_step([sys.executable, "-c", code], 2 if status == "timeout" else 60)
    assert (step["status"], len(step["rows"])) == (status, 1)
    assert ("a_package_that_is_missing" in step["log"]) == ("a_package_that_is_missing" in code)


def test_every_step_is_reported_when_time_runs_out(tmp_path):
    assert gpu_check.main(["--out", str(tmp_path / "report.json"), "--seconds", "0.01"]) == 1
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["finished"] and not report["passed"]
    assert {name: step["status"] for name, step in report["steps"].items()} == dict.fromkeys(
        gpu_check.SHARES, "timeout"
    )


def test_an_unwritable_report_is_refused_at_once(tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        gpu_check.main(["--out", str(tmp_path / "missing" / "report.json")])
    assert "cannot write" in capsys.readouterr().err
