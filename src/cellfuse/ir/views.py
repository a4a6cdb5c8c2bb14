"""Constructors that rearrange elements without computing: views, and their inverse, `assemble`."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from cellfuse.ir.node import Node, Op, Pointwise, Shape, Window

Piece = tuple[Node, Window]


def squeezed(shape: Sequence[int]) -> Shape:
    return tuple(size for size in shape if size != 1)


def dense(shape: Sequence[int], offset: int = 0) -> Window:
    """The window of a contiguous run of elements."""
    return Window(offset, _dense_strides(tuple(shape)))


@functools.lru_cache(4096)
def _dense_strides(shape: Shape) -> Shape:
    return tuple(int(math.prod(shape[i + 1 :])) if n != 1 else 0 for i, n in enumerate(shape))


def is_dense(shape: Shape, window: Window) -> bool:
    return window == dense(shape, window.offset)


def unwrap(node: Node) -> tuple[Node, Window]:
    """The value that holds the elements of `node`, and where they lie in it."""
    return (node.args[0], node.attr) if node.op is Op.VIEW else (node, dense(node.shape))


def positions(shape: Shape, window: Window) -> np.ndarray:
    """The flat index of each element of a window."""
    grids = np.indices(shape, sparse=True)
    return sum((grid * stride for grid, stride in zip(grids, window.strides)), np.full(shape, window.offset))


def extent(shape: Shape, window: Window) -> tuple[int, int]:
    """The lowest position of a window, and one past its highest."""
    spans = [(size - 1) * stride for size, stride in zip(shape, window.strides)]
    return window.offset + sum(min(s, 0) for s in spans), window.offset + sum(max(s, 0) for s in spans) + 1


def overlaps(shape: Shape, window: Window) -> bool:
    """Whether a window has a position twice, other than by broadcasting."""
    axes, reach = sorted((abs(stride), size) for size, stride in zip(shape, window.strides) if stride), 0
    for stride, size in axes:
        if stride <= reach:
            strides, sizes = zip(*axes)
            return len(np.unique(positions(sizes, Window(0, strides)))) < math.prod(sizes)
        reach += stride * (size - 1)
    return False


def in_order(node: Node, window: Window) -> Piece:
    """The same elements at the same places. If `node` permutes a value, it is that value instead."""
    base, own = unwrap(node)
    order = sorted(range(len(node.shape)), key=lambda axis: -own.strides[axis])
    if node.size == base.size and permute(node, order) is base:
        return base, Window(window.offset, tuple(window.strides[axis] for axis in order))
    return node, window


def view(source: Node, shape: Sequence[int], window: Window) -> Node:
    """The elements at `window` of `source`, which is taken as contiguous."""
    shape = tuple(shape)
    window = Window(window.offset, tuple(0 if n == 1 else s for n, s in zip(shape, window.strides)))
    if source.op is Op.CONST:
        return Node(Op.CONST, (), shape, source.attr)
    if source.op is Op.VIEW:
        if is_dense(source.shape, source.attr):
            return view(source.args[0], shape, Window(source.attr.offset + window.offset, window.strides))
        flat = positions(source.shape, source.attr).reshape(-1)[positions(shape, window)]
        if (composed := _window_of(flat)) is not None:
            return view(source.args[0], shape, composed)
        source = stored(source)
    if shape == source.shape and window == dense(shape):
        return source
    if source.op is Op.ASSEMBLE and (simpler := _view_of_pieces(source, shape, window)) is not None:
        return simpler
    return Node(Op.VIEW, (source,), shape, window)


def stored(node: Node) -> Node:
    """A copy of `node` that is a contiguous value of its own. It has no axes of size 1."""
    core = squeeze(node)
    return Node(Pointwise.COPY, (core,), core.shape)


def _window_of(flat: np.ndarray) -> Window | None:
    offset = int(flat.flat[0])
    steps = [int(flat.take(1, axis).flat[0]) - offset if n > 1 else 0 for axis, n in enumerate(flat.shape)]
    window = Window(offset, tuple(steps))
    return window if np.array_equal(positions(flat.shape, window), flat) else None


def _view_of_pieces(whole: Node, shape: Shape, window: Window) -> Node | None:
    """Look through an `assemble` when the window lies in one piece, or is a run of whole pieces."""
    low, high = extent(shape, window)
    inside = []
    for piece, place in pieces(whole):
        start, end = extent(piece.shape, place)
        if (piece.shape, place) == _core(shape, window):
            return reshape(piece, shape)
        if is_dense(piece.shape, place) and start <= low and high <= end:
            return view(piece, shape, Window(window.offset - start, window.strides))
        if low <= start and end <= high:
            inside.append((piece, Window(place.offset - low, place.strides)))
    if is_dense(shape, window) and high - low < whole.size and sum(p.size for p, _ in inside) == high - low:
        return assemble(shape, inside)
    return None


def _core(shape: Shape, window: Window) -> tuple[Shape, Window]:
    return squeezed(shape), Window(window.offset, tuple(s for n, s in zip(shape, window.strides) if n != 1))


def _restride(node: Node, shape: Sequence[int], strides: Sequence[int], shift: int = 0) -> Node:
    base, window = unwrap(node)
    return view(base, shape, Window(window.offset + shift, tuple(strides)))


def reshape(node: Node, shape: Sequence[int]) -> Node:
    shape = tuple(shape)
    if shape == node.shape and node.op is not Op.VIEW:
        return node
    assert math.prod(shape) == node.size, f"cannot reshape {node} to {shape}"
    if squeezed(shape) != squeezed(node.shape):
        return view(node, shape, dense(shape))
    strides = iter(_core(node.shape, unwrap(node)[1])[1].strides)
    return _restride(node, shape, [0 if size == 1 else next(strides) for size in shape])


def squeeze(node: Node) -> Node:
    return reshape(node, squeezed(node.shape))


def expand(node: Node, shape: Sequence[int]) -> Node:
    """Broadcast, as torch does."""
    if shape == node.shape and node.op is not Op.VIEW:
        return node
    return _restride(node, shape, (0,) * (len(shape) - len(node.shape)) + unwrap(node)[1].strides)


def permute(node: Node, order: Sequence[int]) -> Node:
    strides = unwrap(node)[1].strides
    return _restride(node, [node.shape[i] for i in order], [strides[i] for i in order])


def narrow(node: Node, axis: int, start: int, length: int, step: int = 1) -> Node:
    shape, strides = list(node.shape), list(unwrap(node)[1].strides)
    shift = start * strides[axis]
    shape[axis], strides[axis] = length, strides[axis] * step
    return _restride(node, shape, strides, shift)


def flip(node: Node, axis: int) -> Node:
    return narrow(node, axis, node.shape[axis] - 1, node.shape[axis], -1)


def assemble(shape: Sequence[int], parts: Sequence[Piece]) -> Node:
    """A value made of `parts`, each at its own window; zero where there is none."""
    flat: list[Piece] = []
    for piece, window in parts:
        window, piece = _core(piece.shape, window)[1], squeeze(piece)
        if piece.op is Op.ASSEMBLE and is_dense(piece.shape, window):
            flat += [(p, Window(w.offset + window.offset, w.strides)) for p, w in pieces(piece)]
        else:
            flat.append((piece, window))
    flat.sort(key=lambda piece: piece[1].offset)
    if len(flat) == 1 and flat[0][0].size == math.prod(shape):
        piece, window = flat[0]
        order = sorted(range(len(piece.shape)), key=lambda axis: -window.strides[axis])
        if all(stride > 0 for stride in window.strides):
            return reshape(permute(piece, order), shape)
    nodes, windows = zip(*flat)
    return reshape(Node(Op.ASSEMBLE, nodes, squeezed(shape), windows), shape)


def cat(nodes: Sequence[Node], axis: int) -> Node:
    shape = list(nodes[0].shape)
    shape[axis] = sum(node.shape[axis] for node in nodes)
    strides, start, parts = dense(shape).strides, 0, []
    for node in nodes:
        parts.append((node, Window(start * strides[axis], strides)))
        start += node.shape[axis]
    return assemble(shape, parts)


def pieces(whole: Node) -> list[Piece]:
    """The operands of an `assemble`, each with its window."""
    return list(zip(whole.args, whole.attr, strict=True))


def covers(whole: Node) -> bool:
    """Whether the pieces of an `assemble` leave no gap."""
    return sum(piece.size for piece in whole.args) == whole.size
