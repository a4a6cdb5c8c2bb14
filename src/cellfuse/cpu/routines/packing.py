"""The shared routines that move weights: into the layout that tiles read, and their gradients back.

Each converts between formats as it goes, so a weight is read once and written once. With `paired`,
a packed word holds two bfloat16 values that are neighbours along k.
"""

from cellfuse.cpu.llvm.builder import BF16, F32, Function, Pointer, Value, round_to_bfloat

_AHEAD = 32  # rows that a copy prefetches; each is too short a run for the processor to foresee


def pack(fn: Function, lanes: int, paired: bool, has_bfloat: bool) -> None:
    to, pitch, source, depth, width, k_stride, n_stride = fn.arguments
    group, pairs = 2 if paired else 1, _pairs if has_bfloat else _rounded_pairs
    whole = depth // group  # rows of words that have all their values

    def along_n(k: Value, n: Value, count: int, is_half_empty: bool = False) -> Value:
        first = source + (k * group * k_stride + n * n_stride)
        if not paired:
            return first.load(count)
        low = round_to_bfloat(first.load(count)) >> 16
        high = 0 if is_half_empty else round_to_bfloat((first + k_stride).load(count)) & 0xFFFF0000
        return (low | high).cast("bitcast", "float")

    def along_k(k: Value, n: Value) -> Value:
        first = source + (n * n_stride + k * group)
        return pairs(first.load(lanes), (first + lanes).load(lanes)) if paired else first.load(lanes)

    is_copy, is_transpose = n_stride.eq(1), n_stride.ne(1) & k_stride.eq(1)
    # Vectors do what they can. Where one would run past an edge, it steps back and overlaps the last.
    in_vectors = (width >= lanes) & (is_copy | (is_transpose & (whole >= lanes)))
    with fn.when(in_vectors & is_copy), fn.loop(0, whole) as k, fn.loop(0, width, lanes) as n:
        n = n.at_most(width - lanes)
        (source + ((k + _AHEAD) * group * k_stride + n + (lanes - 1))).prefetch(2)
        (to + ((k + _AHEAD) * pitch + n)).prefetch(2)
        (to + (k * pitch + n)).store(along_n(k, n, lanes))
    with fn.when(in_vectors & is_transpose), fn.loop(0, width, lanes) as n, fn.loop(0, whole, lanes) as k:
        n, k = n.at_most(width - lanes), k.at_most(whole - lanes)
        for i in range(lanes):  # the processor would not foresee so many short runs
            (source + ((n + (lanes + i)) * n_stride + k * group)).prefetch(2)
            (to + ((k + (2 * lanes + i)) * pitch + n)).prefetch(2)
        for i, vector in enumerate(_transposed([along_k(k, n + i) for i in range(lanes)])):
            (to + ((k + i) * pitch + n)).store(vector)
    with fn.when(in_vectors ^ 1), fn.loop(0, whole) as k, fn.loop(0, width) as n:
        (to + (k * pitch + n)).store(along_n(k, n, 1))
    if paired:
        with fn.when((depth & 1).ne(0)), fn.loop(0, width) as n:
            (to + (whole * pitch + n)).store(along_n(whole, n, 1, is_half_empty=True))


def pair_rows(fn: Function, lanes: int) -> None:
    """Round the rows of a left operand to pairs. It reads and writes up to two vectors past their ends."""
    to, pitch, source, stride, rows, depth = fn.arguments

    def load(row: Pointer, k: Value) -> Value:
        return fn.first(depth - k, lanes).select((row + k).load(lanes), 0)

    with fn.loop(0, rows) as r, fn.loop(0, depth, 2 * lanes) as k:
        row = source + r * stride
        (to + (r * pitch + (k >> 1))).store(_pairs(load(row, k), load(row, k + lanes)))


def collect(fn: Function, lanes: int) -> None:
    to, depth, width, k_stride, n_stride, source, pitch, copies, copy_stride, add = fn.arguments
    whole = n_stride.eq(1).select(width & -lanes, 0)
    with fn.loop(0, depth) as k:
        for count, start, stop in ((lanes, 0, whole), (1, whole, width)):
            with fn.loop(start, stop, count) as n:
                first, target = source + (k * pitch + n), to + (k * k_stride + n * n_stride)
                total = fn.variable(first.load(count))
                with fn.loop(1, copies) as copy:
                    total.value += (first + copy * copy_stride).load(count)
                with fn.when(add.ne(0)):
                    total.value += target.load(count)
                target.store(total.value)


def _pairs(first: Value, second: Value) -> Value:
    """Two vectors of float32 as one of words."""
    lanes = first.type.lanes
    halves = first.fn.call("llvm.x86.avx512bf16.cvtne2ps2bf16.512", BF16.times(2 * lanes), second, first)
    return halves.reinterpret(F32.times(lanes))


def _rounded_pairs(first: Value, second: Value) -> Value:
    """The same, on a processor that has no instruction for it."""
    halves = round_to_bfloat(first.shuffle(range(2 * first.type.lanes), second)) >> 16
    return halves.cast("trunc", "i16").reinterpret(first.type)


def _transposed(square: list[Value]) -> list[Value]:
    """Each round swaps the off-diagonal blocks of one size."""
    lanes, block = len(square), 1
    while block < lanes:
        low = [lanes + i - block if i & block else i for i in range(lanes)]
        high = [lanes + i if i & block else i + block for i in range(lanes)]
        square = [
            square[i & ~block].shuffle(high if i & block else low, square[i | block]) for i in range(lanes)
        ]
        block *= 2
    return square
