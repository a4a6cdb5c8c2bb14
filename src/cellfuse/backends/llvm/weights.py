"""Emit all that concerns shared inputs: packing them, and summing and writing their gradients."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack

import numpy as np

from cellfuse.backends.llvm import abi
from cellfuse.backends.llvm.builder import PTR, Int, Pointer, Type, Value
from cellfuse.backends.llvm.frame import Frame
from cellfuse.backends.llvm.library import TYPES
from cellfuse.ir import views
from cellfuse.ir.graph import Gradient, Store
from cellfuse.ir.node import Node, Window
from cellfuse.plan.buffers import LINE, Space, round_up
from cellfuse.plan.schedule import Total
from cellfuse.plan.tiles import Accumulator, Patch, columns

_TOKENS = 256  # of one pass of a weight gradient: its right operand should stay in cache


def pack(frame: Frame) -> None:
    fn, tiling, packed = frame.fn, frame.blueprint.tiling, frame.pointer("weights")
    for word, patches, element in _by_format(frame, tiling.patches):
        table = fn.table([(at, patch.to, patch.pitch, *patch.matrix) for at, patch in zip(word, patches)])
        with fn.loop(frame.thread, len(patches), frame.threads) as i:
            at, to, pitch, offset, *matrix = table(i)
            frame.library.pack(fn, packed + to, pitch, _source(frame, at, element) + offset, matrix)
    with fn.when(frame.thread.eq(frame.threads - 1)):
        if tiling.bias_rows:
            table = fn.table(tiling.bias_rows)
            with fn.loop(0, len(tiling.bias_rows)) as i:
                to, width = table(i)
                frame.fill(packed + to, 0, width)
        for word, patches, element in _by_format(frame, tiling.bias_patches):
            table = fn.table([(at, patch.to, *patch.matrix) for at, patch in zip(word, patches)])
            with fn.loop(0, len(patches)) as i:
                at, to, offset, _, width, _, stride = table(i)
                with fn.loop(0, width) as n:
                    packed[to + n] += _source(frame, at, element)[offset + n * stride]


def _by_format(frame: Frame, patches: list[Patch]) -> Iterator[tuple[list[int], list[Patch], Type]]:
    """For each format, the patches that have it, and the argument that holds each one's source."""
    formats = [TYPES[frame.blueprint.precision.inputs[patch.source.attr.number]] for patch in patches]
    for element in dict.fromkeys(formats):
        own = [patch for patch, format in zip(patches, formats) if format == element]
        yield [frame.signature.word_of(abi.key_of(patch.source)) for patch in own], own, element


def _source(frame: Frame, word: Value, element: Type) -> Pointer:
    return frame.words.pointing_to(PTR)[word].pointing_to(element)


def clear_sums(frame: Frame) -> None:
    fn, size, totals = frame.fn, frame.blueprint.accumulator_size, frame.records[Space.TOTAL]
    # Taken in one run, each thread's share is mostly the part that it will go on to use.
    low, high = frame.share_among_all(frame["teams"] * size)
    with fn.loop(0, frame["teams"]) as team:
        start, stop = (low - team * size).at_least(0), (high - team * size).at_most(size)
        with fn.when(start < stop):
            frame.fill(frame.pointer("team_space") + team * frame["team_stride"], start, stop)
    with fn.loop(frame.thread, frame["threads"], frame.threads) as worker:
        frame.fill(frame.pointer("worker_space") + worker * frame["worker_stride"], 0, 2 * totals)


