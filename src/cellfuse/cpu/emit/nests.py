"""Emit the nodes that are a loop nest of their own: contractions, gathers and scatters."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from cellfuse.cpu.emit.frame import Frame
from cellfuse.cpu.llvm import packs
from cellfuse.cpu.llvm.builder import PTR, Int, Pointer, Value
from cellfuse.cpu.plan.contractions import tile_of
from cellfuse.cpu.routines.product import pairwise_sum
from cellfuse.ir import gather, views
from cellfuse.ir.contraction import factors, sizes_of
from cellfuse.ir.node import Node, Op, Shape

_MAX_UNROLLED = 80  # multiply-adds
Slabs = tuple[Int, Int] | None  # the part of the first axis that this worker takes


def emit_nest(frame: Frame, node: Node, addresses: Sequence[Mapping[Any, Pointer]], slabs: Slabs) -> None:
    """`addresses` has each row's part of each buffer. The rows share one copy of the code."""
    fn, buffers = frame.fn, [*(views.unwrap(arg)[0] for arg in node.args), node]
    table = fn.stack(PTR, len(buffers) * len(addresses))
    for i, (row, buffer) in enumerate(itertools.product(addresses, buffers)):
        (table + i).store(row[buffer])
    with fn.loop(0, len(addresses)) as turn:
        at = turn * len(buffers) if len(addresses) > 1 else 0
        a, b, to = (table[at + n].pointing_to(addresses[0][key].element) for n, key in enumerate(buffers))
        if node.op is Op.CONTRACT:
            _ContractionEmitter(frame, node).emit((a, b), to, slabs)
        elif node.op is Op.GATHER:
            _emit_gather(frame, node, a, b, to, slabs)
        else:
            _emit_scatter(frame, node, a, b, to)


def _offset(counters: Sequence[Int], strides: Sequence[int]) -> Int:
    return sum(counter * stride for counter, stride in zip(counters, strides) if stride)  # type: ignore[arg-type]


class _ContractionEmitter:
    def __init__(self, frame: Frame, node: Node) -> None:
        plan, self.fn, self.sizes, self.rank = frame.plan, frame.fn, sizes_of(node), len(node.shape)
        self.tile = tile = tile_of(node, plan.machine, plan.precision.itemsize, plan.variant.members)
        self.windows = [factor.window(len(self.sizes)) for factor in factors(node)]
        self.strides = views.dense(node.shape).strides
        self.has_masks, self.zero = plan.machine.has_masks, frame.fn.value(0, frame.real.times(tile.lanes))
        # A tile or a vector that would pass the end moves back instead, and repeats some work.
        self.spans, places = list(tile.counts), [range(n) for n in tile.counts]
        self.used = min(tile.lanes, self.sizes[tile.vector]) if tile.vector >= 0 else 1
        if 0 <= tile.vector < self.rank:
            self.spans[-1] = span = min(tile.counts[-1] * tile.lanes, node.shape[-1])
            places[-1] = [min(i * tile.lanes, span - self.used) for i in places[-1]]  # type: ignore[call-overload]
        self.cells = list(itertools.product(*places))

    def emit(self, operands: Sequence[Pointer], to: Pointer, slabs: Slabs) -> None:
        fn, starts = self.fn, list[Int]([0] * self.rank)
        with ExitStack() as loops:
            for axis in self.tile.order:
                span, (low, high) = self.spans[axis], slabs if slabs and not axis else (0, self.sizes[axis])
                start = loops.enter_context(fn.loop(low, high, span))
                starts[axis] = (
                    start if isinstance(high, int) and not high % span else start.at_most(high - span)
                )
            bases = [at + (_offset(starts, w.strides) + w.offset) for at, w in zip(operands, self.windows)]
            self.sums = [[fn.variable(self.zero) for _ in self.cells] for _ in range(self.tile.chains)]
            self.turn = 0
            self._sum(bases, self.rank)
            totals = [pairwise_sum([chain.value for chain in own]) for own in zip(*self.sums)]
            self._store(to + _offset(starts, self.strides), totals)

    def _sum(self, bases: Sequence[Pointer], loop: int, used: int | None = None) -> None:
        """Emit the summed loops from `loop` on."""
        if loop == len(self.sizes):
            self._multiply_add(bases, used or self.used)
            return
        step = self.tile.lanes if loop == self.tile.vector else 1
        rounds, is_last = self.sizes[loop] // step, loop + 1 == len(self.sizes)
        inner = math.prod(self.sizes[loop + 1 :]) * len(self.cells)

        def at(index: Int, starts: Sequence[Pointer] = bases) -> list[Pointer]:
            return [start + index * (step * w.strides[loop]) for start, w in zip(starts, self.windows)]

        group = self.tile.chains if is_last else 1
        looped = 0 if rounds * inner <= _MAX_UNROLLED else rounds - rounds % group
        if looped:
            with self.fn.loop(0, looped, group, is_tight=True) as i:
                first = at(i)
                for n in range(group):
                    self._sum(at(n, first), loop + 1)
        for n in range(looped, rounds):
            self._sum(at(n), loop + 1)
        if tail := self.sizes[loop] % step:
            self._sum(at(rounds), loop + 1, tail)

    def _multiply_add(self, bases: Sequence[Pointer], used: int) -> None:
        loaded: dict[tuple[int, Int], Value] = {}

        def load(side: int, cell: Shape) -> Value:
            strides = self.windows[side].strides
            if (key := (side, _offset(cell, strides))) not in loaded:
                stride = strides[self.tile.vector] if self.tile.vector >= 0 else 0
                loaded[key] = packs.load(bases[side] + key[1], stride, self.tile.lanes, used)
            return loaded[key]

        # The operand with more values goes by once, while the other waits in registers.
        most = max(self.windows, key=lambda w: len({_offset(cell, w.strides) for cell in self.cells}))
        sums, self.turn = self.sums[self.turn], (self.turn + 1) % len(self.sums)
        for cell, total in sorted(zip(self.cells, sums), key=lambda pair: _offset(pair[0], most.strides)):
            total.value = load(0, cell).fma(load(1, cell), total.value)

    def _store(self, to: Pointer, totals: list[Value]) -> None:
        cells, used = self.cells, self.used
        if self.tile.vector >= self.rank:
            used, sums = self.spans[-1] if self.spans else 1, packs.totals(totals)
            runs = [
                [first + min(i, used - 1) for i in range(packs.fitting(used))]
                for first in range(0, len(cells), used)
            ]
            cells, totals = cells[::used], [sums.shuffle(run) for run in runs]
        for cell, total in zip(cells, totals):
            packs.store(to + _offset(cell, self.strides), 1, total, used, self.has_masks)


