"""Emit contractions, gathers and scatters for a tile of rows."""

import math
from collections.abc import Callable, Sequence

from cellfuse.gpu.emit.memory import Memory, Span
from cellfuse.gpu.emit.source import conjunction
from cellfuse.gpu.emit.tiles import Slabs, Tile
from cellfuse.ir import gather, views
from cellfuse.ir.contraction import factors, sizes_of
from cellfuse.ir.node import Node, Op, Shape, Window


def emit_nest(memory: Memory, node: Node, tile: Tile) -> str:
    """The value of `node` for one tile."""
    out = memory.out
    counters = [*tile.indices, tile.unit][: len(node.shape)]
    bases = [views.unwrap(arg)[0] for arg in node.args]

    def load(base: Node, window: Window, counters: Sequence[str], terms: Slabs, *more: str) -> str:
        steps = [f"{counter} * {stride}" for counter, stride in zip(counters, window.strides) if stride]
        axes = [tile.unit, *(own.indices[axis] for own in (tile.slabs, terms) for axis in own.axes)]
        index = " + ".join([*(f"0 * {axis}" for axis in axes), *steps, *more])
        inside = conjunction(terms.inside, tile.slabs.inside, tile.inside)
        count = terms.depth * tile.slabs.depth * tile.units
        span = Span(tile.share.rows, index, window.offset, inside, count, (0, base.size), "rows")
        return out.let(f"tl.broadcast_to({memory.load(base, span)}, {terms.shape + tile.sizes})")

    if node.op is Op.GATHER:
        (window, stride), last = gather.window(node), gather.count(node) - 1
        place = load(bases[1], views.unwrap(node.args[1])[1], counters, Slabs([]))
        place = out.let(f"tl.minimum(tl.where({place} > 0, {place}, 0.0), {2.0**40}).to(tl.int64)")
        return load(bases[0], window, counters, Slabs([]), f"tl.minimum({place}, {last}) * {stride}")

    if node.op is Op.SCATTER:  # each element looks for its values, so that sums have a fixed order
        kept, shape = dict(zip(node.attr, counters[1:])), node.args[0].shape

        def add_matches(terms: Slabs, total: str) -> str:
            summed = iter(terms.indices)
            own = [kept.get(axis) or next(summed) for axis in range(len(shape))]
            term, place = (load(base, views.unwrap(a)[1], own, terms) for base, a in zip(bases, node.args))
            return f"{total} + tl.where({place} == {counters[0]}, {term}, 0.0)"

        depth = tuple(size for axis, size in enumerate(shape) if axis not in kept)
        return _summed(memory, tile, depth, add_matches)

    def add_products(terms: Slabs, total: str) -> str:
        a, b = (
            load(base, factor.window(len(sizes_of(node))), counters + terms.indices, terms)
            for base, factor in zip(bases, factors(node))
        )
        return f"tl.fma({a}, {b}, {total})"

    return _summed(memory, tile, node.attr.depth, add_products)


def _summed(memory: Memory, tile: Tile, depth: Shape, add: Callable[[Slabs, str], str]) -> str:
    """As many terms at once as the tile leaves room for."""
    out, count = memory.out, tile.share.stack(math.prod(depth), tile.sizes)
    total = out.let(f"tl.zeros({(count,) * (count > 1) + tile.sizes}, {memory.real})", "total")
    with tile.share.loops(depth, range(len(depth)), tile.sizes) as terms:
        out.line(f"{total} = {add(terms, total)}")
    return out.let(f"tl.sum({total}, 0)") if count > 1 else total
