"""Load, compile and launch generated source. Importing this module imports Triton."""

import functools
import hashlib
import linecache
import math
import re
import subprocess
import tempfile
import types
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.language.extra import libdevice
from triton.runtime import driver

from cellfuse.gpu import interpreter, residency
from cellfuse.gpu.emit.source import Source
from cellfuse.gpu.residency import NotResident

VERSION: str = triton.__version__
_SIGNATURES = {
    torch.float64: "*fp64",
    torch.float32: "*fp32",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.int32: "*i32",
    torch.int64: "*i64",
    None: "i64",
}


def is_interpreting() -> bool:
    return bool(triton.knobs.runtime.interpret)


@functools.lru_cache(1024)
def _load(source: Source) -> Any:
    # Triton reads a function's source through `inspect`, which looks in this cache before any file.
    name = f"<cellfuse {hashlib.sha256(source.text.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = len(source.text), None, source.text.splitlines(keepends=True), name
    module = types.ModuleType("cellfuse_generated")
    vars(module).update(tl=tl, maths=interpreter.Maths() if is_interpreting() else libdevice)
    exec(compile(source.text, name, "exec"), vars(module))
    return triton.jit(module.kernel)


# The type that each pointer points to, and the positions of those that are aligned to 16 bytes. Nothing is
# specialised on a size or on a caller's address, so no new T or B compiles again.
_Variant = tuple[tuple[torch.dtype | None, ...], tuple[int, ...]]


def _declared(source: Source) -> _Variant:
    aligned = tuple(i for i, p in enumerate(source.parameters) if p.is_aligned)
    return tuple(p.points_to for p in source.parameters), aligned


def _compile(source: Source, variant: _Variant, target: GPUTarget) -> Any:
    # Without fusion a formula gives the same bits in every kernel, which backward's replay relies on.
    options = {"num_stages": 1, "enable_fp_fusion": False, "enable_reflect_ftz": False}
    options["maxnreg"] = min(255, 65536 // (32 * source.warps))  # or ptxas spills to fit more programs
    options |= {"num_warps": source.warps, "launch_cooperative_grid": source.is_cooperative}
    signature = {p.name: _SIGNATURES[dtype] for p, dtype in zip(source.parameters, variant[0])}
    aligned = {(i,): [["tt.divisibility", 16]] for i in variant[1]}
    return triton.compile(ASTSource(_load(source), signature, {}, aligned), target, options)


class _Launcher:
    """A source on one device. Triton's own dispatch would take several times as long as the launch."""

    def __init__(self, source: Source, device: int) -> None:
        self._source, self._device = source, device
        self._names = [parameter.name for parameter in source.parameters]
        self._aligned = _declared(source)[1]
        self._loaded: dict[_Variant, tuple[Any, float]] = {}  # and how many of its programs may be launched

    def __call__(self, programs: int, arguments: Mapping[str, Any]) -> None:
        values = [arguments[name] for name in self._names]
        variant = (
            tuple([getattr(value, "dtype", None) for value in values]),
            tuple([i for i in self._aligned if not values[i].data_ptr() % 16]),
        )
        kernel, room = self._loaded.get(variant) or self._loaded.setdefault(variant, self._load(variant))
        if programs > room:
            raise NotResident(f"{programs} programs must run at once, and the device has room for {room}")
        try:
            kernel[programs, 1, 1](*values, stream=driver.active.get_current_stream(self._device))
        except RuntimeError as error:
            if "too many blocks in cooperative launch" in str(error):  # Triton gives only the driver's words
                raise NotResident(f"the driver refused to run {programs} programs at once") from error
            raise

    def _load(self, variant: _Variant) -> tuple[Any, float]:
        kernel = _compile(self._source, variant, driver.active.get_current_target())
        _ = kernel.run  # loads it
        if not self._source.is_cooperative:
            return kernel, math.inf
        each = residency.occupancy(kernel.function, 32 * self._source.warps, kernel.metadata.shared)
        return kernel, each * residency.multiprocessors(self._device)


_launcher = functools.lru_cache(1024)(_Launcher)


def launch(source: Source, programs: int, arguments: Mapping[str, Any]) -> None:
    """On the current device and stream. Raises `NotResident` if programs that meet cannot all run at once."""
    if is_interpreting():
        values = [arguments[parameter.name] for parameter in source.parameters]
        interpreter.launch(_load(source), programs, values, source.is_cooperative)
    else:
        _launcher(source, driver.active.get_current_device())(programs, arguments)


class Compiled(NamedTuple):
    shared_bytes: int
    registers: int  # of one thread
    spilled_bytes: int
    ptx: str
    ttgir: str


@functools.lru_cache(256)
def compile_for(source: Source, arch: int) -> Compiled:
    """Needs no GPU. Compiling doesn't enforce the limit on shared memory; the caller must compare."""
    kernel = _compile(source, _declared(source), GPUTarget("cuda", arch, 32))
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
        )
    registers, spilled = (int(re.findall(rf"{name}:(\d+)", usage)[0]) for name in ("REG", "STACK"))
    return Compiled(kernel.metadata.shared, registers, spilled, kernel.asm["ptx"], kernel.asm["ttgir"])
