"""Tiles: the part of a sweep that a program takes at once, and the values that it has in registers.

A tile is [rows, units]. A sweep with several axes has one such slab for each index along its outer axes, and
takes several at once, as [slabs, rows, units], so that their loads are in flight together.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from cellfuse.gpu.emit.memory import Rows, Span
from cellfuse.gpu.emit.source import Writer, conjunction
from cellfuse.gpu.layouts import power_of_two
from cellfuse.ir import views
from cellfuse.ir.node import Node, Shape, Window

BLOCK = 1024  # elements of a slab that a program takes at once, if it cannot take whole rows
_WHOLE = 16  # the most elements of a whole tile for each thread
_STACKED = 8  # likewise, of a tile of slabs


class Slabs(NamedTuple):
    """Where a program is in a nest of loops, some of whose axes it takes `depth` indices of at once."""

    indices: list[str]
    axes: Collection[int] = ()  # whose indices are tiles
    depth: int = 1
    first: str = "0"  # the number of the first of those at hand
    inside: str | None = None  # which of them exist

    @property
    def shape(self) -> Shape:
        return (self.depth,) if self.axes else ()


class Tile(NamedTuple):
    share: "Share"
    shape: Shape
    slabs: Slabs  # along the outer axes
    unit: str  # [1, count]: along the last one
    units: int
    inside: str | None  # which of those exist, if not all do
    is_whole: bool  # it is all that the program has of the sweep, so it is in no loop

    @property
    def indices(self) -> list[str]:
        return self.slabs.indices

    @property
    def sizes(self) -> Shape:
        """The shape of its values in the kernel."""
        return (*self.slabs.shape, self.share.rows.height, self.units)

    def span(self, window: Window, is_reduced: bool = False) -> Span:
        """If it `is_reduced` along the last axis, it has one element for each row and slab."""
        axes = list(zip([*self.indices, self.unit], window.strides or (0,)))[: -1 if is_reduced else None]
        terms = [index if stride == 1 else f"{index} * {stride}" for index, stride in axes if index != "0"]
        inside = conjunction(self.slabs.inside, None if is_reduced else self.inside)
        count = self.slabs.depth * (1 if is_reduced else self.units)
        owner = (self.shape, window) if self.share.members > 1 else "rows"
        extent = views.extent(self.shape, window)
        return Span(self.share.rows, " + ".join(terms) or "0", window.offset, inside, count, extent, owner)

    def first_slab(self) -> "Tile":
        """Of a tile whose slabs lie along one axis."""
        indices = [self.slabs.first if i in self.slabs.axes else own for i, own in enumerate(self.indices)]
        return self._replace(slabs=Slabs(indices))


class Share(NamedTuple):
    """What one program takes of a phase: some rows, and one of `members` ranges of their units."""

    out: Writer
    rows: Rows
    members: int
    warps: int
    fewest: int = 1  # units of a tile that has more than one
    is_wide: bool = False  # it takes all its units at once, however many

    def count(self, width: int) -> int:
        return max(self.fewest, power_of_two(-(-width // self.members))) if width > 1 else 1

    def is_whole(self, shape: Shape) -> bool:
        elements = self.rows.height * self.count(shape[-1] if shape else 1)
        return len(shape) < 2 and (self.is_wide or elements <= _WHOLE * 32 * self.warps)

    def whole(self, shape: Shape) -> Tile:
        count = self.count(shape[0] if shape else 1)
        return self._tile(shape, Slabs([]), f"member * {count}" if self.members > 1 else "0", count, True)

    @contextmanager
    def outer_loops(self, shape: Shape, stacked: Sequence[int] = ()) -> Iterator[Slabs]:
        """The axes that may be `stacked` are the innermost loop."""
        with self.loops(shape[:-1], stacked, (self.rows.height, self._block(shape))) as slabs:
            yield slabs

    def stack(self, total: int, slab: Shape) -> int:
        """How many of `total` slabs of that shape it takes at once."""
        return max(1, min(power_of_two(total), _STACKED * 32 * self.warps // math.prod(slab)))

    @contextmanager
    def loops(self, sizes: Shape, stacked: Sequence[int], slab: Shape) -> Iterator[Slabs]:
        """Around values that have the shape `slab` for each index."""
        out, total = self.out, math.prod(sizes[axis] for axis in stacked)
        count = self.stack(total, slab)
        stacked = stacked if count > 1 else ()
        with ExitStack() as loops:
            indices = ["" if i in stacked else loops.enter_context(out.loop(n)) for i, n in enumerate(sizes)]
            if not stacked:
                yield Slabs(indices)
                return
            first = loops.enter_context(out.loop(total, count))
            number, stride = out.once(f"{first} + tl.arange(0, {count})[:{', None' * len(slab)}]", "slab"), 1
            for axis in reversed(stacked):
                is_alone = sizes[axis] == total
                indices[axis] = number if is_alone else out.once(f"{number} // {stride} % {sizes[axis]}", "j")
                stride *= sizes[axis]
            yield Slabs(indices, stacked, count, first, out.once(f"{number} < {total}", "inside"))

    @contextmanager
    def inner_loop(self, shape: Shape, slabs: Slabs) -> Iterator[Tile]:
        if self.is_whole(shape):
            yield self.whole(shape)
            return
        with self.out.loop(shape[-1], count := self._block(shape)) as first:
            yield self._tile(shape, slabs, first, count, False)

    def _block(self, shape: Shape) -> int:
        return min(self.count(shape[-1] if shape else 1), BLOCK // self.rows.height)

    def _tile(self, shape: Shape, slabs: Slabs, first: str, count: int, is_whole: bool) -> Tile:
        width = shape[-1] if shape else 1
        unit = self.out.once(f"{first} + tl.arange(0, {count})[None, :]", "unit")
        # A team has members enough for its widest phase, so in others some may have nothing.
        is_full = width == count * self.members if is_whole else width % count == 0
        inside = None if is_full else self.out.once(f"{unit} < {width}", "inside")
        return Tile(self, shape, slabs, unit, count, inside, is_whole)


class Registers:
    """The whole tiles that are at hand. A program may have a value for its rows, and for its units."""

    def __init__(self) -> None:
        self._names: dict[tuple[Node, str, int], str] = {}

    def get(self, node: Node, share: Share) -> str | None:
        return self._names.get((node, share.rows.row, share.members))

    def set(self, node: Node, share: Share, name: str) -> None:
        self._names[node, share.rows.row, share.members] = name