def _reached(node: Node, index: Pointer, counters: Sequence[Int]) -> Int:
    """The offset in the source of a gather, or in the result of a scatter."""
    (window, stride), places = gather.window(node), views.unwrap(node.args[1])[1]
    place = index[_offset(counters, places.strides) + places.offset]
    place = (place > 0).select(place, 0).at_most(2.0**40).cast("fptosi", "i64")
    return place.at_most(gather.count(node) - 1) * stride + _offset(counters, window.strides) + window.offset


def _emit_gather(
    frame: Frame, node: Node, source: Pointer, index: Pointer, to: Pointer, slabs: Slabs
) -> None:
    fn, (window, _), places = frame.fn, gather.window(node), views.unwrap(node.args[1])[1]
    is_run = places.strides[-1:] == (0,)  # a whole line of the result has one index
    with ExitStack() as loops:
        bounds = [slabs if slabs and not axis else (0, n) for axis, n in enumerate(node.shape)]
        counters = [loops.enter_context(fn.loop(*own)) for own in bounds[: len(bounds) - is_run]]
        source += _reached(node, index, counters)
        to += _offset(counters, views.dense(node.shape).strides)
        if not is_run:
            to.store(source.load())
            return
        width, lanes = node.shape[-1], min(frame.library.lanes, packs.fitting(node.shape[-1]))
        used = min(width, lanes)
        with fn.loop(0, width, lanes) as i:
            unit = i.at_most(width - used)
            value = packs.load(source + unit * window.strides[-1], window.strides[-1], lanes, used)
            packs.store(to + unit, 1, value, used, frame.plan.machine.has_masks)


def _emit_scatter(frame: Frame, node: Node, values: Pointer, index: Pointer, to: Pointer) -> None:
    fn, shape, (own, places) = frame.fn, node.args[0].shape, (views.unwrap(arg)[1] for arg in node.args)
    is_run = places.strides[-1] == 0 and len(shape) - 1 in node.attr

    def along(size: int, emit: Callable[[Int, int, int], None]) -> None:
        """Emit for each vector of a line: its start, its lanes, and how many of those are used."""
        lanes = min(frame.library.lanes, packs.fitting(size))
        if whole := size - size % lanes:
            with fn.loop(0, whole, lanes) as i:
                emit(i, lanes, lanes)
        if whole < size:
            emit(whole, lanes, size - whole)

    def clear(i: Int, lanes: int, used: int) -> None:
        packs.store(to + i, 1, fn.value(0, frame.real.times(lanes)), used, frame.plan.machine.has_masks)

    def add(i: Int, lanes: int, used: int) -> None:
        new = packs.load(values + i * own.strides[-1], own.strides[-1], lanes, used)
        packs.store(to + i, 1, packs.load(to + i, 1, lanes, used) + new, used, frame.plan.machine.has_masks)

    along(node.size, clear)
    with ExitStack() as loops:
        counters = [loops.enter_context(fn.loop(0, size)) for size in shape[: len(shape) - is_run]]
        to += _reached(node, index, counters)
        values += _offset(counters, own.strides) + own.offset
        along(shape[-1] if is_run else 1, add)
