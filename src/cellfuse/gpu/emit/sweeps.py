"""Emit a sweep for a tile of rows: a loop nest whose innermost axis runs in blocks."""

import math
from collections.abc import Callable
from typing import Any

import torch

from cellfuse.gpu.emit.memory import Memory
from cellfuse.gpu.emit.nests import emit_nest
from cellfuse.gpu.emit.source import Writer, literal
from cellfuse.gpu.emit.tiles import Registers, Share, Tile
from cellfuse.ir import randomness, views
from cellfuse.ir.graph import Next
from cellfuse.ir.node import Node, Op, Pointwise, Shape, Window
from cellfuse.schedule.stages import Sweep, Total, Write

_BY_LIBDEVICE = """exp expm1 log log1p tanh erf erfc sqrt floor ceil trunc
    sin cos tan asin acos atan sinh cosh asinh acosh atanh"""
# The GPU's code for each pointwise op.
OPS = {
    **{name: f"maths.{name}({{0}})" for name in _BY_LIBDEVICE.split()},
    **{name: f"maths.{name}({{0}}, {{1}})" for name in ("pow", "atan2", "fmod", "hypot")},
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "lt": "({0} < {1}).to({real})",
    "le": "({0} <= {1}).to({real})",
    "eq": "({0} == {1}).to({real})",
    "ne": "({0} != {1}).to({real})",
    "neg": "{0} * -1.0",
    "abs": "tl.abs({0})",
    "copy": "{0}",
    "single": "{0}.to(tl.float32).to({real})",
    "where": "tl.where({0} != 0, {1}, {2})",
    "maximum": "tl.where(({0} > {1}) | ({0} != {0}), {0}, {1})",
    "minimum": "tl.where(({0} < {1}) | ({0} != {0}), {0}, {1})",
    "sigmoid": "1.0 / (1.0 + maths.exp(-{0}))",
    "round": "maths.rint({0})",
}
# In float32, Triton's own forms of these are approximate, which `floor(a / b)` would show.
_ROUNDED = {"div": "tl.div_rn({0}, {1})", "sqrt": "tl.sqrt_rn({0})"}
Carried = dict[Node | Total, str]  # what stays in registers from step to step, under these names


def rounded(memory: Memory, node: Node, value: str) -> str:
    """As backward will find it on the tape."""
    if node not in memory.design.rounded:
        return value
    return memory.out.let(f"{value}.to({memory.operand}).to({memory.real})")


