"""Emit the products of a loop. All gates of a member's units go in one wide `dot`.

With one narrow `dot` for each gate, the warps would each hold a copy of the same weights. Where the depth
allows, each warp takes its own part of it, for all columns, and so reads only that part of the operand.
"""

from contextlib import nullcontext

import torch

from cellfuse.gpu.emit.memory import Memory, Span
from cellfuse.gpu.emit.tiles import Registers, Tile
from cellfuse.gpu.layouts import Keep, Layout, power_of_two
from cellfuse.ir import build, views
from cellfuse.schedule.stages import Product

_WARP_COLUMNS, _WARP_DEPTH = 8, 16  # of a tensor core's tile
_MAX_SPLIT_COLUMNS = 128  # each warp has sums for all of them
_RESIDENT_DEPTH, _STREAMED_DEPTH = 256, 32  # of one `dot`
_DOTS_IN_FLIGHT = 4


class ProductEmitter:
    def __init__(self, memory: Memory, product: Product, layout: Layout, tile: Tile) -> None:
        self.memory, self.out, self.product, self.layout, self.tile = (
            memory,
            memory.out,
            product,
            layout,
            tile,
        )
        self.rows, self.gates = layout.rows, power_of_two(len(product.parts))
        self.columns = tile.units * self.gates
        design = memory.design
        self.is_tf32 = design.gpu.allows_tf32 and design.precision.products is torch.float32
        is_narrow = layout.is_resident and self.columns < _WARP_COLUMNS * layout.warps
        has_tensor_cores = self.is_tf32 or design.precision.products.itemsize == 2
        # Beyond this, adding up the warps' sums would move more than sharing the operand saves.
        gains = has_tensor_cores and self.columns <= min(_MAX_SPLIT_COLUMNS, product.depth // 2)
        is_deep = product.parts[0].attr[0].k >= _WARP_DEPTH * layout.warps
        self.splits = layout.warps if is_deep and (is_narrow or gains) else 1
        # These depend on no step, and so are loaded before the loop.
        self._held = [
            (term, first, self._weights(term, str(first)))
            for term, matrix in enumerate(product.parts[0].attr if layout.is_resident else ())
            for first in range(0, matrix.k, self._depth(term))
        ]

    def _depth(self, term: int) -> int:
        limit = _RESIDENT_DEPTH if self.layout.is_resident else _STREAMED_DEPTH
        return max(_WARP_DEPTH * self.splits, min(limit, power_of_two(self.product.parts[0].attr[term].k)))

    def _depths(self, term: int, is_left: bool) -> str:
        """The k of each element of a tile of the operand, or of the weights."""
        own, axes = self._depth(term) // self.splits, "None, :" if is_left else ":, None"
        if self.splits == 1:
            return self.out.once(f"tl.arange(0, {own})[{axes}]", "k")
        starts = f"tl.arange(0, {self.splits})[:, None, None] * {own}"
        return self.out.once(f"{starts} + tl.arange(0, {own})[None, {axes}]", "k")

    def _weights(self, term: int, first: str) -> str:
        out, parts = self.out, self.product.parts
        k = out.once(f"{first} + {self._depths(term, False)}", "k")
        column = out.once(f"tl.arange(0, {self.columns})[None, :]", "column")
        unit = out.once(f"member * {self.tile.units} + {column} // {self.gates}", "unit")
        inside = out.let(f"({k} < {parts[0].attr[term].k}) & ({unit} < {self.tile.shape[0]})", "mask")
        # Gates that lie in one tensor with the same strides need only one load.
        kinds: dict[tuple[str, int, int], dict[int, int]] = {}
        for gate, part in enumerate(parts):
            _, source, matrix = build.terms(part)[term]
            kind = self.memory.shared(source), matrix.k_stride, matrix.n_stride
            kinds.setdefault(kind, {})[gate] = matrix.offset
        loads = []
        for (pointer, k_stride, n_stride), offsets in kinds.items():
            is_gate = {gate: f"({column} % {self.gates} == {gate})" for gate in offsets}
            offset = " + ".join(f"tl.where({is_gate[gate]}, {start}, 0)" for gate, start in offsets.items())
            address = f"{pointer} + ({offset}) + {k} * {k_stride} + {unit} * {n_stride}"
            mask = f"{inside} & ({' | '.join(is_gate.values())})"
            loads.append(f"tl.load({address}, {mask}, 0.0).to({self.memory.real})")
        weights = self._for_dot(f"({' + '.join(loads)}).to({self.memory.operand})", "w")
        if not self.layout.is_resident:
            self.memory.note_weights(self._depth(term) * self.tile.units * len(parts))
        return weights

    def _for_dot(self, value: str, stem: str = "v") -> str:
        """The interpreter can convert to bfloat16, but not compute in it."""
        is_interpreted = self.memory.design.gpu.is_interpreted
        return self.out.let(f"{value}.to({self.memory.real})" if is_interpreted else value, stem)

    def emit(self, registers: Registers, repeat: str) -> list[str]:
        """The results for this member's units, one [rows, units] tile for each part."""
        out, held = self.out, self._held
        shape = (self.splits, self.rows, self.columns)[self.splits == 1 :]
        total = out.let(f"tl.zeros({shape}, {self.memory.real})", "z")
        for i in range(0, len(held), _DOTS_IN_FLIGHT):
            # ptxas fetches the operands of all dots in a basic block first, and would spill those of many.
            is_many = len(held) > 2 * _DOTS_IN_FLIGHT and self.layout.keeps is not Keep.WEIGHTS
            with out.block(f"if rows > -{i}") if is_many else nullcontext():
                self._held_dots(total, held[i : i + _DOTS_IN_FLIGHT], registers, repeat)
        for term, matrix in enumerate(() if held else self.product.parts[0].attr):
            with out.loop(matrix.k, self._depth(term)) as start:
                self._dot(total, self._left(term, start, registers, repeat), self._weights(term, start))
        if self.splits > 1:
            # `tl.sum` would leave every warp with all sums. This way each thread adds up its own.
            flat = f"tl.reshape(tl.permute({total}, (1, 2, 0)), ({self.rows}, {self.columns * self.splits}))"
            total = out.let(" + ".join(self._dealt(out.let(flat), self.columns, self.splits)))
        elif self.gates == 1:
            # This ends the tensor cores' layout, to which Triton would convert all that the step loads.
            even, odd = self._dealt(total, self.columns // 2, 2)
            total = out.let(f"tl.reshape(tl.join({even}, {odd}), {shape})")
        return self._dealt(total, self.tile.units, self.gates)[: len(self.product.parts)]

    def _held_dots(
        self, total: str, held: list[tuple[int, int, str]], registers: Registers, repeat: str
    ) -> None:
        lefts = [self._left(term, str(first), registers, repeat) for term, first, _ in held]
        for left, (_, _, weights) in zip(lefts, held):
            # If an operand comes straight from shared memory, Triton fetches the weights from there too.
            self._dot(
                total,
                f"({left} + tl.zeros_like({left}))" if self.layout.keeps is Keep.WEIGHTS else left,
                weights,
            )

    def _left(self, term: int, first: str, registers: Registers, repeat: str) -> str:
        operand, depth, chunk = (
            self.product.operands[term],
            self.product.parts[0].attr[term].k,
            self._depth(term),
        )
        k, rows, share = self._depths(term, True), self.tile.share.rows, self.tile.share
        is_whole = (
            share.members == self.splits == 1 and operand.shape == (depth,) and share.count(depth) == chunk
        )
        if is_whole and (tile := registers.get(operand, share)):
            return self._for_dot(f"tl.where({k} < {depth}, {tile}, 0.0).to({self.memory.operand})")
        base, window = views.unwrap(operand)
        is_inside = depth % chunk == 0 or (first.isdigit() and int(first) + chunk <= depth)
        inside = None if is_inside else f"({first} + {k} < {depth})"
        start, is_fixed = f"{repeat} * {depth} + {first}", first.isdigit() and repeat == "0"
        index, offset = (k, int(first)) if is_fixed else (f"{k} + ({start})", 0)
        span = Span(
            rows, index, window.offset + offset, inside, chunk, views.extent(operand.shape, window), None
        )
        return self._for_dot(self.memory.load_operand(base, span))

    def _dot(self, total: str, left: str, right: str) -> None:
        options = f'input_precision="{"tf32" if self.is_tf32 else "ieee"}", out_dtype={self.memory.real}'
        self.out.line(f"{total} = tl.dot({left}, {right}, {total}, {options})")

    def _dealt(self, tile: str, width: int, count: int) -> list[str]:
        """`count` tiles of that width. Column c of `tile` goes to number c % count."""
        if count == 1:
            return [tile]
        pairs = self.out.let(f"tl.split(tl.reshape({tile}, ({self.rows}, {width * count // 2}, 2)))")
        even, odd = (self._dealt(self.out.let(f"{pairs}[{i}]"), width, count // 2) for i in (0, 1))
        return [own for pair in zip(even, odd) for own in pair]