def accumulate(frame: Frame) -> None:
    """Add a block's part to the sums, while its values are in cache."""
    fn, lanes = frame.fn, frame.library.lanes
    # Summing in two levels keeps rounding errors small, however long the sequence.
    with fn.loop(0, frame.records[Space.TOTAL], lanes) as i:
        block, grand = frame.bases[Space.TOTAL] + i, frame.grand_totals + i
        grand.store(grand.load(lanes) + block.load(lanes))
        block.store(fn.value(0, frame.real.times(lanes)))
    if not frame.blueprint.accumulators:
        return
    frame.meet_team()
    passes = (frame.tokens + (_TOKENS - 1)) // _TOKENS
    with fn.loop(0, passes) as i:
        first, last = i * frame.tokens // passes, (i + 1) * frame.tokens // passes
        for accumulator in frame.blueprint.accumulators:
            for a, b in accumulator.pairs:
                with fn.loop(0, a.size // accumulator.matrix.k) as repeat:
                    _add_outer(frame, accumulator, a, b, repeat, first, last - first)


def _add_outer(
    frame: Frame, into: Accumulator, a: Node, b: Node, repeat: Value, first: Value, tokens: Value
) -> None:
    """This member's rows of a' @ b, over some tokens."""
    fn, library, matrix, is_paired = frame.fn, frame.library, into.matrix, frame.blueprint.precision.is_paired
    panels = columns(matrix.n, library.lanes, frame.blueprint.machine.panel_vectors)
    table, (low, high) = fn.table(panels), frame.share(matrix.k)
    (left, left_stride), (right, right_stride) = frame.buffer(a, None, first), frame.buffer(b, None, first)
    left, right, depth = left + repeat * matrix.k + low, right + repeat * matrix.n, tokens
    if is_paired:
        depth, pitch = (tokens + 1) >> 1, round_up(matrix.k, LINE) | LINE
        library.pack(fn, frame.pairs, pitch, left, (tokens, high - low, left_stride, 1))
        left, left_stride = frame.pairs, pitch
    spans = frame.spans([(left, 1, depth)])
    with fn.loop(0, len(panels)) as panel:
        column, vectors = table(panel)
        own: tuple[Pointer, Int] = right + column, right_stride
        if is_paired:
            own = left + depth * left_stride, vectors * library.lanes
            library.pack(fn, *own, right + column, (tokens, own[1], right_stride, 1))
        to = frame.accumulators + (into.offset + low * into.pitch) + column, into.pitch
        library.product(fn, vectors, high - low, spans, left_stride, own, to, to)


def write_gradients(frame: Frame) -> None:
    """Sum the copies of all teams straight into the tensors that autograd gets."""
    fn = frame.fn
    matrices: dict[Node, list[Accumulator]] = defaultdict(list)
    totals: dict[Node, list[Store]] = defaultdict(list)
    for accumulator in frame.blueprint.accumulators:
        matrices[accumulator.weights].append(accumulator)
    for store in frame.blueprint.schedule.totals:
        totals[store.target.of].append(store)  # type: ignore[union-attr]
    for i, weights in enumerate(matrices | totals):
        to = frame.tensor(Gradient(weights))[0]
        parts = matrices.get(weights, [])
        is_tiled = _tile_exactly(parts, weights.size)
        if parts and not is_tiled:
            frame.fill(to, *frame.share_among_all(weights.size))
            frame.meet_all()
        for _, matrix, _, offset, pitch in parts:
            # Rows of a matrix that share memory, as those of a broadcast weight do, go to one thread.
            is_aliased = matrix.k_stride == 0
            low, high = frame.share_among_all(1 if is_aliased else matrix.k)
            shape = (high - low) * (matrix.k if is_aliased else 1), *matrix[2:]
            source, copies = (
                frame.pointer("team_space") + (low * pitch + offset),
                (frame["teams"], frame["team_stride"]),
            )
            frame.library.collect(
                fn, to + (low * matrix.k_stride + matrix.offset), shape, (source, pitch), copies, not is_tiled
            )
            if not is_tiled:
                frame.meet_all()
        if weights in totals:
            if is_tiled:
                frame.meet_all()
            with fn.when(frame.thread.eq(fn.value(i) % frame.threads)):
                if not parts:
                    frame.fill(to, 0, weights.size)
                for store in totals[weights]:
                    _add_total(frame, store)


def _tile_exactly(parts: list[Accumulator], size: int) -> bool:
    """Whether every element of a weight is in exactly one of `parts`."""
    if sum(part.matrix.k * part.matrix.n for part in parts) != size:
        return False
    seen = np.zeros(size, bool)
    for offset, k, n, k_stride, n_stride in (part.matrix for part in parts):
        np.lib.stride_tricks.as_strided(seen[offset:], (k, n), (k_stride, n_stride))[...] = True
    return bool(seen.all())


def _add_total(frame: Frame, store: Store) -> None:
    shape = (1, 1, *store.value.shape)[min(len(store.value.shape), 2) :]
    window = Window(store.window.offset, (0, 0, *store.window.strides)[-len(shape) :])
    to = frame.tensor(store.target)[0] + window.offset
    source = frame.pointer("worker_space") + frame.blueprint.buffers.places[Total(store.value)].offset
    with ExitStack() as loops:
        for size, stride, own in zip(shape[:-2], window.strides, views.dense(shape).strides):
            index = loops.enter_context(frame.fn.loop(0, size))
            to, source = to + index * stride, source + index * own
        copies = frame["threads"], frame["worker_stride"]
        frame.library.collect(
            frame.fn, to, (*shape[-2:], *window.strides[-2:]), (source, shape[-1]), copies, True
        )
