"""The shared routines for products that read the caller's weights where they lie.

They suit calls of a few tokens, where packing would take longer than the product. Each adds
left[rows, depth] @ weights[depth, width] to a result, and reads the weights once, in the order of memory.
"""

from cellfuse.cpu.llvm import packs
from cellfuse.cpu.llvm.builder import VOID, Function, Pointer, Type, Value
from cellfuse.cpu.plan.machine import Machine

_COLUMNS = 4  # that `along_k` takes at once
_PANEL = 32  # columns that stay in the second-level cache while several tiles of rows meet them
_ROWS = 8  # that `along_n` takes at once


def parameters(real: Type) -> tuple[Type | None, ...]:
    """A flag; rows, depth and width; then an address and a stride for the left operand, weights and result.

    The flag asks for the last columns first, which the step before has left in cache.
    """
    return None, None, None, None, *(real, None) * 3


def along_k(fn: Function, machine: Machine, real: Type) -> None:
    """For weights whose columns are contiguous: dot products.

    All tiles of rows go through one panel of columns, and each prefetches a part of the next panel.
    """
    is_backward, rows, depth, width, left, left_stride, weights, stride, result, result_stride = fn.arguments
    lanes, tallest = machine.lanes(real.bits // 8), machine.sums // _COLUMNS
    tiles, panel = (rows + (tallest - 1)) // tallest, (rows > tallest).select(_PANEL, 2 * _COLUMNS)
    last, ahead = (width - 1) & -panel, stride * is_backward.ne(0).select(-panel, panel)
    parts = tiles.at_least(1)
    least, taller, share, pace = rows // parts, rows % parts, depth // parts, (parts + (lanes - 1)) // parts
    with fn.loop(0, width, panel) as turn, fn.loop(0, tiles) as tile:
        n, row = is_backward.ne(0).select(last - turn, turn), tile * least + tile.at_most(taller)
        sizes = ahead + tile * share, pace, depth, (width - n).at_most(panel)
        operands = left + row * left_stride, left_stride, weights + n * stride, stride
        for height in fn.switch((tile < taller).select(least + 1, least), range(1, tallest + 1)):
            own = Function(fn.module, f"{fn.name}_{height}", parameters(real))
            own.hides_counters = True  # or each row and column would take a register for its own
            _dot_products(own, height, lanes)
            fn.call(own.name, VOID, *sizes, *operands, result + (row * result_stride + n), result_stride)


def _dot_products(fn: Function, height: int, lanes: int) -> None:
    """Prefetches start so many elements `ahead` of each column, and move on by `pace` for each vector."""
    ahead, pace, depth, width, left, left_stride, weights, stride, result, result_stride = fn.arguments
    whole, zero = (depth - 1) & -lanes, fn.value(0, left.element.times(lanes))
    lefts = [left + (left_stride * r).intrinsic("expect", 0) for r in range(height)]

    def multiply_add(k: Value, count: Value | None) -> None:
        for column in columns:
            (column + cursor.value).prefetch(2)
        cursor.value += pace
        # The shorter side of the tile waits in registers, while the other goes by.
        is_low = height < _COLUMNS
        held = [(at + k).load(lanes, count) for at in (lefts if is_low else columns)]
        for at, own in zip(columns, zip(*sums)) if is_low else zip(lefts, sums):
            vector = (at + k).load(lanes, count)
            for total, other in zip(own, held):
                total.value = vector.fma(other, total.value)

    with fn.loop(0, width, _COLUMNS) as n:
        columns = [weights + (n + c).at_most(width - 1) * stride for c in range(_COLUMNS)]
        sums, cursor = [[fn.variable(zero) for _ in columns] for _ in lefts], fn.variable(ahead)
        multiply_add(whole, depth - whole)  # first, since after the loop LLVM would spill the sums for it
        with fn.loop(0, whole, lanes) as k:
            multiply_add(k, None)
        totals: list[Value] = []
        for first in range(0, height, 4):
            vectors = [total.value for own in sums[first : first + 4] for total in own]
            totals += packs.split(packs.totals(vectors), _COLUMNS)
        for is_edge in fn.switch((width - n < _COLUMNS).cast("zext", "i64"), (0, 1)):
            for r, total in enumerate(totals[:height]):
                to, count = result + (result_stride * r + n), width - n if is_edge else None
                to.store(to.load(_COLUMNS, count) + total, count)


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
