"""Emit the gradients of shared inputs: sum them block by block, and write them out.

Each team has its own sums. With one team, the last product that adds to a sum writes the gradient itself.
With more, all threads add up the teams' copies, each thread some rows of every matrix.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from itertools import groupby
from typing import Any, NamedTuple

from cellfuse.cpu.emit.frame import Frame
from cellfuse.cpu.llvm.builder import Int, Pointer, Value
from cellfuse.cpu.plan.sums import Accumulator, Weight
from cellfuse.cpu.plan.tiles import columns
from cellfuse.ir import views
from cellfuse.ir.graph import Gradient, Store
from cellfuse.ir.node import Matrix, Node, Window
from cellfuse.schedule.buffers import LINE, Space, round_up
from cellfuse.schedule.stages import Total

_TOKENS = 256  # of one pass of a weight gradient: its right operand should stay in cache


class _Kind(NamedTuple):
    """What the code for one a' @ b depends on. The gates of a cell are of one kind, and share a loop."""

    weights: Node
    matrix: Matrix  # with an offset of 0
    pitch: int  # of its accumulator
    repeats: int
    spaces: tuple[Space, ...]  # of a and b
    starts_sum: bool
    is_direct: bool  # whether it ends the sum, and can write that into the gradient


class _Places(NamedTuple):
    """The offsets of one a' @ b: in a team's accumulators, in the gradient, and in a token's record.

    They are numbers in a table, and values once they are loaded from it.
    """

    sums: Any
    gradient: Any
    a: Any
    b: Any


def clear_totals(frame: Frame) -> None:
    with frame.fn.loop(frame.thread, frame["threads"], frame.threads) as worker:
        own = frame.pointer("worker_space") + worker * frame["worker_stride"]
        frame.fill(own, 0, 2 * frame.records[Space.TOTAL])


def accumulate(frame: Frame, opens: Value, closes: Value) -> None:
    """Add a block's part, while its values are in cache. A team's first block `opens`; its last `closes`."""
    fn, lanes = frame.fn, frame.library.lanes
    # Summing in two levels keeps rounding errors small, however long the sequence.
    with fn.loop(0, frame.records[Space.TOTAL], lanes) as i:
        block, grand = frame.bases[Space.TOTAL] + i, frame.grand_totals + i
        grand.store(grand.load(lanes) + block.load(lanes))
        block.store(fn.value(0, frame.real.times(lanes)))
    if not frame.plan.sums.size:
        return
    frame.team_barrier()
    for weight in frame.plan.sums.weights:
        for kind, group in groupby(_outers(frame, weight), lambda outer: outer[0]):
            rows = [places for _, places in group]
            table = fn.table(rows)
            with fn.loop(0, len(rows)) as i:
                _add_passes(frame, kind, _Places(*table(i)), opens, closes)


def _outers(frame: Frame, weight: Weight) -> Iterator[tuple[_Kind, _Places]]:
    for into in weight.parts:
        matrix = into.matrix._replace(offset=0)
        for i, pair in enumerate(into.pairs):
            spaces, offsets = zip(*map(frame.place, pair))
            is_direct = weight.is_direct and i == len(into.pairs) - 1
            kind = _Kind(
                into.weights, matrix, into.pitch, pair[0].size // matrix.k, spaces, i == 0, is_direct
            )
            yield kind, _Places(into.offset, into.matrix.offset, *offsets)


