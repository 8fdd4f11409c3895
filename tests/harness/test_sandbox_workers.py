"""A worker's life: limits, pauses, endings, and that nothing of it is left."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from autokernel.errors import MachineError
from autokernel.harness.sandbox import Exit, Limits, Spawner, gaps, warden
from tests.harness.sandboxed import CPU, alive, ask, hear, soon, start

pytestmark = pytest.mark.skipif(bool(gaps()), reason="this machine lacks Landlock or seccomp")
ROOT = Path(__file__).parents[2]
MB = 1 << 20

# A grandchild that tries to leave: a new session, a double fork, and deaf to polite signals.
DAEMON = """
signal.signal(signal.SIGTERM, signal.SIG_IGN)
if os.fork() == 0:
    os.setsid()
    if os.fork() == 0:
        os.setpgid(0, 0)
        say(os.getpid())
        for _ in range(6000):
            with open("ticks", "a") as file:
                file.write("x")
            time.sleep(0.01)
    os._exit(0)
sock.recv(1)
"""


@pytest.fixture(scope="module")
def spawner(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch, Spawner(CPU, preload=["autokernel.records"]) as spawner:
        patch.setenv("AUTOKERNEL_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield spawner


@pytest.mark.parametrize(
    ("snippet", "ending", "said"),
    [
        ("print('fine')", Exit(code=0), "fine"),
        ("sys.exit(7)", Exit(code=7), ""),
        ("sys.exit('why')", Exit(code=1), "why"),
        ("1 / 0", Exit(code=1), "ZeroDivisionError"),
        ("ctypes.string_at(0)", Exit(signal=signal.SIGSEGV), ""),
        ("os.write(2, b'\\xff bytes')", Exit(code=0), " bytes"),
    ],
)
def test_the_ending_and_the_output_are_reported(spawner, snippet, ending, said):
    with start(spawner, snippet) as worker:
        assert worker.exit(wait=20) == ending
        assert worker.socket.recv(1) == b""
    assert said in worker.output() and worker.exit() == ending


@pytest.mark.parametrize(
    ("limit", "limits", "snippet"),
    [
        ("memory", Limits(memory_bytes=100 * MB), "x = b'x' * (200 << 20)"),
        ("memory", Limits(memory_bytes=150 * MB), "os.fork(); os.fork(); x = b'x' * (50 << 20)"),
        (
            "memory",
            Limits(memory_bytes=100 * MB),
            "[os.write(os.memfd_create('m'), bytes(9 << 20)) for _ in range(20)]",
        ),
        ("processes", Limits(processes=4), "os.fork(); os.fork(); os.fork()"),
        ("threads", Limits(threads=8), "[threading.Timer(60, int).start() for _ in range(16)]"),
        ("disk", Limits(disk_bytes=8 * MB), "[open(str(i), 'wb').write(bytes(1 << 20)) for i in range(32)]"),
        ("disk", Limits(disk_bytes=8 * MB), "f = open('f', 'wb'); os.unlink('f'); f.write(bytes(32 << 20))"),
        ("output", Limits(output_bytes=MB), "print('x' * (2 << 20))"),
        ("time", Limits(seconds=0.2), "signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())"),
    ],
)
def test_going_over_a_limit_ends_the_worker(spawner, limit, limits, snippet):
    with start(spawner, f"{snippet}\ntime.sleep(60)", limits) as worker:
        assert worker.exit(wait=30) == Exit(signal=signal.SIGKILL, limit=limit)
        assert len(worker.output()) <= warden.TAIL_BYTES


def test_reserved_addresses_are_not_memory_and_the_peak_is_kept(spawner):
    snippet = "import mmap; room = mmap.mmap(-1, 1 << 30); x = b'x' * (64 << 20); say(0); sock.recv(1)"
    with start(spawner, snippet, Limits(memory_bytes=256 * MB)) as worker:
        hear(worker)
        assert worker.exit() is None
    assert 64 * MB < worker.peak_memory() < 256 * MB


def test_freed_memory_is_reused_without_page_faults(spawner):
    snippet = """
        faults = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        bytearray(64 << 20)
        before = faults()
        bytearray(64 << 20)
        say(faults() - before)
    """
    assert ask(spawner, snippet) < 20


def test_pause_and_resume_reach_a_daemon(spawner):
    with start(spawner, DAEMON) as worker:
        hear(worker)
        ticks = worker.scratch / "ticks"
        assert soon(ticks.exists)
        worker.pause()
        time.sleep(0.1)
        count = ticks.stat().st_size
        time.sleep(0.2)
        assert ticks.stat().st_size == count
        worker.resume()
        assert soon(lambda: ticks.stat().st_size > count)


def test_a_worker_cannot_arrange_to_be_woken(spawner):
    snippet = """
        timer = ctypes.CDLL("librt.so.1").timer_create(1, None, ctypes.byref(ctypes.c_void_p()))
        say([timer, attempt(os.kill, os.getpid(), signal.SIGCONT), attempt(fcntl.fcntl, sock, 10, signal.SIGCONT)])
    """
    assert ask(spawner, snippet) == [-1, "EPERM", "EPERM"]


@pytest.mark.parametrize("confined", [True, False])
@pytest.mark.parametrize("ending", ["killed", "killed while paused", "returns", "warden terminated"])
def test_no_process_or_file_survives(spawner, confined, ending):
    with start(spawner, f"say(os.getppid())\n{DAEMON}", confined=confined) as worker:
        its_warden, daemon = hear(worker), hear(worker)
        if ending == "returns":
            worker.socket.send(b"x")
        elif ending == "warden terminated":
            os.kill(its_warden, signal.SIGTERM)
        else:
            if ending == "killed while paused":
                worker.pause()
            worker.kill()
        assert worker.exit(wait=20) is not None and soon(lambda: not alive(daemon))
    assert soon(lambda: not worker.scratch.exists())


def test_a_killed_warden_takes_its_worker_along(spawner):
    with start(spawner, f"say(os.getppid())\n{DAEMON}") as worker:
        its_warden, daemon = hear(worker), hear(worker)
        os.kill(its_warden, signal.SIGKILL)
        assert soon(lambda: not alive(worker.pid))
        assert worker.exit(wait=20) == Exit(signal=signal.SIGKILL) and soon(lambda: not alive(daemon))


def test_nothing_survives_a_killed_judge():
    judge = f"""
