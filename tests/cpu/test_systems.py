"""Code for Linux, macOS and Windows: what its objects import, and what happens if an import is missing."""

import ctypes
import re
import sys
from types import SimpleNamespace

import pytest
import torch
from test_targets import sources

from cellfuse.cpu.emit import loss, maths
from cellfuse.cpu.launch import kernels
from cellfuse.cpu.llvm import jit, openmp, symbols, target
from cellfuse.cpu.llvm.builder import BF16, F16, F32, F64, I64, VOID, Function, Module
from cellfuse.cpu.routines import rounds
from cellfuse.cpu.routines.library import Library
from cellfuse.ir.ops import POINTWISE
from cellfuse.ir.precision import Precision

AVX2 = "+avx,+avx2,+fma,+f16c"
SYSTEMS = {
    "Linux, SSE2": target.described("x86_64-unknown-linux-gnu", "x86-64", ""),
    "Linux, AArch64": target.neon(),
    "macOS, Intel": target.described("x86_64-apple-darwin22.6.0", "skylake", AVX2),
    "macOS, Apple silicon": target.described("arm64-apple-darwin23.5.0", "apple-m1", ""),
    "Windows, AVX2": target.described("x86_64-pc-windows-msvc", "skylake", AVX2),
    "Windows, SSE2": target.described("x86_64-pc-windows-msvc", "x86-64", ""),
}
each_system = pytest.mark.parametrize("system", SYSTEMS.values(), ids=SYSTEMS)

# ucrtbase exports each of these for double, and with an f for float; but hypotf is `_hypotf`.
EMITTED = "acos acosh asin asinh atan atan2 atanh cos cosh erfc fmod hypot pow sin sinh tan"
LIBM = {f"cellfuse_{name}{suffix}" for name in EMITTED.split() for suffix in ("", "f")} | {"cellfuse_erf"}
ROUNDINGS = {name + suffix for name in ("floor", "ceil", "trunc", "rint") for suffix in ("", "f")}
OPENMP = {"cellfuse_omp_get_thread_num", "cellfuse_omp_get_num_threads"}
FLOAT32 = Precision(torch.float32, (torch.float32,), (torch.float32,), torch.float32)


def imports(system, *modules):
    codes = [jit.compile_object(str(module), system) for module in modules]
    assert {code[:4] for code in codes} == {b"\xcf\xfa\xed\xfe" if "apple" in system.triple else b"\x7fELF"}
    return {name for code in codes for name in symbols.undefined(code)}


@pytest.mark.parametrize("triple", ["x86_64-unknown-linux-gnu", "armv7-unknown-linux-gnueabihf"])
def test_the_imports_of_an_elf_object_are_found_at_either_width(triple):
    source = "declare void @one() declare void @other() declare void @unused()\n"
    source += "define void @own() #0 { call void @other() call void @one() ret void }"
    system = target.described(triple, "generic", "")
    assert symbols.undefined(jit.compile_object(source, system)) == ["one", "other"]


@each_system
def test_kernels_import_only_shared_routines_and_the_scheduler(system):
    library = Library(system, FLOAT32)
    formats = (F32, F64, BF16, F16) if system.converts_float16 else (F32, F64, BF16)
    found = imports(
        system,
        *sources("library", system),
        *sources("backward", system),
        rounds.emit(library),
        *(loss.emit(element, 1, system) for element in formats),
    )
    assert found - library.routines().keys() - {"__chkstk"} == OPENMP | {"cellfuse_sched_yield"}
    assert system.is_windows or "__chkstk" not in found


def every_op(system):
    fn = Function(Module(system.has_fma), "ops", (F32, F64))
    for values in fn.arguments:
        lanes = system.machine.lanes(values.element.bits // 8)
        for op in sorted(maths.OPS):
            values += 3 * lanes
            operands = [(values + i * lanes).load(lanes) for i in range(POINTWISE[op].arity)]
            values.store(maths.OPS[op](*operands))
    return fn.module


@each_system
def test_pointwise_ops_import_only_standard_functions_of_libm(system):
    lacks_rounding = system.cpu == "x86-64"
    assert imports(system, every_op(system)) == LIBM | (ROUNDINGS if lacks_rounding else set())


def test_this_system_has_all_of_those():
    assert all(symbols.address_of(name) for name in LIBM | ROUNDINGS | {"cellfuse_sched_yield", "memset"})


@each_system
def test_a_large_frame_is_probed_inline_or_by_windows_own_routine(system):
    fn = Function(Module(system.has_fma), "large", ())
    fn.call("cellfuse_use", VOID, fn.stack(I64, 100_000))
    assert imports(system, fn.module) == {"cellfuse_use"} | ({"__chkstk"} if system.is_windows else set())
    page_by_page = r"subq\s+\$4096, %rsp" if system.is_x86 else r"sub\s+sp, sp, #1, lsl #12"
    assert system.is_windows or re.search(page_by_page, jit.assembly(str(fn.module), system))


@each_system
def test_without_openmp_nothing_of_it_is_imported(system):
    assert not imports(system, rounds.emit(Library(system, FLOAT32), has_openmp=False)) & OPENMP


def test_the_variadic_fork_passes_its_last_arguments_on_the_stack_for_apple():
    system = SYSTEMS["macOS, Apple silicon"]
    assert re.search(r"stp\s+x\d+, x\d+, \[sp\]", jit.assembly(openmp.PARALLEL_SOURCE, system))


def test_windows_functions_are_found_under_their_own_names(monkeypatch):
    exports = {
        "ucrtbase": {"_hypotf": 1, "hypot": 2, "floorf": 3},
        "kernel32": {"SwitchToThread": 4},
        "ntdll": {"__chkstk": 5},
    }
    monkeypatch.setattr(symbols, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(symbols, "_library", lambda name: SimpleNamespace(**exports[name]))
    names = "cellfuse_hypotf", "cellfuse_hypot", "floorf", "cellfuse_sched_yield", "__chkstk"
    assert [symbols.address_of(name) for name in names] == [1, 2, 3, 4, 5]


def test_windows_on_arm_has_no_back_end(monkeypatch):
    monkeypatch.setattr(target, "sys", SimpleNamespace(platform="win32"))
    for machine, is_supported in (("AMD64", True), ("ARM64", False)):
        monkeypatch.setattr(target.platform, "machine", lambda machine=machine: machine)
        assert target.is_supported() == is_supported


def test_a_missing_import_is_an_error_also_when_its_object_is_cached():
    def generate():
        fn = Function(Module(True), "caller", ())
        fn.call("cellfuse_no_such_function", VOID)
        return fn.module

    for _ in range(2):
        with pytest.raises(OSError, match="calls `no_such_function`"):
            kernels.load("a caller of nothing", target.host(), generate, ["caller"])


@pytest.mark.skipif(sys.platform == "win32", reason="hides the C library as POSIX names it")
def test_a_call_that_only_llvm_adds_is_checked_too(monkeypatch):
    def generate():
        fn = Function(Module(True), "remainder_of", (F64,))
        (values,) = fn.arguments
        values[0] = fn.emit(f"frem {values[0]}, {values[1].name}", F64)
        return fn.module

    def load():
        return kernels.load("a remainder", target.host(), generate, ["remainder_of"])

    with monkeypatch.context() as patch, pytest.raises(OSError, match="calls `fmod`"):
        patch.setattr(symbols, "_library", lambda name: SimpleNamespace())
        load()
    values = (ctypes.c_double * 2)(7.5, 2.0)
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(*load())(values)
    assert values[0] == 1.5
