"""The shared routine for products: rows are cut into tiles whose sums stay in registers."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from cellfuse.cpu.llvm.builder import BF16, I8, I64, PTR, VOID, Function, Int, Pointer, Type, Value
from cellfuse.cpu.plan.machine import Machine, fitting

SPAN_WORDS = 3  # a span of the left operand: its address, its stride that is not 1, its length
CHAINS = 8  # independent sums that hide the latency of two multiply-add units
_LINE_BITS = 512


class Form(NamedTuple):
    """What a routine knows of its operands. The more strides it knows, the fewer instructions it takes."""

    width: int  # of the panel, in vectors
    is_halved: bool = False  # each word of the weights is two bfloat16 values
    # The left operand is contiguous down its rows, not along k, and the right one is not packed.
    is_transposed: bool = False
    # It is also given the address of the next panel and a `prefetch_share`, and its tiles prefetch that panel
    # between them. Otherwise the first tile waits for memory, and the others leave it idle.
    looks_ahead: bool = False


def parameters(real: Type, form: Form) -> tuple[Type | None, ...]:
    return None, *(I8, None) * form.looks_ahead, I64, None, *(real, None) * 3


def product(fn: Function, form: Form, machine: Machine, real: Type, paired: bool) -> None:
    """With `paired`, each word of both operands is two bfloat16 values."""

    def tile(own: Function, height: int) -> None:
        _tile(own, form, height, machine, paired)

    over_tiles(fn, _tallest(form, machine), parameters(real, form), tile)


def _tallest(form: Form, machine: Machine) -> int:
    return machine.tile_rows(form.width, (form.width + 1) * form.is_halved)  # for the words, and a mask


def prefetch_share(rows: Value, width: int, machine: Machine) -> Value:
    """The bytes to prefetch for each row and k. A tile asks for one line at a time, so it skips none."""
    even = rows.fn.value(width * machine.vector_bytes - 1) // rows + 1
    return even.at_most(-(-_LINE_BITS // 8 // _prefetch_period(machine) // machine.tile_rows(width)))


def gains_by_looking_ahead(rows: Value, width: int, machine: Machine) -> Value:
    """With fewer rows, the weights stream in without a pause as it is."""
    tiles = max(1, width * machine.vector_bytes // (2 * _LINE_BITS // 8))
    return rows > tiles * machine.tile_rows(width)


def _prefetch_period(machine: Machine) -> int:
    """The values of k for each prefetch."""
    return min(machine.unrolling, _LINE_BITS // 8 // machine.vector_bytes)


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
        # Tiles are as even as can be; a very low one would wait on its loads.
        early = (left % tallest).eq(0).select(tallest, tallest - 1)
        height = (left <= tallest).select(left, (left < 2 * tallest).select((left + 1) >> 1, early))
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


def _tile(fn: Function, form: Form, height: int, machine: Machine, paired: bool) -> None:
    row, *ahead, spans, count, right, right_stride, result, result_stride, addend, addend_stride = (
        fn.arguments
    )
    width, halved, lanes = form.width, form.is_halved, machine.lanes(right.element.bits // 8)
    room = _tallest(form, machine) // height if halved else machine.sums // (height * width)
    chains, vector = (
        min(chains_for(height * width), fitting(max(room, 1) + 1) // 2),
        right.element.times(lanes),
    )
    # Unrolling takes time to compile. A narrow panel is only ever a last one, and a gradient has many rows.
    is_rare = width < machine.panel_vectors or (form.is_transposed and height < _tallest(form, machine) - 1)
    run = max(chains, 2 if halved else 1 if is_rare else machine.unrolling)
    period = min(run, _prefetch_period(machine))
    cells = [(r, c) for r in range(height) for c in range(width)]
    sums = [{cell: fn.variable(fn.value(0, vector)) for cell in cells} for _ in range(chains)]
    prefetch_addend(fn, addend, addend_stride, height, width * lanes)
    if form.is_transposed:  # a gradient lies far away, so ask for the next panel's part of it
        for r, end in itertools.product(
            range(height), range(width * lanes, 0, -_LINE_BITS // right.element.bits)
        ):
            (result + (result_stride * r + (width * lanes + end - 1))).prefetch(2)

    weights, pitch = fn.variable(right), right_stride if form.is_transposed else width * lanes
    if ahead:
        (panel, share), depth = ahead, fn.variable(0)
        with fn.loop(0, count) as i:
            depth.value += spans[i * SPAN_WORDS + 2]
        is_due = row * share < width * lanes * right.element.bits // 8
        cursor = fn.variable(is_due.select(panel + row * share * depth.value, right.pointing_to(I8)))
        advance = is_due.select(share * (height * period), 0)
    with fn.loop(0, count) as i:
        span = spans + i * SPAN_WORDS
        left, stride, length = span.pointing_to(PTR)[0].pointing_to(vector.times(0)), span[1], span[2]
        if form.is_transposed:
            moving, lefts = fn.variable(left + row), []
        else:
            lefts = [left + _hidden((row + r) * stride) for r in range(height)]
        offsets = [(_multiple(stride, j), _multiple(pitch, j >> halved)) for j in range(run)]

        def accumulate(k: Value, count: int) -> None:
            for j, (in_left, in_right) in enumerate(offsets[:count]):
                columns = [(weights.value + in_right + c * lanes).load(lanes) for c in range(width)]
                if halved:
                    columns = [_half(column, j % 2 == 1) for column in columns]
                if ahead and j % period == 0:
                    cursor.value.prefetch(2)
                    cursor.value += advance
                for r in range(height):
                    factor = ((lefts[r] + k)[j] if lefts else (moving.value + in_left)[r]).splat(lanes)
                    for c in range(width):
                        total = sums[j % chains][r, c]
                        total.value = _multiply_add(factor, columns[c], total.value, paired)
                    if count > 1:
                        fn.keep_order()  # or LLVM would load so far ahead that it has to spill sums
            weights.value += pitch * (count >> halved)
            if form.is_transposed:
                moving.value += stride * count

        done: Int = 0
        for size in dict.fromkeys((run, min(run, 1 + halved), 1)):
            with fn.loop(done, done := length & -size, size) as k:
                accumulate(_hidden(k), size)

    totals = {cell: pairwise_sum([chain[cell].value for chain in sums]) for cell in cells}
    for has_addend in fn.switch(addend.exists.cast("zext", "i64"), (0, 1)):
        for (r, c), total in totals.items():
            extra = (addend + (addend_stride * r + c * lanes)).load(lanes) if has_addend else None
            (result + (result_stride * r + c * lanes)).store(total if extra is None else total + extra)


def _hidden(value: Value) -> Value:
    """LLVM would spend registers and additions on what it can tell of an offset."""
    return value.intrinsic("expect", 0)


def _multiple(stride: Int, count: int) -> Int:
    return count and (stride * count if isinstance(stride, int) else _hidden(stride * count))


def _half(words: Value, is_upper: bool) -> Value:
    """One of the two bfloat16 values in each word, as float32."""
    bits = words.cast("bitcast", "i32")
    return (bits & 0xFFFF0000 if is_upper else bits << 16).cast("bitcast", "float")


def _multiply_add(a: Value, b: Value, total: Value, paired: bool) -> Value:
    if not paired:
        return a.fma(b, total)
    halves = (x.reinterpret(BF16.times(2 * x.type.lanes)) for x in (a, b))
    return a.fn.call("llvm.x86.avx512bf16.dpbf16ps.512", total.type, total, *halves)


def pairwise_sum(values: list[Value]) -> Value:
    half = len(values) // 2
    return pairwise_sum(values[:half]) + pairwise_sum(values[half:]) if half else values[0]
