"""Run a kernel on torch's own OpenMP team. A second pool of threads would fight it for the cores."""

import ctypes
import functools
import os
from collections.abc import Callable
from pathlib import Path

import torch

_forked = False
_Kernel = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def _after_fork() -> None:
    global _forked
    _forked = True  # the team's threads are gone, but the runtime would wait for them


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


@functools.cache
def runtime() -> ctypes.CDLL | None:
    """Torch's main library, through which the symbols of whichever runtime it links are found."""
    for path in sorted((Path(torch.__file__).parent / "lib").glob("libtorch_cpu.*")):
        try:
            library = ctypes.CDLL(str(path))
            library.GOMP_parallel.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
            library.GOMP_parallel.restype = None
        except (OSError, AttributeError):
            continue
        return library
    return None


def available() -> int:
    return 1 if _forked or runtime() is None else torch.get_num_threads()


def cores() -> int:
    """How many this process may use. The runtime still knows after it has bound this thread to one."""
    library = runtime()
    return 1 if library is None else library.omp_get_num_procs()


def launcher(address: int) -> Callable[[int, int], None]:
    """A function of the kernel's arguments and a number of threads. It releases the GIL.

    It starts no more threads than there are cores: at each barrier, all would wait for one that has none.
    """
    alone, library = _Kernel(address), runtime()

    def launch(arguments: int, threads: int) -> None:
        if threads == 1 or library is None:
            alone(arguments)
        else:
            library.GOMP_parallel(address, arguments, 1 if _forked else min(threads, cores()), 0)

    return launch
