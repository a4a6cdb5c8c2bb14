"""Cut products into panels that fit the registers, and lay out the packed weights."""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from cellfuse.ir import build, views
from cellfuse.ir.graph import Outer
from cellfuse.ir.node import Matrix, Node
from cellfuse.plan.buffers import LINE, Buffers, round_up
from cellfuse.plan.machine import Machine
from cellfuse.plan.schedule import Phase, Product, Schedule

_MAX_PASSES = 16


class Panel(NamedTuple):
    """Some columns of a product. Its packed weights are a row of biases, then one row for each k."""

    vectors: int
    column: int  # in the product's buffer
    weights: int


class Patch(NamedTuple):
    """A [k, n] part of a shared input, and where it goes in the packed weights."""

    source: Node | None  # None: zeros
    matrix: Matrix
    to: int
    pitch: int


class Span(NamedTuple):
    """Columns of one operand, which are some rows of the weights."""

    operand: Node
    start: int
    length: int


@dataclass
class Tiling:
    blocks: dict[Phase, list[tuple[int, int]]]  # ranges of units; a worker takes whole ones
    panels: dict[Product, list[Panel]]
    panels_of_blocks: dict[Product, list[tuple[int, int]]]
    passes: dict[Product, list[list[Span]]]
    patches: list[Patch]
    bias_patches: list[Patch]  # added in this order
    size: int  # of the packed weights


def even_cuts(total: int, parts: int) -> list[tuple[int, int]]:
    return list(pairwise(total * i // parts for i in range(parts + 1)))


def columns(size: int, lanes: int, widest: int) -> list[tuple[int, int]]:
    """(first column, vectors) of the fewest panels that hold `size` columns, as equal as can be."""
    vectors = -(-size // lanes)
    return [(start * lanes, end - start) for start, end in even_cuts(vectors, -(-vectors // widest))]


def tile(schedule: Schedule, buffers: Buffers, machine: Machine, itemsize: int, members: int) -> Tiling:
    lanes, widest = machine.lanes(itemsize), machine.panel_vectors
    tiling = Tiling({}, {}, {}, {}, [], [], 0)
    for _, phase in schedule.phases():
        if phase.width:
            tiling.blocks[phase] = _blocks(phase.width, max(lanes * widest, LINE), members)
        for product in phase.products:
            first = buffers.places[product.parts[0]].offset
            starts = {part: buffers.places[part].offset - first for part in product.parts}
            if phase.width:
                cuts: list[tuple[int, int]] = []
                ends = [0]
                for low, high in tiling.blocks[phase]:
                    own = columns(high - low, lanes, widest)
                    cuts += [(start + low + column, n) for start in starts.values() for column, n in own]
                    ends.append(len(cuts))
                tiling.panels_of_blocks[product] = list(pairwise(ends))
            else:
                cuts = columns(sum(part.attr[0].n for part in product.parts), lanes, widest)
            tiling.panels[product] = [_pack(tiling, product, starts, *cut, lanes) for cut in cuts]
            # A pass's weights should stay in the second-level cache beside the operands that stream by.
            tiling.passes[product] = _passes(product, machine.l2 // 4 // (widest * machine.vector_bytes))
    return tiling


def _blocks(width: int, widest: int, members: int) -> list[tuple[int, int]]:
    lines = -(-width // LINE)
    count = min(lines, round_up(-(-lines * LINE // widest), members))
    return [(low * LINE, min(high * LINE, width)) for low, high in even_cuts(lines, count)]


def _pack(
    tiling: Tiling, product: Product, starts: dict[Node, int], column: int, vectors: int, lanes: int
) -> Panel:
    panel, pitch = Panel(vectors, column, tiling.size), vectors * lanes
    tiling.size += round_up((1 + product.depth) * pitch, LINE)
    if has_bias(product):
        tiling.bias_patches.append(Patch(None, Matrix(0, 1, pitch, 0, 0), panel.weights, pitch))
    for part, start in starts.items():
        low, high = max(column, start), min(column + pitch, start + part.attr[0].n)
        if low >= high:
            continue
        to = panel.weights + low - column
        for source, (offset, (stride,)) in map(views.unwrap, build.biases(part)):
            row = Matrix(offset + (low - start) * stride, 1, high - low, 0, stride)
            tiling.bias_patches.append(Patch(source, row, to, pitch))
        for _, source, matrix in build.terms(part):
            piece = matrix._replace(offset=matrix.offset + (low - start) * matrix.n_stride, n=high - low)
            tiling.patches.append(Patch(source, piece, to + pitch, pitch))
            to += matrix.k * pitch
    return panel


def has_bias(product: Product) -> bool:
    return any(build.biases(part) for part in product.parts)


def _passes(product: Product, longest: int) -> list[list[Span]]:
    count = min(-(-product.depth // longest), _MAX_PASSES)
    passes = []
    for low, high in even_cuts(product.depth, count):
        spans, start = [], 0
        for operand, _, matrix in build.terms(product.parts[0]):
            first, last = max(low, start), min(high, start + matrix.k)
            if first < last:
                spans.append(Span(operand, first - start, last - first))
            start += matrix.k
        passes.append(spans)
    return passes


class Accumulator(NamedTuple):
    """A weight's gradient while it is summed: [rows, pitch], of which `matrix.n` columns count."""

    weights: Node
    matrix: Matrix  # oriented like the accumulator
    pairs: tuple[tuple[Node, Node], ...]  # the operands that give its rows and its columns
    offset: int
    pitch: int


def accumulators(outers: tuple[Outer, ...], lanes: int) -> tuple[list[Accumulator], int]:
    """One for each distinct matrix, and their total size."""
    groups: dict[tuple[Node, Matrix], list[tuple[Node, Node]]] = {}
    for weights, matrix, a, g in outers:
        # Vectors should run along the weight's contiguous axis, unless that leaves many lanes empty.
        cost = [
            m.k * round_up(m.n, lanes) * (1 if m.n_stride == 1 else 1.15)
            for m in (matrix, matrix.transposed())
        ]
        oriented, pair = (matrix, (a, g)) if cost[0] <= cost[1] else (matrix.transposed(), (g, a))
        groups.setdefault((weights, oriented), []).append(pair)
    result, size = [], 0
    for (weights, matrix), pairs in groups.items():
        result.append(Accumulator(weights, matrix, tuple(pairs), size, round_up(matrix.n, LINE)))
        size += matrix.k * result[-1].pitch
    return result, size
