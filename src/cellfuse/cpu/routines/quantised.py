"""The shared routines for products in int8.

A column of weights is `scale × w`, with w in [-127, 127]. A row of activations is `scale × (a - zero)`,
with a in the range of the `Dot`. So their product is `scales × (Σ a w - zero × Σ w)`, where the bracket is
an exact integer. A scale is NaN if what it stands for is not finite, and then so are the results.

Packed weights are a row of scales, a row of Σ w, and a row of words for each four of k. A row of activations
is its scale, its zero, and its bytes.
"""

import contextlib
import functools
import operator
from collections.abc import Callable

from cellfuse.cpu.llvm.builder import F32, I8, I32, Function, Pointer, Type, Value, Variable
from cellfuse.cpu.plan.machine import Machine
from cellfuse.cpu.plan.narrow import HEADER_WORDS, MIN_DEPTH
from cellfuse.cpu.routines.dots import Dot
from cellfuse.cpu.routines.product import CHAINS, chains_for, over_tiles, pairwise_sum, prefetch_addend

_ROUNDER = 3 << 22  # adding it leaves a small number's nearest integer in the low bits
_ROUNDER_BITS = 0x4B400000
_LEAST_SCALE = 1e-36  # its reciprocal is finite
PRODUCT_PARAMETERS: tuple[Type | None, ...] = (None, F32, None, None, *(F32, None) * 3)


def _nearest(x: Value, factor: Value, addend: Value | float) -> Value:
    """The integer nearest to x × factor + addend, where the addend is one itself."""
    return x.fma(factor, addend + _ROUNDER).cast("bitcast", "i32") - _ROUNDER_BITS


def pack(fn: Function) -> None:
    """Quantise each column of a matrix. The last word is filled up with zeros."""
    to, pitch, source, depth, width, k_stride, n_stride = fn.arguments
    with fn.loop(0, width) as n:
        column, words = source + n * n_stride, (to + (HEADER_WORDS * pitch + n)).pointing_to(I32)
        # As integers, magnitudes keep their order, and NaN is above all.
        largest, total = fn.variable(fn.value(0, I32)), fn.variable(fn.value(0, I32))
        with fn.loop(0, depth) as k:
            largest.value = largest.value.at_least(column[k * k_stride].cast("bitcast", "i32") & 0x7FFFFFFF)
        scale = (largest.value.cast("bitcast", "float") / 127).at_least(_LEAST_SCALE)
        factor = 1 / scale
        words[((depth - 1) >> 2) * pitch] = 0
        with fn.loop(0, depth) as k:
            weight = _nearest(column[k * k_stride], factor, 0)
            (words + (k >> 2) * pitch).pointing_to(I8)[k & 3] = weight.cast("trunc", "i8")
            total.value += weight
        to[n], to.pointing_to(I32)[pitch + n] = scale + (scale - scale), total.value


def quantise_rows(fn: Function, lanes: int, dot: Dot) -> None:
    """Each row's range, widened to hold an exact zero, is spread over that of `dot`."""
    to, pitch, source, stride, rows, depth = fn.arguments
    count, levels = min(4 * lanes, MIN_DEPTH), dot.highest - dot.lowest
    with fn.loop(0, rows) as r:
        row, own = source + r * stride, to + r * pitch
        low, high = (fn.variable(fn.value(0, F32.times(count))) for _ in range(2))
        faults = fn.variable(fn.value(0, I32.times(count)))
        with fn.loop(0, depth, count) as k:  # the last vector steps back, and overlaps the one before
            x = (row + k.at_most(depth - count)).load(count)
            low.value, high.value = low.value.at_most(x), high.value.at_least(x)
            faults.value |= (x - x).cast("bitcast", "i32")
        least, most = _reduced(low.value, Value.at_most), _reduced(high.value, Value.at_least)
        scale = (most * (1 / levels) - least * (1 / levels)).at_least(_LEAST_SCALE)
        factor = 1 / scale
        zero = _nearest(-least, factor, dot.lowest)
        own[0] = scale + _reduced(faults.value, operator.or_).cast("bitcast", "float")
        own.pointing_to(I32)[1] = zero
        factors, zeros = factor.splat(count), zero.cast("sitofp", "float").splat(count)
        with fn.loop(0, depth, count) as k:
            k = k.at_most(depth - count)
            a = _nearest((row + k).load(count), factors, zeros).at_least(dot.lowest).at_most(dot.highest)
            ((own + HEADER_WORDS).pointing_to(I8) + k).store(a.cast("trunc", "i8"))


