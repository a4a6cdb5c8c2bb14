"""The processor that code is generated for."""

import functools
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import llvmlite.binding as llvm

from cellfuse.plan.machine import Machine, l2_size


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str
    machine: Machine

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def has_bfloat_dot(self) -> bool:
        return "+avx512bf16" in self.features.split(",") and self.machine.vector_bytes == 64

    @property
    def converts_float16(self) -> bool:
        return not self.is_x86 or "+f16c" in self.features.split(",")

    @property
    def has_fma(self) -> bool:
        return not self.is_x86 or "+fma" in self.features.split(",")


_override: Target | None = None


def is_supported() -> bool:
    return platform.machine().lower() in ("x86_64", "amd64", "aarch64", "arm64")


def current() -> Target:
    return _override or host()


@functools.cache
def host() -> Target:
    triple = llvm.get_process_triple()
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list them on every system; the processor's name implies the rest
        features = ""
    present = features.split(",")
    if not triple.startswith("x86_64") or ("+avx512f" in present and "+avx512vl" in present):
        shape = (64 if triple.startswith("x86_64") else 16, 32)
    else:
        shape = (32 if "+avx" in present else 16, 16)
    return Target(triple, llvm.get_host_cpu_name(), features, Machine(*shape, l2_size()))


def neon() -> Target:
    """A plain AArch64 processor, for compiling on another kind."""
    return Target("aarch64-unknown-linux-gnu", "generic", "+neon", Machine(16, 32, l2_size()))


@contextmanager
def override(lanes: int) -> Iterator[None]:
    """For tests and benchmarks: generate code with `lanes` float32 values in a vector.

    On x86, narrower than the host means only the instructions of such processors: AVX2, or SSE.
    Wider than the host runs too, as LLVM splits the vectors.
    """
    global _override
    target, size = host(), lanes * 4
    if target.is_x86 and size < target.machine.vector_bytes:
        dropped = (
            ("+avx512", "+avx10", "+amx", "+evex")
            if lanes == 8
            else ("+avx", "+amx", "+evex", "+fma", "+f16c", "+v", "+xop", "+sm", "+sha512")
        )
        features = [
            "-" + name[1:] if name.startswith(dropped) else name for name in target.features.split(",")
        ]
        target = target._replace(features=",".join(features), machine=target.machine._replace(registers=16))
    previous, _override = _override, target._replace(machine=target.machine._replace(vector_bytes=size))
    try:
        yield
    finally:
        _override = previous
