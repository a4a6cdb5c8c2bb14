"""The shared routine for products: rows are cut into tiles whose sums stay in registers."""

from collections.abc import Callable, Sequence

from cellfuse.cpu.llvm.builder import BF16, I8, I64, PTR, VOID, Function, Int, Pointer, Type, Value
from cellfuse.cpu.plan.machine import Machine, fitting

SPAN_WORDS = 3  # a span of the left operand: its address, the stride of its rows, its length
CHAINS = 8  # independent sums that hide the latency of two multiply-add units
_LINE_BITS = 512


def parameters(real: Type, looks_ahead: bool = False) -> tuple[Type | None, ...]:
    return None, *(I8, None) * looks_ahead, I64, None, None, *(real, None) * 3


def product(
    fn: Function,
    width: int,
    machine: Machine,
    real: Type,
    paired: bool,
    halved: bool = False,
    looks_ahead: bool = False,
) -> None:
    """For a panel of `width` vectors.

    With `paired`, each word of both operands is two bfloat16 values. With `halved`, of the weights.

    If it `looks_ahead`, it is also given the address of the next panel and a `prefetch_share`, and its tiles
    prefetch that panel between them. Otherwise the first tile waits for memory, and the others leave it idle.
    """
    vector = real.times(machine.lanes(real.bits // 8))
    tallest = machine.tile_rows(width, temporaries=(width + 1) * halved)  # for the words, and a mask

    def tile(own: Function, height: int) -> None:
        room = fitting(tallest // height + 1) // 2 if halved else CHAINS
        _tile(own, height, width, vector, min(chains_for(height * width), room), paired, halved)

    over_tiles(fn, tallest, parameters(real, looks_ahead), tile)


def prefetch_share(rows: Value, width: int, machine: Machine) -> Value:
    """The bytes to prefetch for each row and k. A tile asks for one line at a time, so it skips none."""
    even = rows.fn.value(width * machine.vector_bytes - 1) // rows + 1
    return even.at_most(-(-_LINE_BITS // 8 // machine.tile_rows(width)))


def over_tiles(
    fn: Function, tallest: int, types: Sequence[Type | None], body: Callable[[Function, int], None]
) -> None:
    """Cut the rows of a product into tiles, and have `body` write a function for each height.

    The arguments start with the rows, and end with the result and the addend.
    """
    rows, *operands, result, result_stride, addend, addend_stride = fn.arguments
    done = fn.variable(0)
    with fn.repeat(lambda: done.value < rows):
        row = done.value
        left = rows - row
        # The last two tiles share their rows evenly; a very low one would wait on its loads.
        height = (left <= tallest).select(left, (left < 2 * tallest).select((left + 1) >> 1, tallest))
        own = result + row * result_stride, result_stride, addend + row * addend_stride, addend_stride
        for case in fn.switch(height, range(1, tallest + 1)):
            tile = Function(fn.module, f"{fn.name}_{case}", types)
            body(tile, case)
            fn.call(tile.name, VOID, row, *operands, *own)
        done.value = row + height


def chains_for(sums: int) -> int:
    """Into how many parts along k to split so many sums."""
    return 1 if sums >= CHAINS else 2 if sums > 2 else 4


def prefetch_addend(fn: Function, addend: Pointer, stride: Value, height: int, columns: int) -> None:
    with fn.when(stride.ne(0)), fn.loop(0, height) as i:
        for column in range(0, columns, _LINE_BITS // addend.element.bits):
            (addend + (i * stride + column)).prefetch()


def _tile(
    fn: Function, height: int, width: int, vector: Type, chains: int, paired: bool, halved: bool
) -> None:
    row, *ahead, spans, count, k_stride, right, right_stride, result, result_stride, addend, addend_stride = (
        fn.arguments
    )
    lanes, cells = vector.lanes, [(r, c) for r in range(height) for c in range(width)]
    run = max(chains, 1 + halved)
    sums = [{cell: fn.variable(fn.value(0, vector)) for cell in cells} for _ in range(chains)]
    prefetch_addend(fn, addend, addend_stride, height, width * lanes)

    weights = fn.variable(right)
    if ahead:
        (panel, share), depth = ahead, fn.variable(0)
        with fn.loop(0, count) as i:
            depth.value += spans[i * SPAN_WORDS + 2]
        is_due = row * share < width * lanes * right.element.bits // 8
        cursor = fn.variable(is_due.select(panel + row * share * depth.value, right.pointing_to(I8)))
        advance = is_due.select(share * height, 0)
    with fn.loop(0, count) as i:
        span = spans + i * SPAN_WORDS
        stride, length = span[1], span[2]
        left = span.pointing_to(PTR)[0].pointing_to(vector.times(0)) + row * stride
        # `expect` hides that the offsets are multiples, or LLVM would add them up again for every k.
        lefts = [left + (stride * r).intrinsic("expect", 0) for r in range(height)]

        def accumulate(chain: int, k: Value, is_odd: Int) -> None:
            columns = [(weights.value + c * lanes).load(lanes) for c in range(width)]
            columns = [_half(column, fn.value(is_odd)) for column in columns] if halved else columns
            weights.value += right_stride * (is_odd if halved else 1)
            if ahead:
                cursor.value.prefetch(2)
                cursor.value += advance
            for r in range(height):
                factor = lefts[r][k if halved else k * k_stride].splat(lanes)
                for c in range(width):
                    sums[chain][r, c].value = _multiply_add(
                        factor, columns[c], sums[chain][r, c].value, paired
                    )

        whole = length & -run
        with fn.loop(0, whole, run) as k:
            for j in range(run):
                accumulate(j % chains, k + j, j & 1)
        if run > 1:
            with fn.loop(whole, length) as k:
                accumulate(0, k, k & 1)

    totals = {cell: pairwise_sum([chain[cell].value for chain in sums]) for cell in cells}
    for has_addend in fn.switch(addend.exists.cast("zext", "i64"), (0, 1)):
        for (r, c), total in totals.items():
            extra = (addend + (addend_stride * r + c * lanes)).load(lanes) if has_addend else None
            (result + (result_stride * r + c * lanes)).store(total if extra is None else total + extra)


def _half(words: Value, is_upper: Value) -> Value:
    """One of the two bfloat16 values in each word, as float32."""
    bits = words.cast("bitcast", "i32")
    return is_upper.ne(0).select(bits & 0xFFFF0000, bits << 16).cast("bitcast", "float")


def _multiply_add(a: Value, b: Value, total: Value, paired: bool) -> Value:
    if not paired:
        return a.fma(b, total)
    halves = (x.reinterpret(BF16.times(2 * x.type.lanes)) for x in (a, b))
    return a.fn.call("llvm.x86.avx512bf16.dpbf16ps.512", total.type, total, *halves)


def pairwise_sum(values: list[Value]) -> Value:
    half = len(values) // 2
    return pairwise_sum(values[:half]) + pairwise_sum(values[half:]) if half else values[0]
