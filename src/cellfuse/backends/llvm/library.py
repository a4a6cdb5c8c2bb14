"""The routines that all kernels share: the tiled product, packing, summing, and the barrier.

They know no sizes, so they are compiled once for each processor and dtype, and a new cell only pays
for its own pointwise code.
"""

import hashlib
from collections.abc import Sequence

from cellfuse.backends.llvm.builder import (
    F32,
    F64,
    I32,
    I64,
    PTR,
    VOID,
    Function,
    Int,
    Module,
    Pointer,
    Value,
)
from cellfuse.backends.llvm.target import Target

SPAN_WORDS = 3  # a span of the left operand: its address, the stride of its rows, its length
_CHAINS = 8  # independent sums that hide the latency of two multiply-add units
_SPINS = 2000  # before a waiting thread offers its core to others
_LINE_BYTES = 64


class Library:
    def __init__(self, target: Target, itemsize: int) -> None:
        self.target, self.machine = target, target.machine
        self.real, self.lanes = {4: F32, 8: F64}[itemsize], target.machine.lanes(itemsize)
        tag = hashlib.sha256(repr((target, itemsize)).encode()).hexdigest()[:8]
        self.names = {name: f"cellfuse_{name}_{tag}" for name in ("product", "pack", "collect", "barrier")}

    def product(
        self,
        fn: Function,
        vectors: Int,
        rows: Int,
        spans: tuple[Pointer, int],
        k_stride: Int,
        right: tuple[Pointer, Int],
        result: tuple[Pointer, Int],
        addend: tuple[Pointer, Int],
    ) -> None:
        """result[rows, vectors] = left @ right + addend, where the addend may be null.

        The left operand is `spans` side by side. Each other pair is an address and the stride of its rows.
        """
        fn.call(self.names["product"], VOID, vectors, rows, *spans, k_stride, *right, *result, *addend)

    def pack(self, fn: Function, to: Pointer, pitch: Int, source: Pointer, matrix: Sequence[Int]) -> None:
        """Copy a matrix, given as (k, n, k_stride, n_stride), into rows `pitch` apart."""
        fn.call(self.names["pack"], VOID, to, pitch, source, *matrix)

    def collect(
        self,
        fn: Function,
        to: Pointer,
        matrix: Sequence[Int],
        source: Pointer,
        pitch: Int,
        copies: Sequence[Int],
        add: Int,
    ) -> None:
        """The reverse of `pack`, summing (count, stride) `copies` of the source; onto the target if `add`."""
        fn.call(self.names["collect"], VOID, to, *matrix, source, pitch, *copies, add)

    def barrier(self, fn: Function, counter: Pointer, goal: Value) -> None:
        """Count this thread in, and wait until the counter, which only grows, has reached `goal`."""
        fn.call(self.names["barrier"], VOID, counter, goal)

    def source(self) -> Module:
        module = Module(self.target.has_fma)
        real = self.real
        self._product(
            Function(module, self.names["product"], (None, None, I64, None, None, *(real, None) * 3))
        )
        self._pack(Function(module, self.names["pack"], (real, None, real, *[None] * 4)))
        self._collect(Function(module, self.names["collect"], (real, *[None] * 4, real, *[None] * 4)))
        self._barrier(Function(module, self.names["barrier"], (I64, None)))
        return module

    def _product(self, fn: Function) -> None:
        (
            vectors,
            rows,
            spans,
            count,
            k_stride,
            right,
            right_stride,
            result,
            result_stride,
            addend,
            addend_stride,
        ) = fn.arguments
        for width in fn.switch(vectors, range(1, self.machine.panel_vectors + 1)):
            tallest = self.machine.tile_rows(width)
            done = fn.variable(0)
            with fn.repeat(lambda: done.value < rows):  # noqa: B023
                row = done.value
                left = rows - row
                # The last two tiles share their rows evenly; a very low one would wait on its loads.
                height = (left <= tallest).select(left, (left < 2 * tallest).select((left + 1) >> 1, tallest))
                moved = addend.exists.select(addend + row * addend_stride, addend)
                shared = row, spans, count, k_stride, right, right_stride
                for case in fn.switch(height, range(1, tallest + 1)):
                    tile = self._tile(fn.module, case, width)
                    fn.call(
                        tile, VOID, *shared, result + row * result_stride, result_stride, moved, addend_stride
                    )
                done.value = row + height

    def _tile(self, module: Module, height: int, width: int) -> str:
        """A function that keeps [height, width] vectors of the result in registers."""
        real, lanes = self.real, self.lanes
        name = f"{self.names['product']}_{height}x{width}"
        fn = Function(module, name, (None, I64, None, None, *(real, None) * 3))
        row, spans, count, k_stride, right, right_stride, result, result_stride, addend, addend_stride = (
            fn.arguments
        )
        cells = [(r, c) for r in range(height) for c in range(width)]
        chains = 1 if len(cells) >= _CHAINS else 2 if len(cells) > 2 else 4
        zero = fn.value(0, real.times(lanes))
        sums = [{cell: fn.variable(zero) for cell in cells} for _ in range(chains)]
        with fn.when(addend_stride.ne(0)), fn.loop(0, height) as r:
            for c in range(0, width * lanes, _LINE_BYTES * 8 // real.bits):
                (addend + (r * addend_stride + c)).prefetch()

        weights = fn.variable(right)
        with fn.loop(0, count) as i:
            span = spans + i * SPAN_WORDS
            stride, length = span[1], span[2]
            left = span.pointing_to(PTR)[0].pointing_to(real) + row * stride
            lefts = [left + stride * r for r in range(height)]

            def accumulate(chain: int, k: Value) -> None:
                columns = [(weights.value + c * lanes).load(lanes) for c in range(width)]
                weights.value += right_stride
                for r in range(height):
                    factor = lefts[r][k * k_stride].splat(lanes)
                    for c in range(width):
                        sums[chain][r, c].value = factor.fma(columns[c], sums[chain][r, c].value)

            whole = length & -chains
            with fn.loop(0, whole, chains) as k:
                for chain in range(chains):
                    accumulate(chain, k + chain)
            if chains > 1:
                with fn.loop(whole, length) as k:
                    accumulate(0, k)

        totals = {cell: _pairwise_sum([chain[cell].value for chain in sums]) for cell in cells}
        for has_addend in fn.switch(addend.exists.cast("zext", "i64"), (0, 1)):
            for (y, x), total in totals.items():
                extra = (addend + (addend_stride * y + x * lanes)).load(lanes) if has_addend else None
                (result + (result_stride * y + x * lanes)).store(total if extra is None else total + extra)
        return name

    def _pack(self, fn: Function) -> None:
        to, pitch, source, depth, width, k_stride, n_stride = fn.arguments
        lanes = self.lanes
        is_copy, is_transpose = n_stride.eq(1), n_stride.ne(1) & k_stride.eq(1)
        # Vectors do what they can. Where one would run past an edge, it steps back and overlaps the last.
        is_done = (width >= lanes) & (is_copy | (is_transpose & (depth >= lanes)))
        with fn.when(is_done & is_copy), fn.loop(0, depth) as k, fn.loop(0, width, lanes) as n:
            n = n.at_most(width - lanes)
            (to + (k * pitch + n)).store((source + (k * k_stride + n)).load(lanes))
        with fn.when(is_done & is_transpose), fn.loop(0, width, lanes) as n, fn.loop(0, depth, lanes) as k:
            n, k = n.at_most(width - lanes), k.at_most(depth - lanes)
            square = [(source + ((n + i) * n_stride + k)).load(lanes) for i in range(lanes)]
            for i, vector in enumerate(_transposed(square)):
                (to + ((k + i) * pitch + n)).store(vector)
        with fn.when(is_done ^ 1), fn.loop(0, depth) as k, fn.loop(0, width) as n:
            to[k * pitch + n] = source[k * k_stride + n * n_stride]

    def _collect(self, fn: Function) -> None:
        to, depth, width, k_stride, n_stride, source, pitch, copies, copy_stride, add = fn.arguments
        whole = n_stride.eq(1).select(width & -self.lanes, 0)
        with fn.loop(0, depth) as k:
            for lanes, start, stop in ((self.lanes, 0, whole), (1, whole, width)):
                with fn.loop(start, stop, lanes) as n:
                    first, target = source + (k * pitch + n), to + (k * k_stride + n * n_stride)
                    total = fn.variable(first.load(lanes))
                    with fn.loop(1, copies) as copy:
                        total.value += (first + copy * copy_stride).load(lanes)
                    with fn.when(add.ne(0)):
                        total.value += target.load(lanes)
                    target.store(total.value)

    def _barrier(self, fn: Function) -> None:
        counter, goal = fn.arguments
        arrived = fn.variable(fn.emit(f"atomicrmw add {counter}, i64 1 acq_rel", I64) + 1)
        spins = fn.variable(0)
        with fn.repeat(lambda: arrived.value < goal):
            if self.target.is_x86:
                fn.call("llvm.x86.sse2.pause", VOID)
            else:
                fn.call("llvm.aarch64.hint", VOID, fn.value(1, I32))
            spins.value += 1
            with fn.when(spins.value > _SPINS):
                fn.call("cellfuse_sched_yield", I32)
            arrived.value = fn.emit(f"load atomic i64, {counter} acquire, align 8", I64)


def _pairwise_sum(values: list[Value]) -> Value:
    half = len(values) // 2
    return _pairwise_sum(values[:half]) + _pairwise_sum(values[half:]) if half else values[0]


def _transposed(square: list[Value]) -> list[Value]:
    """Each round swaps the off-diagonal blocks of one size."""
    lanes = len(square)
    block = 1
    while block < lanes:
        low = [i if not i & block else lanes + i - block for i in range(lanes)]
        high = [i + block if not i & block else lanes + i for i in range(lanes)]
        square = [
            square[i & ~block].shuffle(high if i & block else low, square[i | block]) for i in range(lanes)
        ]
        block *= 2
    return square