def _add_passes(frame: Frame, kind: _Kind, places: _Places, opens: Value, closes: Value) -> None:
    repeats, passes = kind.repeats, ((frame.tokens + (_TOKENS - 1)) // _TOKENS).at_least(1)
    # Where each token holds a matrix, a pass may as well run down that.
    is_by_token = (frame.tokens > 0) & (frame.tokens < repeats) if repeats > 1 else None
    count = _either(is_by_token, frame.tokens, passes * repeats)
    with frame.fn.loop(0, count) as i:
        is_first = opens & i.eq(0 if kind.starts_sum else -1)
        is_final = closes & i.eq(count - 1) & frame["teams"].eq(1) if kind.is_direct else None
        first, last = (n * frame.tokens // passes for n in (i % passes, i % passes + 1))
        token, repeat = _either(is_by_token, i, first), _either(is_by_token, 0, i // passes)
        operands = []
        for space, offset, width in zip(kind.spaces, (places.a, places.b), (kind.matrix.k, kind.matrix.n)):
            address = frame.bases[space] + (token * frame.records[space] + offset + repeat * width)
            operands.append((address, _either(is_by_token, width, frame.records[space])))
        _add_outer(
            frame, kind, places, operands, _either(is_by_token, repeats, last - first), is_first, is_final
        )


def _either(condition: Value | None, chosen: Int, other: Int) -> Any:
    return other if condition is None else condition.select(chosen, other)


def _add_outer(
    frame: Frame,
    kind: _Kind,
    places: _Places,
    operands: list[tuple[Pointer, Int]],
    tokens: Value,
    is_first: Value,
    is_final: Value | None,
) -> None:
    """This member's rows of a' @ b, over so many `tokens`. Each operand has their stride."""
    fn, library, matrix, is_paired = frame.fn, frame.library, kind.matrix, frame.plan.precision.is_paired
    panels = columns(matrix.n, library.lanes, frame.plan.machine.panel_vectors)
    table, (low, high), ((left, left_stride), (right, right_stride)) = (
        fn.table(panels),
        frame.share(matrix.k),
        operands,
    )
    left, depth = left + low, tokens
    if is_paired:
        depth, pitch = (tokens + 1) >> 1, round_up(matrix.k, LINE) | LINE
        library.pack(fn, frame.pairs, pitch, left, (tokens, high - low, left_stride, 1))
        left, left_stride = frame.pairs, pitch
    spans, sums = (
        frame.spans([(left, left_stride, depth)]),
        frame.accumulators + (places.sums + low * kind.pitch),
    )
    to: tuple[Pointer, Int] = sums, kind.pitch
    if is_final is not None:
        gradient = frame.tensor(Gradient(kind.weights))[0] + (low * matrix.k_stride + places.gradient)
        to = is_final.select(gradient, sums), is_final.select(matrix.k_stride, kind.pitch)
    with fn.loop(0, len(panels)) as panel:
        column, vectors = table(panel)
        if is_final is not None:  # a gradient has no padding, so its last panel overlaps the one before
            column = is_final.select(column.at_most(matrix.n - vectors * library.lanes), column)
        own: tuple[Pointer, Int] = right + column, right_stride
        if is_paired:
            own = left + depth * left_stride, vectors * library.lanes
            library.pack(fn, *own, right + column, (tokens, own[1], right_stride, 1))
        addend = is_first.select(fn.null(frame.real), sums + column), is_first.select(0, kind.pitch)
        result, widths = (to[0] + column, to[1]), (width for _, width in panels)
        library.product(fn, vectors, widths, high - low, spans, own, result, addend, is_transposed=True)


def write(frame: Frame) -> None:
    """Sum the copies of all teams straight into the tensors that autograd gets."""
    fn = frame.fn
    for i, (weights, parts, totals, is_tiled, is_direct) in enumerate(frame.plan.sums.weights):
        to = frame.tensor(Gradient(weights))[0]
        if parts and not is_tiled:
            frame.fill(to, *frame.share_among_all(weights.size))
            frame.full_barrier()
        if parts:
            _write_parts(frame, to, parts, is_tiled, is_direct)
        if totals:
            if is_tiled:
                frame.full_barrier()
            with fn.when(frame.thread.eq(fn.value(i) % frame.threads)):
                if not parts:
                    frame.fill(to, 0, weights.size)
                for store in totals:
                    _add_total(frame, store)


def _write_parts(
    frame: Frame, to: Pointer, parts: list[Accumulator], is_tiled: bool, is_direct: bool
) -> None:
    fn = frame.fn
    table = fn.table([(part.offset, part.pitch, *part.matrix) for part in parts])
    with fn.loop(0, len(parts)) as i:
        start, pitch, offset, k, n, k_stride, n_stride = table(i)
        # Rows of a matrix that share memory, as those of a broadcast weight do, go to one thread.
        is_aliased = k_stride.eq(0)
        low, high = frame.share_among_all(is_aliased.select(1, k))
        shape = (high - low) * is_aliased.select(k, 1), n, k_stride, n_stride
        source = frame.pointer("team_space") + (low * pitch + start), pitch
        with fn.when(frame["teams"] > int(is_direct)):
            copies = frame["teams"], frame["team_stride"]
            frame.library.collect(fn, to + (low * k_stride + offset), shape, source, copies, not is_tiled)
        if not is_tiled:
            frame.full_barrier()


def _add_total(frame: Frame, store: Store) -> None:
    shape = (1, 1, *store.value.shape)[min(len(store.value.shape), 2) :]
    window = Window(store.window.offset, (0, 0, *store.window.strides)[-len(shape) :])
    to = frame.tensor(store.target)[0] + window.offset
    source = frame.pointer("worker_space") + frame.plan.buffers.places[Total(store.value)].offset
    with ExitStack() as loops:
        for size, stride, own in zip(shape[:-2], window.strides, views.dense(shape).strides):
            index = loops.enter_context(frame.fn.loop(0, size))
            to, source = to + index * stride, source + index * own
        copies = frame["threads"], frame["worker_stride"]
        frame.library.collect(
            frame.fn, to, (*shape[-2:], *window.strides[-2:]), (source, shape[-1]), copies, True
        )