def _reduced(vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
    while half := vector.type.lanes // 2:
        vector = combine(vector.shuffle(range(half)), vector.shuffle(range(half, 2 * half)))
    return vector.lane(0)


def product(fn: Function, width: int, machine: Machine, dot: Dot) -> None:
    """As the product of floats, but the left operand is an address, a stride and a number of words."""
    tile = functools.partial(_tile, width=width, lanes=machine.lanes(4), dot=dot)
    tallest = machine.tile_rows(width, dot.temporaries, dot.parts)
    over_tiles(fn, tallest, PRODUCT_PARAMETERS, tile)


def _tile(fn: Function, height: int, width: int, lanes: int, dot: Dot) -> None:
    row, left, stride, length, right, right_stride, result, result_stride, addend, addend_stride = (
        fn.arguments
    )
    cells = [(r, c) for r in range(height) for c in range(width)]
    lefts, zero = [left + (row + r) * stride for r in range(height)], fn.value(0, I32.times(lanes))
    run = 1 if len(cells) * dot.parts >= CHAINS else chains_for(len(cells))  # words in one turn of the loop
    chains = 1 if dot.temporaries else run
    totals = {cell: fn.variable(zero) for cell in cells}
    prefetch_addend(fn, addend, addend_stride, height, width * lanes)
    weights = fn.variable((right + HEADER_WORDS * right_stride).pointing_to(I32))

    def accumulate(sums: dict[tuple[int, int], list[Variable]], k: Value) -> None:
        columns = [(weights.value + c * lanes).load(lanes) for c in range(width)]
        weights.value += width * lanes
        for r in range(height):
            activations = lefts[r].pointing_to(I32)[k + HEADER_WORDS].splat(lanes)
            for c in range(width):
                added = dot.add([own.value for own in sums[r, c]], activations, columns[c])
                for own, new in zip(sums[r, c], added):
                    own.value = new

    with fn.loop(0, length, dot.longest) if dot.longest else contextlib.nullcontext(fn.value(0)) as start:
        stop = (start + dot.longest).at_most(length) if dot.longest else length
        sums = [
            {cell: [fn.variable(zero) for _ in range(dot.parts)] for cell in cells} for _ in range(chains)
        ]
        with fn.loop(start, whole := stop & -run, run) as k:
            for i in range(run):
                accumulate(sums[i % chains], k + i)
        if run > 1:
            with fn.loop(whole, stop) as k:
                accumulate(sums[0], k)
        for cell, total in totals.items():
            total.value += pairwise_sum([dot.total([own.value for own in chain[cell]]) for chain in sums])

    for has_addend in fn.switch(addend.exists.cast("zext", "i64"), (0, 1)):
        for (r, c), total in totals.items():
            column: Pointer = right + c * lanes
            weight_sums = (column + right_stride).pointing_to(I32).load(lanes)
            offsets = lefts[r].pointing_to(I32)[1].splat(lanes) * weight_sums
            centred = (total.value - offsets).cast("sitofp", "float")
            scales = lefts[r][0].splat(lanes) * column.load(lanes)
            extra = (addend + (addend_stride * r + c * lanes)).load(lanes) if has_addend else 0
            (result + (result_stride * r + c * lanes)).store(centred.fma(scales, extra))
