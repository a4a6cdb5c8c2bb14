"""Loads and stores: where a kernel finds each value, and under which parameter the driver passes that memory.

Tensors of tokens are [T, B, size]. Inner values lie in the arrays of `cellfuse.gpu.places`. Those with a
record for each token of the block are in the order of time, as the caller's tensors are.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch

from cellfuse.gpu.design import Array, Design, Place
from cellfuse.gpu.emit.source import TYPES, Access, Writer, conjunction, plus
from cellfuse.gpu.places import Needs, Places
from cellfuse.ir.graph import Gradient, Next, Output
from cellfuse.ir.node import Node, Op, Port, Role
from cellfuse.schedule.stages import Stage, Total

ALIGNED = "_aligned"  # ends the name of a second parameter for an array, through which operands are loaded
_CARRIED = (Role.STATE, Role.STATE_GRAD)


class Rows(NamedTuple):
    """The names of [height, 1] values, or of scalars, that say which tokens a tile has."""

    height: int
    row: str
    position: str  # of the step in its block
    valid: str  # the row exists


class Span(NamedTuple):
    """The elements of a buffer that a tile touches, in each of its rows."""

    rows: Rows
    elements: str  # their positions, less `offset`
    offset: int
    inside: str | None  # which of them exist, if not all do
    units: int
    extent: tuple[int, int]
    owner: Hashable | None

    def only(self, condition: str) -> "Span":
        return self._replace(inside=conjunction(self.inside, condition))


class Edge(NamedTuple):
    """A state outside its loop, in a tensor with one record for each row."""

    name: str
    size: int
    offset: int = 0
    is_callers: bool = False  # then it may be in 16 bits


class _Location(NamedTuple):
    buffer: Hashable
    base: str
    dtype: torch.dtype
    record: str | None  # its number; None if all rows share it
    size: int
    offset: int = 0
    period: int | None = None


class Memory:
    def __init__(self, design: Design, stage: Stage, needs: Needs, places: Places | None) -> None:
        """Without `places` it writes a draft, which only adds to `needs`."""
        self.out, self.design, self.stage, self.needs, self.places = Writer(), design, stage, needs, places
        self.real = "tl." + TYPES[design.precision.compute]
        self.operand = "tl." + TYPES[design.precision.products]

    def anew(self) -> "Memory":
        """For another kernel."""
        return Memory(self.design, self.stage, self.needs, self.places)

    def time(self, rows: Rows) -> str:
        steps, begin, reverse = map(self.out.parameter, ("steps", "begin", "reverse"))
        step = f"{begin} + {rows.position}"
        return self.out.once(f"{step} + {reverse} * ({steps} - 1 - 2 * ({step}))", "time")

    def flag(self, name: str, rows: Rows, is_set: bool = True) -> str:
        """A test of a parameter, for each row. Triton 3.9's interpreter takes no scalar in a mask."""
        return f"({self.out.parameter(name)} + 0 * {rows.row} {'!=' if is_set else '=='} 0)"

    def live(self, rows: Rows) -> str:
        """Which rows exist and have their step."""
        out, time = self.out, self.time(rows)
        lengths, is_ragged = out.parameter("lengths", torch.int64), self.flag("is_ragged", rows)
        given = f"tl.load({lengths} + {rows.row}, {rows.valid} & {is_ragged}, steps)"
        length = out.once(f"tl.where({rows.valid}, {given}, 0)", "length")
        return out.once(f"{time} < {length}", "live")

    def shared(self, node: Node) -> str:
        return self.out.parameter(f"input{node.attr.number}", self.design.precision.inputs[node.attr.number])

    def load(self, buffer: Any, span: Span) -> str:
        """In the format of the loop. It may have one row, if all share it."""
        if _is_inner(buffer):
            self.needs.values[buffer].add(self.stage)
            where = self._inner(self.places.values[buffer] if self.places else None, span.rows)
        else:
            where = self._outer(buffer, span.rows)
        value = self._load(where, span)
        is_wide = where.dtype is self.design.precision.compute and not isinstance(buffer, Edge)
        return value if is_wide else self.out.let(f"{value}.to({self.real})")

    def load_operand(self, node: Node, span: Span) -> str:
        """In the format of products."""
        self.needs.operands[node].add(self.stage)
        where = self._inner(self.places.operands[node][0] if self.places else None, span.rows)
        return self._load(
            where._replace(base=self.out.parameter(where.base + ALIGNED, where.dtype, True)), span
        )

    def store(self, buffer: Any, span: Span, value: str) -> None:
        """To all of its places. Past a row's length, what leaves the kernels is zero."""
        rows, shift = span.rows, int(isinstance(buffer, Next))
        if shift:
            buffer, rows = buffer.of, rows._replace(position=f"({rows.position} + {self.stage.direction})")
        if isinstance(buffer, Total):
            self.needs.totals[buffer] = "token_totals"
        if not isinstance(buffer, (Node, Total)):
            is_zeroed = isinstance(buffer, Output) or (
                isinstance(buffer, Gradient) and buffer.of.role is Role.TOKEN
            )
            self._store(self._outer(buffer, rows), span, self.zeroed(value, rows) if is_zeroed else value, 0)
        elif self.places:
            own = [self.places.values[buffer]] if buffer in self.places.values else []
            for place in own + self.places.operands.get(buffer, []):  # type: ignore[arg-type]
                is_zeroed = place.array in ("block_operands", "token_totals")
                self._store(
                    self._inner(place, rows), span, self.zeroed(value, rows) if is_zeroed else value, shift
                )

    def zeroed(self, value: str, rows: Rows) -> str:
        return self.out.once(f"tl.where({self.live(rows)}, {value}, 0.0)", "v")

    def row_total(self, total: Total) -> Edge:
        """Where a sum that was kept in registers goes."""
        self.needs.totals[total] = "row_totals"
        if not self.places:
            return Edge("row_totals", 0)
        return Edge("row_totals", self.places.arrays["row_totals"].record, self.places.values[total].offset)

    def note_weights(self, count: int) -> None:
        """The last line has loaded so many."""
        size = count * self.design.precision.products.itemsize
        self.out.touched(Access("weights", (0, 0), None, False, 0, None, size))

    def _inner(self, place: Place | None, rows: Rows) -> _Location:
        if not (place and self.places):
            return _Location(None, "draft", self.design.precision.compute, None, 0)
        count, is_ring = self.out.parameter("rows"), place.array.startswith("ring")
        slot = (
            f"({rows.position} & 1)" if is_ring else f"({self.time(rows)} - {self.out.parameter('earliest')})"
        )
        where = self._own(place, self.places.arrays[place.array], f"{slot} * {count} + {rows.row}")
        return where._replace(period=2 if is_ring else None)

    def _own(self, place: Place, array: Array, record: str) -> _Location:
        # Triton gives an aligned tile another layout than the caller's tensors get. In a loop, wider loads
        # would not pay for the trips through shared memory from one layout to the other.
        base = self.out.parameter(place.array, array.dtype, is_aligned=not self.stage.direction)
        return _Location(place, base, array.dtype, record, array.record, place.offset)

    def _outer(self, buffer: Any, rows: Rows) -> _Location:
        design, precision = self.design, self.design.precision
        if isinstance(buffer, Edge):
            # Triton compiles for the dtype that a tensor turns out to have. This is the likely one.
            dtype = precision.outputs[0] if buffer.is_callers and precision.outputs else precision.compute
            base = self.out.parameter(buffer.name, dtype)
            return _Location(buffer, base, dtype, rows.row, buffer.size, buffer.offset, period=1)
        node = buffer.of if isinstance(buffer, Gradient) else buffer
        role, number = (
            (None, node.number) if isinstance(node, Output) else node if isinstance(node, Port) else node.attr
        )
        record = None if role is Role.SHARED else rows.row
        if role not in (Role.SHARED, Role.ROW):
            record = f"{self.time(rows)} * {self.out.parameter('rows')} + {rows.row}"
        if role is Role.TAPE:
            return self._own(design.tape[number], design.tapes[design.tape[number].array], str(record))
        if role in (None, Role.OUTPUT_GRAD):
            name, dtype = "output_grad" if role else "output", precision.outputs[number]
            size = design.programs.loop.step.outputs[number].size
        else:
            name, dtype, size = "input" if node is buffer else "gradient", precision.inputs[number], node.size
        base = self.out.parameter(f"{name}{number}", dtype)
        return _Location(base, base, dtype, record, size, period=1 if role is Role.ROW else None)

    def _address(self, where: _Location, span: Span) -> tuple[str, str | None]:
        """And the mask. Neighbours share a tile of addresses and differ by a constant, to save registers."""
        out, start, masks = self.out, where.base, [span.inside]
        if where.record:
            start = out.once(f"{start} + {out.once(where.record, 'token')} * {where.size}", "record")
            masks.insert(0, span.rows.valid)
        mask = conjunction(*masks)
        address = plus(out.once(f"{start} + ({span.elements})", "at"), where.offset + span.offset)
        return address, out.once(mask, "mask") if mask else None

    def _load(self, where: _Location, span: Span) -> str:
        address, mask = self._address(where, span)
        # Another program may have written it; the first-level cache wouldn't know.
        is_written = where.base.startswith(("ring", "block", "gradient"))
        options = [address, *([mask, "0.0"] if mask else []), *['cache_modifier=".cg"'] * is_written]
        value = self.out.let(f"tl.load({', '.join(options)})")
        self._note(where, span, False, 0)
        return value

    def _store(self, where: _Location, span: Span, value: str, shift: int) -> None:
        address, mask = self._address(where, span)
        self.out.line(f"tl.store({address}, {value}, {mask})")
        self._note(where, span, True, shift)

    def _note(self, where: _Location, span: Span, is_store: bool, shift: int) -> None:
        size = (span.rows.height if where.record else 1) * span.units * where.dtype.itemsize
        self.out.touched(Access(where.buffer, span.extent, span.owner, is_store, shift, where.period, size))


def _is_inner(buffer: Any) -> bool:
    return isinstance(buffer, Node) and (buffer.op is not Op.INPUT or buffer.role in _CARRIED)
