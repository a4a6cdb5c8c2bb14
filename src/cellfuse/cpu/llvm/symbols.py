"""The symbols that an object file leaves undefined, and where this process has them."""

import ctypes
import functools
import io
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cellfuse.cpu.llvm import openmp

PREFIX = "cellfuse_"  # of the functions that the emitter calls; LLVM adds calls of others, such as memset
WINDOWS_NAMES = {"sched_yield": "SwitchToThread", "hypotf": "_hypotf"}
_WINDOWS_LIBRARIES = ("ucrtbase", "kernel32", "ntdll")  # the last has `__chkstk`
_ELF_MAGIC = b"\x7fELF"


def undefined(code: bytes) -> list[str]:
    """The imports of an ELF or Mach-O object, under their names in C."""
    return sorted(_undefined_in_elf(code) if code.startswith(_ELF_MAGIC) else _undefined_in_macho(code))


def _undefined_in_elf(code: bytes) -> list[str]:
    from elftools.elf.elffile import ELFFile  # a process whose kernels are all cached does not need it

    table: Any = ELFFile(io.BytesIO(code)).get_section_by_name(".symtab")
    found = table.iter_symbols() if table else ()
    return [symbol.name for symbol in found if symbol.name and symbol["st_shndx"] == "SHN_UNDEF"]


def _undefined_in_macho(code: bytes) -> list[str]:
    from macholib.SymbolTable import SymbolTable

    with opened_macho(code) as file:
        return [name.decode().removeprefix("_") for _, name in SymbolTable(file).undefsyms]


@contextmanager
def opened_macho(code: bytes) -> Iterator[Any]:
    from macholib.MachO import MachO

    with tempfile.TemporaryDirectory() as folder:  # it reads only files
        (path := Path(folder) / "kernel.o").write_bytes(code)
        yield MachO(str(path))


def address_of(symbol: str) -> int:
    """Raises `OSError` if neither the C library nor the OpenMP runtime has the function."""
    name = symbol.removeprefix(PREFIX)
    if name.startswith(("omp_", "__kmpc_")):
        libraries = [library] if (library := openmp.runtime()) else []
    elif sys.platform == "win32":
        name, libraries = WINDOWS_NAMES.get(name, name), list(map(_library, _WINDOWS_LIBRARIES))
    else:
        libraries = [_library(None)]
    for library in libraries:
        if address := ctypes.cast(getattr(library, name, None) or 0, ctypes.c_void_p).value:
            return address
    raise OSError(f"generated code calls `{name}`, which this system's libraries do not have")


@functools.cache
def _library(name: str | None) -> ctypes.CDLL:
    """None stands for all that the process has loaded."""
    return ctypes.CDLL(name)
