"""Targets for the backends' tests, so that they do not depend on the hardware table."""

from autokernel.records import GpuLimits, Target


def gpu(name, arch, shared_per_block, shared_per_sm, warp_size=32, registers=65536):
    limits = GpuLimits(
        sm_count=132,
        warp_size=warp_size,
        threads_per_block=1024,
        threads_per_sm=2048,
        blocks_per_sm=32,
        registers_per_sm=registers,
        shared_bytes_per_block=shared_per_block << 10,
        shared_bytes_per_sm=shared_per_sm << 10,
    )
    return Target(name=name, hardware=name.upper(), arch=arch, device=None, cache_bytes=50 << 20, gpu=limits)


T4 = gpu("t4", "sm_75", 64, 64)
A100 = gpu("a100", "sm_80", 163, 164)
H100 = gpu("h100", "sm_90", 227, 228)
B200 = gpu("b200", "sm_100", 227, 228)
MI300 = gpu("mi300x", "gfx942", 64, 64, warp_size=64, registers=131072)
CPU = Target(name="cpu", hardware="a processor", arch="x86_64", device="cpu", cache_bytes=1 << 20)
