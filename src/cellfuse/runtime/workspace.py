"""Reusable buffers. Touching fresh memory costs about as much as the arithmetic done on it."""

import contextlib
import ctypes
import mmap
import sys
import weakref
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

MAX_IDLE_BYTES = 256 << 20
_HUGE_PAGE = 2 << 20
_HAS_HUGE_PAGES = sys.platform == "linux"
# Single dict operations are atomic, so no lock is needed; a finaliser or a fork could deadlock on one.
_idle: dict[int, "Block"] = {}


class Block:
    __slots__ = ("address", "bytes", "size")

    def __init__(self, size: int) -> None:
        # Spare pages cost nothing until they are touched, and let the next, longer sequence fit.
        step = 1 << max(size.bit_length() - 2, 12)
        self.size = -(-max(size, 1) // step) * step
        # In a huge page, weights are spread evenly over the sets of a cache, so that more of them stay.
        alignment = _HUGE_PAGE if _HAS_HUGE_PAGES and size >= _HUGE_PAGE // 16 else 128
        if alignment == _HUGE_PAGE:
            self.size = -(-self.size // alignment) * alignment
            try:
                region = mmap.mmap(-1, self.size + alignment, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            except (OSError, OverflowError):
                raise MemoryError(f"cellfuse cannot allocate a workspace of {size:,} bytes") from None
            with contextlib.suppress(OSError):
                region.madvise(mmap.MADV_HUGEPAGE)
            memory = np.frombuffer(region, np.uint8)
        else:
            memory = np.empty(self.size + alignment, np.uint8)
        self.bytes = memory[-memory.ctypes.data % alignment :][: self.size]
        self.address: int = self.bytes.ctypes.data


def take(size: int, name: str = "workspace") -> Block:
    """A block that nobody else has until `give_back`."""
    best = None
    for block in list(_idle.values()):
        if size <= block.size <= 4 * size + _HUGE_PAGE and (best is None or block.size < best.size):
            best = block
    claimed = None if best is None else _idle.pop(best.address, None)
    return claimed or Block(size)


def give_back(block: Block) -> None:
    if block.size <= MAX_IDLE_BYTES:
        _idle[block.address] = block
    blocks = list(_idle.values())
    excess = sum([block.size for block in blocks]) - MAX_IDLE_BYTES
    for oldest in blocks if excess > 0 else ():
        if excess > 0 and _idle.pop(oldest.address, None):
            excess -= oldest.size


def lease(count: int, dtype: torch.dtype, name: str = "saved") -> Tensor:
    """A flat tensor whose memory returns to the pool when nothing refers to it any more."""
    block = take(count * dtype.itemsize, name)
    window = block.bytes[: max(count, 1) * dtype.itemsize]
    weakref.finalize(window, give_back, block).atexit = False
    return torch.frombuffer(window, dtype=dtype)  # type: ignore[arg-type]


if _HAS_HUGE_PAGES:
    _madvise = ctypes.CDLL(None).madvise
    _madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def result(shape: Sequence[int], dtype: torch.dtype, zeroed: bool = False, name: str = "result") -> Tensor:
    """An ordinary tensor for the caller to keep. A large one is faulted in by huge pages."""
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    if _HAS_HUGE_PAGES and (size := tensor.nbytes) >= 2 * _HUGE_PAGE:
        skipped = -tensor.data_ptr() % _HUGE_PAGE
        _madvise(tensor.data_ptr() + skipped, (size - skipped) // _HUGE_PAGE * _HUGE_PAGE, mmap.MADV_HUGEPAGE)
    return tensor.zero_() if zeroed else tensor
