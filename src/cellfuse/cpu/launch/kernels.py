"""Turn the plan of a kernel into callable code, through the caches in memory and on disk."""

import ctypes
import hashlib
from collections.abc import Callable, Mapping
from typing import NamedTuple

from cellfuse.cpu.abi import Signature
from cellfuse.cpu.emit import kernel
from cellfuse.cpu.llvm import jit, symbols, threads
from cellfuse.cpu.llvm.builder import I64, Function, Module
from cellfuse.cpu.llvm.shield import shielded
from cellfuse.cpu.llvm.target import Target
from cellfuse.cpu.plan.kernel import KernelPlan
from cellfuse.cpu.routines import rounds
from cellfuse.cpu.routines.library import Library
from cellfuse.device import cache
from cellfuse.ir.printer import show

_loaded: dict[str, list[int]] = {}


class Packed(NamedTuple):
    """The weights that a kernel packs."""

    layout: bytes  # kernels that have the same one can share them
    size: int  # in bytes
    inputs: tuple[int, ...]  # that they are made of

    @staticmethod
    def of(plan: KernelPlan) -> "Packed":
        tiling, packings = plan.tiling, (plan.tiling.always, plan.tiling.unless_in_place)
        patches = [(p.source.attr.number, *p[1:]) for own in packings for p in own.patches + own.bias_patches]
        inputs = tuple(dict.fromkeys(patch[0] for patch in patches))
        layout = plan.precision, tiling.size, patches, [own.bias_rows for own in packings]
        return Packed(
            hashlib.sha256(repr(layout).encode()).digest(), tiling.size * plan.precision.itemsize, inputs
        )


class Kernel(NamedTuple):
    signature: Signature
    address: int
    launch: Callable[
        [int, int], None
    ]  # runs rounds of such kernels, given their words and a number of threads
    packed: Packed


@shielded
def build(plan: KernelPlan, target: Target) -> Kernel:
    """Raises `OSError` if the system won't run generated code."""
    precision, library, has_openmp = (
        plan.precision,
        Library(target, plan.precision),
        threads.runtime() is not None,
    )
    routines = library.routines()
    description = f"{rounds.ENTRY} {precision.compute} {precision.is_paired} {has_openmp}"
    (runner,) = load(description, target, lambda: rounds.emit(library, has_openmp), [rounds.ENTRY], routines)
    settings = plan.variant, plan.is_backward, plan.tape_size, plan.checkpointed
    description = f"{precision} {settings}\n{show(plan.program)}"
    (address,) = load(description, target, lambda: kernel.emit(plan, target), [kernel.ENTRY], routines)
    return Kernel(Signature.of(plan), address, threads.launcher(runner), Packed.of(plan))


def count_threads(target: Target) -> int:
    """Launch a routine on all available threads, as a kernel is launched, and count those that run it."""

    def generate() -> Module:
        fn = Function(Module(target.has_fma), "count", (I64,))
        fn.emit(f"atomicrmw add {fn.arguments[0]}, i64 1 monotonic", I64)
        return fn.module

    count = ctypes.c_int64(0)
    launch = threads.launcher(*load("count of threads", target, generate, ["count"]))
    launch(ctypes.addressof(count), threads.available())
    return count.value


@shielded
def load(
    description: str,
    target: Target,
    generate: Callable[[], Module],
    exports: list[str],
    routines: Mapping[str, Callable[[], Module]] | None = None,
) -> list[int]:
    """The addresses of `exports`. `generate` runs only if no cache has code of this `description`.

    Of the shared `routines`, those that the code calls are loaded too.
    """
    name = cache.key(f"LLVM {jit.version()} {target}\n{description}")
    if name not in _loaded:
        jit.check_execution()  # before any time goes into code that cannot run
        entry = cache.read(name)  # a line that lists the imports, then the object file
        if entry is None:
            code = jit.compile_object(str(generate()), target)
            entry = " ".join(symbols.undefined(code)).encode() + b"\n" + code
            cache.write(name, entry)
        line, _, code = entry.partition(b"\n")
        imports = line.decode().split()
        for symbol in imports:
            if routines and symbol in routines:
                jit.define(symbol, *load(symbol, target, routines[symbol], [symbol]))
        _loaded[name] = jit.load(code, imports, exports, target)
    return _loaded[name]
