import fcntl
from contextlib import closing

import pytest

from autokernel.harness.tensors import Arena


def test_a_worker_cannot_stop_the_judge_from_growing_the_arena():
    with closing(Arena.create()) as arena:
        with pytest.raises(PermissionError):
            fcntl.fcntl(arena.fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_GROW)
        arena.reserve(1 << 22)
        assert len(arena.window(0, 1 << 22)) == 1 << 22
