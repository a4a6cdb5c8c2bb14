"""Emit a sweep for one row: a loop nest whose innermost axis runs in vectors."""

import operator
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from cellfuse.backends import randomness
from cellfuse.backends.llvm import maths
from cellfuse.backends.llvm.builder import I32, Function, Int, Pointer, Type, Value, Variable
from cellfuse.ir import views
from cellfuse.ir.node import Draw, Node, Window
from cellfuse.plan.schedule import Sweep, Write

_COMBINE: dict[str, Callable[[Value, Value], Value]] = {
    **dict.fromkeys(("add", "sum", "cumsum"), operator.add),
    "max": maths.maximum,
}


def _neutral(write: Write) -> float:
    return float("-inf") if write.combine == "max" else 0


class SweepEmitter:
    def __init__(
        self,
        fn: Function,
        sweep: Sweep,
        vector: Type,
        addresses: Mapping[Any, Pointer],
        keys: Mapping[Draw, tuple[Value, Value]],
    ) -> None:
        """`addresses` has this row's part of each buffer, and `keys` its keys for each random op."""
        self.fn, self.sweep, self.vector, self.addresses, self.keys = fn, sweep, vector, addresses, keys
        self.indices: list[Value] = []
        self.running: dict[Write, Variable] = {}  # reductions along the innermost axis

    def emit(self, units: tuple[Value, Value] | None) -> None:
        """`units` limits the innermost axis to a range that starts at a whole vector."""
        fn, lanes = self.fn, self.vector.lanes
        *outer, width = self.sweep.shape or (1,)
        tail = width % lanes
        with ExitStack() as loops:
            self.indices = [loops.enter_context(fn.loop(0, size)) for size in outer]
            for write in self.sweep.writes:
                if write.axis == len(outer):
                    self.running[write] = fn.variable(fn.value(_neutral(write), self.vector))
            if width >= lanes:
                start, stop = (units[0], units[1].at_most(width - tail)) if units else (0, width - tail)
                with fn.loop(start, stop, lanes) as unit:
                    self._body(unit, lanes, lanes)
            if tail:
                if units:
                    loops.enter_context(fn.when(units[1].eq(width)))
                # The narrowest vector that holds the tail is quicker, and more often needs no mask.
                self._body(width - tail, lanes if self.running else 1 << (tail - 1).bit_length(), tail)
            for write, total in self.running.items():
                if write.combine != "cumsum":
                    self._address(write.into, write.window, 0)[0].store(_across(total.value, write))

    def _body(self, unit: Int, lanes: int, count: int) -> None:
        fn, type = self.fn, self.vector.times(lanes)
        values: dict[Node, Value] = {}

        def value_of(node: Node) -> Value:
            if node.number is not None:
                return fn.value(node.number, type)
            if node not in values:
                values[node] = _load(*self._address(*views.unwrap(node), unit), lanes, count)
            return values[node]

        for node in self.sweep.nodes:
            if node.op == "random":
                values[node] = self._uniform(node, unit, type)
            else:
                values[node] = maths.apply(node.op, [value_of(arg) for arg in node.args])
        for write, value in [(write, value_of(write.value)) for write in self.sweep.writes]:
            self._write(write, value, unit, count)

    def _write(self, write: Write, value: Value, unit: Int, count: int) -> None:
        fn, lanes = self.fn, value.type.lanes
        address, stride = self._address(write.into, write.window, unit)
        if write in self.running:
            total = self.running[write]
            if count < lanes:
                value = fn.first(count, lanes).select(value, _neutral(write))
            if write.combine != "cumsum":
                total.value = _COMBINE[write.combine](total.value, value)
                return
            value = total.value + _prefix_sums(value)
            total.value = value.shuffle([lanes - 1] * lanes)
        elif write.combine == "add":
            value += _load(address, stride, lanes, count)
        elif write.combine != "set":
            is_first = self.indices[write.axis].eq(0)
            earlier = address + is_first.select(0, -write.window.strides[write.axis])
            value = is_first.select(
                value, _COMBINE[write.combine](_load(earlier, stride, lanes, count), value)
            )
        if stride == 1:
            address.store(value, count)
        else:
            for i in range(count):
                address[i * stride] = value.lane(i)

    def _address(self, buffer: Any, window: Window, unit: Int) -> tuple[Pointer, int]:
        """Of one element, and the stride of the innermost axis."""
        *outer, inner = window.strides or (0,)
        row = self.addresses[buffer] + sum(index * stride for index, stride in zip(self.indices, outer))
        return row + unit * inner + window.offset, inner

    def _uniform(self, node: Node, unit: Int, type: Type) -> Value:
        flat = (
            sum(index * stride for index, stride in zip(self.indices, views.dense(node.shape).strides)) + unit
        )
        first = self.fn.value(flat).cast("trunc", "i32")
        elements = first.splat(type.lanes) + self.fn.vector(range(type.lanes), I32)
        low, high = (key.splat(type.lanes) for key in self.keys[node.attr])
        bits = randomness.bits(low, high, elements)
        return bits.cast("sitofp", type.scalar) * 2.0**-randomness.BITS


def _load(address: Pointer, stride: int, lanes: int, count: int) -> Value:
    if stride == 0:
        return address.load().splat(lanes)
    if stride == 1:
        return address.load(lanes, count)
    if stride == -1:
        backward = (address + (1 - count)).load(lanes, count)
        return backward.shuffle([max(count - 1 - i, 0) for i in range(lanes)])
    vector = address.fn.value(0, address.number.times(lanes))
    for i in range(count):
        vector = vector.with_lane(i, address[i * stride])
    return vector


def _across(vector: Value, write: Write) -> Value:
    while (half := vector.type.lanes // 2) > 0:
        vector = _COMBINE[write.combine](vector.shuffle(range(half)), vector.shuffle(range(half, 2 * half)))
    return vector


def _prefix_sums(vector: Value) -> Value:
    lanes, shift = vector.type.lanes, 1
    while shift < lanes:
        vector += vector.shuffle(
            [i - shift if i >= shift else lanes for i in range(lanes)], vector.fn.value(0, vector.type)
        )
        shift *= 2
    return vector
