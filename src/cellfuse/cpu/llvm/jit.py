"""From LLVM's text to an object file, and from that to callable code."""

import functools
from typing import Any

import llvmlite.binding as llvm

from cellfuse.cpu.llvm import symbols
from cellfuse.cpu.llvm.shield import shielded
from cellfuse.cpu.llvm.target import Target

# The emitter has vectorised, unrolled and rotated its loops already; what is left is to tidy up.
PASSES = ("sroa", "instruction_combine", "simplify_cfg")
_engines: list[Any] = []  # code lives as long as its engine
_defined: set[str] = set()


def version() -> str:
    return ".".join(map(str, llvm.llvm_version_info))


@functools.cache
def _initialise() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


def _machine(target: Target) -> Any:
    _initialise()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu,
        features=target.features,
        opt=2,
        reloc="static" if target.is_x86 else "default",
        codemodel="large",  # nothing keeps code, data and imports close
        jit=True,
    )


# A machine's first use takes as long as a small module does. An engine owns its own, so it gets a new one.
_compiler = functools.lru_cache(16)(_machine)


def _attributes(target: Target) -> str:
    """The group that every function of the builder's refers to.

    A frame larger than a page must touch its pages in order. LLVM can do that inline except for Windows,
    where it calls the system's `__chkstk`, and would take "inline-asm" for the name of another function.
    """
    probes = "" if target.is_windows else ' "probe-stack"="inline-asm"'
    return f"attributes #0 = {{ noinline nounwind{probes} }}"


def _optimised(source: str, target: Target, machine: Any) -> Any:
    module = llvm.parse_assembly(f"{source}\n{_attributes(target)}")
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    module.verify()  # LLVM would abort the process on what this raises for
    builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=1))
    passes = llvm.create_new_module_pass_manager()
    for name in PASSES:
        getattr(passes, f"add_{name}_pass")()
    passes.run(module, builder)
    return module


@shielded
def compile_object(source: str, target: Target) -> bytes:
    machine = _compiler(target)
    return machine.emit_object(_optimised(source, target, machine))


@shielded
def assembly(source: str, target: Target) -> str:
    machine = _compiler(target)
    return machine.emit_assembly(_optimised(source, target, machine))


@shielded
def define(name: str, address: int) -> None:
    llvm.add_symbol(name, address)
    _defined.add(name)


@shielded
def check_execution() -> None:
    """Raises `OSError` if the system refuses executable memory. MCJIT would not notice, and crash."""
    llvm.check_jit_execution()


@shielded
def load(code: bytes, imports: list[str], exports: list[str], target: Target) -> list[int]:
    """The addresses of `exports`. `imports` are the object's undefined symbols.

    LLVM would abort the process, or jump to null, for one that it cannot find. This raises `OSError` instead.
    """
    check_execution()
    for symbol in imports:
        if symbol not in _defined:
            define(symbol, symbols.address_of(symbol))
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(target))
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    _engines.append(engine)
    addresses = [engine.get_function_address(name) for name in exports]
    if not all(addresses):
        raise OSError("generated code could not be loaded")
    return addresses