class SweepEmitter:
    def __init__(
        self, memory: Memory, sweep: Sweep, share: Share, registers: Registers, carried: Carried
    ) -> None:
        """It reuses and adds to `registers`, and puts the names of next values into `carried`."""
        self.memory, self.out, self.sweep, self.share = memory, memory.out, sweep, share
        self.registers, self.carried, self.rows = registers, carried, share.rows
        self.values: dict[Node, str] = {}  # for the tile at hand
        self.running: dict[Write, str] = {}  # reductions along the innermost axis

    def emit(self) -> None:
        sweep, share = self.sweep, self.share
        with share.outer_loops(sweep.shape, _stacked_axes(sweep)) as slabs:
            for write in sweep.writes:
                if write.axis == len(slabs.indices) and not share.is_whole(sweep.shape):
                    self.running[write] = self._constant(write.neutral, (*slabs.shape, self.rows.height, 1))
                elif 0 <= write.axis < len(slabs.indices):
                    self.out.line("tl.debug_barrier()")  # it reads what the last round stored
            with share.inner_loop(sweep.shape, slabs) as tile:
                self._emit_tile(tile)
            for write, total in self.running.items():
                if write.combine is not Op.CUMSUM:
                    self._reduced(write, tile, total)

    def _constant(self, number: float, sizes: Shape) -> str:
        if self.memory.design.precision.compute is torch.float32:
            number = torch.tensor(number, dtype=torch.float64, device="cpu").float().item()
        return self.out.let(f"tl.full({sizes}, {literal(number)}, {self.memory.real})")

    def _define(self, node: Node, tile: Tile, value: str) -> None:
        self.values[node] = value
        if tile.is_whole:
            self.registers.set(node, self.share, value)

    def _value_of(self, node: Node, tile: Tile) -> str:
        if node.number is not None:
            return self._constant(node.number, tile.sizes)
        if node not in self.values:
            base, window = views.unwrap(node)
            value = self.registers.get(node, self.share) if tile.is_whole else None
            is_repeated = node.shape[-1:] == base.shape and window == Window(
                0, (0,) * len(tile.indices) + (1,)
            )
            if not base.shape or (is_repeated and tile.units == self.share.count(base.size)):
                value = value or self.registers.get(base, self.share)
            if not (value and base is node):
                value = f"{value}[None, :, :]" if value and tile.slabs.axes else value
                value = value or self.memory.load(base, tile.span(window))
                value = self.out.let(f"tl.broadcast_to({value}, {tile.sizes})")
            self._define(node, tile, value)
        return self.values[node]

    def _emit_tile(self, tile: Tile) -> None:
        out, memory = self.out, self.memory
        if nest := self.sweep.nest:
            self._define(nest, tile, emit_nest(memory, nest, tile))
        for node in self.sweep.nodes:
            if known := tile.is_whole and self.registers.get(node, self.share):
                self.values[node] = known
                continue
            if node.op is Op.RANDOM:
                value = self._uniform(node, tile)
            elif node.op is Op.IOTA:
                value = out.let(f"{self._constant(0, tile.sizes)} + {tile.unit}.to({memory.real})")
            else:
                operands = [self._value_of(arg, tile) for arg in node.args]
                formulas = OPS | _ROUNDED if memory.real == "tl.float32" else OPS
                value = out.let(formulas[node.op].format(*operands, real=memory.real))
            self._define(node, tile, rounded(memory, node, value))
        for write in self.sweep.writes:
            value, into = self._value_of(write.value, tile), write.into
            if isinstance(into, Next):  # past its length, a row's state stands still
                old = self._value_of(views.view(into.of, write.value.shape, write.window), tile)
                value = out.let(f"tl.where({memory.live(self.rows)}, {value}, {old})")
                if into.of in self.carried:
                    self.carried[into.of] = value
            if isinstance(into, Total) and into in self.carried:
                self.carried[into] = out.let(f"{self.carried[into]} + {memory.zeroed(value, self.rows)}")
            elif write.axis == len(tile.indices):
                self._reduce(write, tile, value)
            else:
                self._write(write, tile, value)

    def _reduce(self, write: Write, tile: Tile, value: str) -> None:
        """Along the innermost axis."""
        out, total = self.out, self.running.get(write)
        if tile.inside:
            value = out.let(f"tl.where({tile.inside}, {value}, {literal(write.neutral)})")
        axis = len(tile.sizes) - 1
        part = self._folded(write, value, f"{axis}, keep_dims=True")
        if write.combine is Op.CUMSUM:
            prefixes = out.let(f"{total} + " * bool(total) + f"tl.cumsum({value}, {axis})")
            self._define(write.into, tile, prefixes)  # type: ignore[arg-type]
            self.memory.store(write.into, tile.span(write.window), prefixes)
        if total:
            out.line(f"{total} = {_combined(write, total, out.let(part))}")
        elif write.combine is not Op.CUMSUM:
            self._reduced(write, tile, out.let(part))

    def _folded(self, write: Write, value: str, axis: str) -> str:
        if write.combine is not Op.MAX:
            return f"tl.sum({value}, {axis})"
        nans = self.out.let(f"tl.sum(tl.where({value} != {value}, {value}, 0.0), {axis})")
        return f"tl.max({value}, {axis}) + {nans}"  # `tl.max` alone would drop a NaN

    def _reduced(self, write: Write, tile: Tile, total: str) -> None:
        if not tile.indices:
            self.registers.set(write.into, self.share, total)  # type: ignore[arg-type]
        self.memory.store(write.into, tile.span(write.window, is_reduced=True), total)

    def _write(self, write: Write, tile: Tile, value: str) -> None:
        out, memory, into = self.out, self.memory, write.into
        if write.axis in tile.slabs.axes:
            value = out.let(f"tl.where({tile.slabs.inside}, {value}, {literal(write.neutral)})")
            value, tile = out.let(self._folded(write, value, "0")), tile.first_slab()
        span = tile.span(write.window)
        if write.combine is Pointwise.ADD and not isinstance(into, Total):
            if not tile.is_whole and sum(other.into == into for other in self.sweep.writes) > 1:
                out.line("tl.debug_barrier()")  # another thread may be adding to these through another window
            span = span._replace(rows=self.rows._replace(valid=memory.live(self.rows)))
            value = out.let(f"{memory.load(into, span)} + {value}")
        elif write.axis >= 0 and tile.indices[write.axis] != "0":
            later = f"({tile.indices[write.axis]} > 0)"
            before = span.only(later)._replace(offset=span.offset - write.window.strides[write.axis])
            value = out.let(
                f"tl.where({later}, {_combined(write, memory.load(into, before), value)}, {value})"
            )
        memory.store(into, span, value)

    def _uniform(self, node: Node, tile: Tile) -> str:
        out, rows = self.out, self.rows
        seed = out.once(f"tl.load({out.parameter('seed', torch.int64)})", "seed")
        strides = views.dense(node.shape).strides or (0,)
        flat = " + ".join(f"{i} * {stride}" for i, stride in zip([*tile.indices, tile.unit], strides))
        words = seed, f"{seed} >> 32", self.memory.time(rows), f"{rows.row} * {int(node.attr.per_row)}", flat
        low, high, time, row, element = (_Word(out, out.let(f"({word}).to(tl.uint32)")) for word in words)
        bits = randomness.bits(*randomness.keys(low, high, node.attr.stream, time, row), element)
        return out.let(f"{bits.name}.to({self.memory.real}) * {2.0**-randomness.BITS!r}")


def _stacked_axes(sweep: Sweep) -> list[int]:
    """The outer axes along which a tile may have several indices. No two of those may write one element."""
    outer = range(len(sweep.shape) - 1)
    windows = [write.window for write in sweep.writes if write.axis < 0]
    if any(0 in window.strides or views.overlaps(sweep.shape, window) for window in windows):
        return []
    scanned = {write.axis for write in sweep.writes if write.combine is Op.CUMSUM}
    reduced = {write.axis for write in sweep.writes if write.axis in outer} - scanned
    free = [axis for axis in outer if axis not in scanned | reduced]
    return max(
        [free, *([axis] for axis in sorted(reduced))],
        key=lambda axes: math.prod(sweep.shape[i] for i in axes),
    )


def _combined(write: Write, earlier: str, value: str) -> str:
    return OPS["maximum" if write.combine is Op.MAX else "add"].format(earlier, value)


def _operator(sign: str) -> Callable[["_Word", Any], "_Word"]:
    def apply(self: "_Word", other: Any) -> "_Word":
        right = other.name if isinstance(other, _Word) else f"tl.full((1, 1), {other}, tl.uint32)"
        return _Word(self.out, self.out.let(f"{self.name} {sign} {right}"))

    return apply


class _Word:
    """A 32-bit integer of the kernel, with the operators that the generator's hash is written in."""

    def __init__(self, out: Writer, name: str) -> None:
        self.out, self.name = out, name

    __add__, __mul__, __xor__, __rshift__ = map(_operator, ("+", "*", "^", ">>"))
