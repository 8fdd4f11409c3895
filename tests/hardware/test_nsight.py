"""Reading the reports of Nsight Compute and compute-sanitizer. The reports here are made up, in the tools' formats."""

import pytest

from autokernel.hardware import nsight

COMPUTE, MEMORY = (nsight.METRICS[name].counter for name in ("compute_percent", "memory_percent"))
PROFILE = f"""==PROF== Connected to process 7 (/usr/bin/python3)
"ID","the candidate prints this
"ID","Kernel Name","Block Size","gpu__time_duration.sum","{COMPUTE}","{MEMORY}","lts__t_sector_hit_rate.pct"
"","","","ns","%","%","%"
"0","long","(256, 1, 1)","3,000","10.00","90.00","n/a"
"1","short","(32, 1, 1)","1,000","50.00","10.00","nan"
==PROF== Disconnected from process 7
"""
FAULT = """========= COMPUTE-SANITIZER
========= Invalid __global__ write of size 4 bytes
=========     at {place}
=========     by thread (3,0,0) in block (1,0,0)
=========     Address 0x7f0000000400 is out of bounds
=========
========= ERROR SUMMARY: 1 error
"""
RACE = """========= COMPUTE-SANITIZER
========= Error: Race reported between Write access at scale+0x50 in k.cu:7
=========     and Read access at scale+0x90 in k.cu:9 [128 hazards]
=========
========= RACECHECK SUMMARY: 1 hazard displayed (1 error, 0 warnings)
"""


def test_launches_count_by_their_durations_and_missing_counters_are_left_out():
    assert nsight.read_metrics(PROFILE) == {"compute_percent": 20, "memory_percent": 70}


@pytest.mark.parametrize("output", ["", "==WARNING== No kernels were profiled.", '"ID","x"\n"'])
def test_no_report_gives_no_metrics(output):
    assert nsight.read_metrics(output) == {}
    assert nsight.describe({}) == []


@pytest.mark.parametrize(
    ("compute", "memory", "kind", "shown", "hidden"),
    [
        (80, 40, "compute", "tensor cores", "DRAM"),
        (31, 88, "bandwidth", "DRAM", "barrier"),
        (5, 30, "bandwidth", "L2 hit", "occupancy"),
        (29, 29, "latency", "barrier", "tensor cores"),
    ],
)
def test_only_the_bottlenecks_metrics_are_described(compute, memory, kind, shown, hidden):
    metrics = dict.fromkeys(nsight.METRICS, 1.0) | {"compute_percent": compute, "memory_percent": memory}
    text = "\n".join(nsight.describe(metrics))
    assert f"{kind}-bound" in text and shown in text and hidden not in text


@pytest.mark.parametrize(
    "place",
    [
        "scale+0x1b0 in candidate.py:12",
        "void scale<(int)4>(float *)+0x70",
        "0x70 in scale(float *, int)",
        "0x70 in /a/k.cu:9:scale(float *)",
        "0x70 in scale",
        "load(float *)+0x10 in k.cu:3\n=========         Device Frame: scale+0x70 in k.cu:9",
    ],
)
def test_a_fault_is_traced_to_its_kernel(place):
    (fault,) = nsight.read_faults(FAULT.format(place=place))
    assert "thread (3,0,0)" in fault and nsight.is_in_kernel(fault, "scale")
    assert not any(nsight.is_in_kernel(fault, other) for other in ("scal", "cale", "block", "thread"))


def test_a_race_is_one_fault():
    (fault,) = nsight.read_faults(RACE)
    assert "k.cu:7" in fault and "k.cu:9" in fault


def test_a_clean_check_differs_from_one_that_did_not_finish():
    assert nsight.read_faults("========= COMPUTE-SANITIZER\n========= ERROR SUMMARY: 0 errors") == []
    assert nsight.read_faults("========= RACECHECK SUMMARY: 0 hazards displayed (0 errors, 0 warnings)") == []
    assert (
        nsight.read_faults("========= Error: Target application terminated before first instrumented API call") is None
    )
    assert nsight.read_faults("========= Error: Device not supported\n========= ERROR SUMMARY: 1 error") is None


def test_a_toolkit_that_is_not_on_the_path_is_found(tmp_path, monkeypatch):
    program = tmp_path / "bin" / "ncu"
    program.parent.mkdir()
    program.touch(0o755)
    (tmp_path / "nsight-compute-2026.1.0").mkdir()
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    assert nsight.find("ncu") == program
    assert nsight.installation(program) == [program, tmp_path / "nsight-compute-2026.1.0"]
