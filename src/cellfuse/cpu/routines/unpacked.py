"""The shared routines for products that read the caller's weights where they lie.

They suit calls of a few tokens, where packing would take longer than the product. Each adds
left[rows, depth] @ weights[depth, width] to a result, and reads the weights once, in the order of memory.
"""

from cellfuse.cpu.llvm import packs
from cellfuse.cpu.llvm.builder import Function, Pointer, Type, Value
from cellfuse.cpu.plan.machine import Machine

_COLUMNS = 4  # that `along_k` takes at once
_ROWS = 8  # and `along_n`


def parameters(real: Type) -> tuple[Type | None, ...]:
    """A flag; rows, depth and width; then an address and a stride for the left operand, weights and result.

    The flag asks for the last columns first, which the step before has left in cache.
    """
    return None, None, None, None, *(real, None) * 3


def along_k(fn: Function, machine: Machine, real: Type) -> None:
    """For weights whose columns are contiguous: dot products."""
    is_backward, rows, depth, width, left, left_stride, weights, stride, result, result_stride = fn.arguments
    lanes, tallest = machine.lanes(real.bits // 8), min(4, machine.sums // _COLUMNS)
    zero, whole = fn.value(0, real.times(lanes)), depth & -lanes
    last, ahead = (width - 1) & -_COLUMNS, is_backward.ne(0).select(stride * -_COLUMNS, stride * _COLUMNS)
    with fn.loop(0, width, _COLUMNS) as turn, fn.loop(0, rows, tallest) as row:
        n = is_backward.ne(0).select(last - turn, turn)
        columns = [weights + (n + c).at_most(width - 1) * stride for c in range(_COLUMNS)]
        for height in fn.switch((rows - row).at_most(tallest), range(1, tallest + 1)):
            sums = [[fn.variable(zero) for _ in columns] for _ in range(height)]
            for start, stop, count in ((0, whole, None), (whole, depth, depth - whole)):
                with fn.loop(start, stop, lanes) as k:
                    right = [(column + k).load(lanes, count) for column in columns]
                    for column in columns:
                        (column + ahead + k).prefetch(2)
                    for r, own in enumerate(sums):
                        factor = (left + (row + r) * left_stride + k).load(lanes, count)
                        for total, vector in zip(own, right):
                            total.value = factor.fma(vector, total.value)
            for r, own in enumerate(sums):
                to = result + (row + r) * result_stride + n
                to.store(to.load(_COLUMNS) + _each_sum([total.value for total in own]), width - n)


def along_n(fn: Function, machine: Machine, real: Type) -> None:
    """For weights whose rows are contiguous: multiples of a few rows at a time."""
    _, rows, depth, width, left, left_stride, weights, stride, result, result_stride = fn.arguments
    lanes = machine.lanes(real.bits // 8)
    whole = width & -lanes

    def add(k: Value, height: int, n: Value, count: Value | None) -> None:
        right = [(weights + (k + i) * stride + n).load(lanes, count) for i in range(height)]
        with fn.loop(0, rows) as row:
            to: Pointer = result + row * result_stride + n
            total = to.load(lanes)
            for i, vector in enumerate(right):
                total = (left + row * left_stride + k)[i].splat(lanes).fma(vector, total)
            to.store(total, count)

    for start, stop, height in ((0, depth & -_ROWS, _ROWS), (depth & -_ROWS, depth, 1)):
        with fn.loop(start, stop, height) as k:
            with fn.loop(0, whole, lanes) as n:
                add(k, height, n, None)
            with fn.when(whole < width):
                add(k, height, whole, width - whole)


def _each_sum(vectors: list[Value]) -> Value:
    """One lane for each vector."""
    whole = packs.joined(vectors)
    while (size := whole.type.lanes // len(vectors)) > 1:
        low = [i for i in range(whole.type.lanes) if i % size < size // 2]
        whole = whole.shuffle(low) + whole.shuffle([i + size // 2 for i in low])
    return whole