from tests.harness.sandboxed import *
from autokernel.harness.sandbox import Spawner
spawner = Spawner(CPU, preload=())
worker = start(spawner, {DAEMON!r})
daemon = hear(worker)
worker.pause()
print(worker.scratch.parent, worker.pid, daemon, spawner._server.pid, flush=True)
input()
"""
    with subprocess.Popen(
        [sys.executable, "-c", judge], cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        folder, *pids = process.stdout.readline().split()
        assert len(pids) == 3 and all(map(alive, pids))
        process.kill()
    assert soon(lambda: not any(map(alive, pids)) and not os.path.exists(folder))


def test_locked_and_deep_folders_are_removed(spawner):
    snippet = """
        os.mkdir("locked", 0)
        for _ in range(1200):
            os.mkdir("d")
            os.chdir("d")
        say(0)
    """
    with start(spawner, snippet) as worker:
        hear(worker)
    assert soon(lambda: not worker.scratch.exists())


def test_only_the_passed_descriptors_arrive_and_keep_their_numbers(spawner):
    fds = [os.memfd_create("shared") for _ in range(12)]
    for fd in fds:
        os.write(fd, str(fd).encode())
    snippet = f"""
        links = [os.path.realpath(f"/proc/self/fd/{{fd}}") for fd in os.listdir("/proc/self/fd")]
        say([[int(os.pread(fd, 9, 0)) for fd in {fds}], sum("socket:" in link for link in links)])
    """
    assert ask(spawner, snippet, fds=fds) == [fds, 1]
    for fd in fds:
        os.close(fd)


def test_trusted_caches_last_and_a_warm_worker_cannot_change_them(spawner):
    entry = "entry = pathlib.Path(os.environ['TORCHINDUCTOR_CACHE_DIR'], 'entry')\n"
    ask(spawner, entry + "say(entry.write_text('trusted'))", confined=False)
    poison = """
seen = [entry.read_text(), attempt(entry.write_text, "poison")]
pathlib.Path("new").write_text("poison")
os.replace("new", entry)
say(seen)
"""
    for _ in range(2):
        assert ask(spawner, entry + poison, warm=True) == ["trusted", "EACCES"]
    assert ask(spawner, entry + "say(entry.exists())") is False
    assert ask(spawner, entry + "say(entry.read_text())", confined=False) == "trusted"


def test_a_server_that_cannot_start_says_why():
    with Spawner(CPU, preload=["no_such_module"]) as spawner, pytest.raises(MachineError, match="no_such_module"):
        start(spawner, "")


def test_closing_the_spawner_ends_its_workers():
    with Spawner(CPU, preload=()) as spawner:
        worker = start(spawner, DAEMON)
        daemon = hear(worker)
    assert not alive(daemon) and not worker.scratch.parent.exists()
