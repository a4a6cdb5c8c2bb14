"""Emit a sweep for a few rows: a loop nest whose innermost axis runs in vectors.

Its body works on several vectors, an op at a time. An activation is a long chain of dependent
instructions, and a processor does not look far enough ahead to overlap one vector's with the next one's.
"""

import operator
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial, reduce
from itertools import islice
from typing import Any

from cellfuse.cpu.emit import maths
from cellfuse.cpu.emit.frame import Frame
from cellfuse.cpu.emit.inline import InlineProducts, operand_groups
from cellfuse.cpu.llvm import packs
from cellfuse.cpu.llvm.builder import I32, Int, Pointer, Value, Variable
from cellfuse.cpu.llvm.packs import Pack
from cellfuse.ir import randomness, views
from cellfuse.ir.node import Draw, Node, Op, Pointwise, Window, walk
from cellfuse.schedule.stages import Sweep, Total, Write

_COMBINE: dict[str, Callable[[Value, Value], Value]] = {
    **dict.fromkeys((Op.SUM, Op.CUMSUM), operator.add),
    Op.MAX: maths.maximum,
}
_MAX_BODY = 320  # ops × vectors; more would only take longer to compile
_LOOK_AHEAD = 64  # nodes


class SweepEmitter:
    def __init__(
        self,
        frame: Frame,
        sweep: Sweep,
        addresses: Sequence[Mapping[Any, Pointer]],
        keys: Sequence[Mapping[Draw, tuple[Value, Value]]],
        leads: Mapping[Any, Value],
    ) -> None:
        """For each row, `addresses` has its part of each buffer, and `keys` its keys for each random op.

        `leads` says how far ahead to prefetch some of the buffers.
        """
        self.frame, self.fn, self.sweep, self.addresses, self.keys = frame, frame.fn, sweep, addresses, keys
        self.rows, self.lanes = len(addresses), frame.library.lanes
        self.leads = leads
        self.writes_of: dict[Node, list[int]] = {}  # as places among the sweep's writes
        for i, write in enumerate(sweep.writes):
            self.writes_of.setdefault(write.value, []).append(i)
        self.indices: list[Value] = []
        self.running: dict[Write, list[Variable]] = {}  # each row's reductions along the innermost axis

    def emit(self, units: tuple[Value, Value] | None, slabs: tuple[Int, Int] | None, is_usual: bool) -> None:
        """`units` limits the innermost axis to a range that starts at a whole vector, and `slabs` the first.

        Code for left-over rows (not `is_usual`) is kept short.
        """
        fn, lanes = self.fn, self.lanes
        *outer, width = self.sweep.shape or (1,)
        step = lanes * self._vectors(-(-width // lanes), is_usual)
        bounds = [slabs if slabs and not axis else (0, size) for axis, size in enumerate(outer)]
        loop = partial(fn.loop, is_tight=bool(outer))  # the lines of a matrix are short, and many
        with ExitStack() as loops:
            self.indices = [loops.enter_context(loop(*own)) for own in bounds]
            vector = self.frame.real.times(min(lanes, packs.fitting(width)))
            for write in self.sweep.writes:
                if write.axis == len(outer):
                    self.running[write] = [fn.variable(fn.value(write.neutral, vector)) for _ in self.keys]
            tail = width % (lanes if units else step)
            if units:
                start, stop = units[0], units[1].at_most(width - tail)
                for size in dict.fromkeys((step, lanes)):
                    end = stop - (stop - start) % size
                    with loop(start, end, size) as unit:
                        self._body(unit, size)
                    start = end
            elif width >= step:
                with loop(0, width - tail, step) as unit:
                    self._body(unit, step)
            if tail:
                if units:
                    loops.enter_context(fn.when(units[1].eq(width)))
                self._body(fn.value(width - tail), tail)
            for write, totals in self.running.items():
                for row, total in enumerate(totals if write.combine is not Op.CUMSUM else ()):
                    result = _folded(total.value, 1, _COMBINE[write.combine])
                    self._address(write.into, write.window, row, 0)[0].store(result)

    def _vectors(self, total: int, is_usual: bool) -> int:
        """How many of a row's `total` vectors the body takes."""
        sweep, machine = self.sweep, self.frame.plan.machine
        if sweep.products:
            groups = operand_groups(sweep.products, machine.sums)
            most = machine.sums // max(len(group) for _, group in groups)
        elif is_usual and any(map(_is_slow, sweep.nodes)):
            most = 2
        else:
            most = 1
        most = max(1, min(most, _MAX_BODY // (len(sweep.nodes) + len(sweep.writes) + 1)) // self.rows)
        return -(-total // -(-total // most))

    def _body(self, unit: Value, count: int) -> None:
        fn, tile = self.fn, packs.cover(self.rows, unit, count, self.lanes)
        types = [self.frame.real.times(pack.lanes * len(pack.rows)) for pack in tile]
        values: dict[Node, list[Value]] = {}
        if self.sweep.products:
            values = InlineProducts(self.frame, self.sweep.products, tile, self._operand).emit()

        def value_of(node: Node) -> list[Value]:
            if node.number is not None:
                return [fn.value(node.number, type) for type in types]
            if node not in values:
                values[node] = [self._load(*views.unwrap(node), pack) for pack in tile]
            return values[node]

        def write(nodes: Collection[Node]) -> None:
            """At once, to free the registers. A sweep never reads what it writes."""
            for i in sorted(i for node in nodes for i in self.writes_of.get(node, ())):
                own = self.sweep.writes[i]
                self._write_tile(own, tile, value_of(own.value))

        for batch in _batches(self.sweep, self.frame.plan.machine.overlap // len(tile)):
            writers: list[Callable[[], Value]] = []
            for node in batch:
                if node.op is Op.RANDOM:
                    writers += [partial(self._uniform, node, pack) for pack in tile]
                elif node.op is Op.IOTA:
                    writers += [partial(self._positions, pack) for pack in tile]
                else:
                    writers += [partial(maths.OPS[node.op], *x) for x in zip(*map(value_of, node.args))]
            results = iter(fn.interleave(writers))
            values |= {node: [next(results) for _ in tile] for node in batch}
            write(batch)
        write([node for node in self.writes_of if node not in self.sweep.nodes])

    def _load(self, buffer: Node, window: Window, pack: Pack) -> Value:
        def load(row: int) -> Value:
            address, stride = self._address(buffer, window, row, pack.unit)
            self._prefetch(buffer, address, stride, pack)
            # The kernel's own buffers may be read past their ends; no result depends on those lanes.
            is_free = stride == 1 and buffer in self.frame.plan.buffers.places
            return packs.load(address, stride, pack.lanes, pack.lanes if is_free else pack.used)

        if self.addresses[0][buffer] is self.addresses[-1][buffer]:
            return packs.joined([load(0)] * len(pack.rows))
        return packs.joined([load(row) for row in pack.rows])

    def _write_tile(self, write: Write, tile: list[Pack], vectors: list[Value]) -> None:
        for pack, vector in zip(tile, vectors):
            if not isinstance(write.into, Total):
                for row, own in zip(pack.rows, packs.split(vector, pack.lanes)):
                    self._write(write, own, row, pack)
            elif not pack.rows.start:  # all rows go to one place
                column = reduce(operator.add, [v for p, v in zip(tile, vectors) if p.unit is pack.unit])
                self._write(write, _folded(column, pack.lanes, operator.add), 0, pack)

    def _write(self, write: Write, value: Value, row: int, pack: Pack) -> None:
        fn, plan, count = self.fn, self.frame.plan, pack.used
        address, stride = self._address(write.into, write.window, row, pack.unit)
        self._prefetch(write.into, address, stride, pack)
        if write in self.running:
            total = self.running[write][row]
            lanes = total.value.type.lanes
            if count < lanes:
                padding = fn.value(write.neutral, value.type)
                value = value.shuffle([i if i < count else pack.lanes for i in range(lanes)], padding)
            if write.combine is not Op.CUMSUM:
                total.value = _COMBINE[write.combine](total.value, value)
                return
            value = total.value + _prefix_sums(value)
            total.value = value.shuffle([lanes - 1] * lanes)
        elif write.combine is Pointwise.ADD:
            value += packs.load(address, stride, pack.lanes, count)
        elif write.combine is not Pointwise.COPY:
            is_first = self.indices[write.axis].eq(0)
            earlier = address + is_first.select(0, -write.window.strides[write.axis])
            combined = _COMBINE[write.combine](packs.load(earlier, stride, pack.lanes, count), value)
            value = is_first.select(value, combined)
        elif write.into is write.value and not self.indices:
            count = pack.lanes  # a buffer is padded, and a load need not wait for a store without a mask
        packs.store(address, stride, value, count, plan.machine.has_masks)

    def _prefetch(self, buffer: Any, address: Pointer, stride: int, pack: Pack) -> None:
        if buffer in self.leads and stride == 1 and pack.lanes == self.lanes:
            (address + self.leads[buffer]).prefetch()

    def _operand(self, node: Node, row: int) -> Pointer:
        buffer, window = views.unwrap(node)
        return self.addresses[row][buffer] + window.offset

    def _address(self, buffer: Any, window: Window, row: int, unit: Int) -> tuple[Pointer, int]:
        """Of one element, and the stride of the innermost axis."""
        *outer, inner = window.strides or (0,)
        start = self.addresses[row][buffer] + sum(i * stride for i, stride in zip(self.indices, outer))
        return start + unit * inner + window.offset, inner

    def _positions(self, pack: Pack) -> Value:
        lanes = self.fn.vector([*range(pack.lanes)] * len(pack.rows), self.frame.real)
        return self.fn.value(pack.unit).cast("sitofp", self.frame.real.scalar).splat(lanes.type.lanes) + lanes

    def _uniform(self, node: Node, pack: Pack) -> Value:
        strides = views.dense(node.shape).strides
        first = self.fn.value(sum(i * stride for i, stride in zip(self.indices, strides)) + pack.unit)
        lanes = self.fn.vector([*range(pack.lanes)] * len(pack.rows), I32)
        low, high = (
            packs.joined([self.keys[row][node.attr][half].splat(pack.lanes) for row in pack.rows])
            for half in range(2)
        )
        bits = randomness.bits(low, high, first.cast("trunc", "i32").splat(lanes.type.lanes) + lanes)
        return bits.cast("sitofp", self.frame.real.scalar) * 2.0**-randomness.BITS


def _is_slow(node: Node) -> bool:
    return node.op in maths.HIGH_LATENCY


def _batches(sweep: Sweep, most: int) -> Iterator[list[Node]]:
    """The nodes in an order of computing them. Up to `most` slow ones that are independent come together."""
    waiting = OrderedDict(sweep.nodes)  # a dict would search for its first item past all that have gone

    def needs(node: Node) -> list[Node]:
        return [found for found in walk(node.args, lambda n: n not in waiting) if found in waiting]

    while waiting:
        batch = [next(iter(waiting))]
        for other in islice(waiting, 1, _LOOK_AHEAD) if _is_slow(batch[0]) else ():
            if len(batch) < most and _is_slow(other) and not any(map(_is_slow, needs(other))):
                batch.append(other)
        for own in [*([node] for node in dict.fromkeys(n for one in batch for n in needs(one))), batch]:
            yield own
            for node in own:
                del waiting[node]


def _folded(vector: Value, lanes: int, combine: Callable[[Value, Value], Value]) -> Value:
    while vector.type.lanes > lanes:
        vector = combine(*packs.split(vector, vector.type.lanes // 2))
    return vector


def _prefix_sums(vector: Value) -> Value:
    lanes, shift = vector.type.lanes, 1
    while shift < lanes:
        zero = vector.fn.value(0, vector.type)
        vector += vector.shuffle([i - shift if i >= shift else lanes for i in range(lanes)], zero)
        shift *= 2
    return vector
