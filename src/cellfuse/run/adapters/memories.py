"""Share one kernel among loops that differ only in the length of a memory. See `cellfuse.passes.lengthen`.

The first length that a step meets gets a kernel of its own. Only a second one shows which axis varies.
"""

import functools
import threading
import weakref
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cellfuse.compile import Loop
from cellfuse.device import observer
from cellfuse.ir.graph import Step
from cellfuse.ir.node import Node, Role, walk
from cellfuse.passes.lengthen import lengthened
from cellfuse.run.adapters.launch import Launcher, LoopCall

_SHORTEST = 32
_SPARE = 4  # a kernel for up to this many times the length is better than another compilation
_RELATIVES = 4
_UNSEEN: Any = object()


class _Family(NamedTuple):
    """Loops with the same ops."""

    steps: list[Step]
    capacities: set[int]


class _Padding(NamedTuple):
    loop: Loop
    length: int
    capacity: int


_paddings: weakref.WeakKeyDictionary[Loop, _Padding | None] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


@functools.lru_cache(256)
def _family(key: Hashable) -> _Family:
    return _Family([], set())


def padding_of(loop: Loop, inputs: Sequence[Tensor], rows: int) -> _Padding | None:
    """Any tensors beyond the loop's `inputs` are ignored."""
    if (known := _paddings.get(loop, _UNSEEN)) is not _UNSEEN:
        return known
    step = loop.step
    family = _family((loop.precision, tuple(node.op for node in walk(step.roots))))
    with _lock:
        relatives = family.steps.copy()
        family.steps[:] = step, *relatives[: _RELATIVES - 1]
    found = filter(None, (_varying_length(step, other, inputs, rows) for other in relatives))
    length, margins = next(found, (0, frozenset[int]()))
    capacity = _capacity(length, family.capacities) if length else 0
    longer = lengthened(step, length, capacity, margins) if length else None
    _paddings[loop] = padding = longer and _Padding(loop.rewritten(longer), length, capacity)
    return padding


def _varying_length(
    step: Step, other: Step, inputs: Sequence[Tensor], rows: int
) -> tuple[int, frozenset[int]] | None:
    """The size of the axis in which `step` differs from `other`, if that is all; and its margins."""
    changes = {(m, n) for a, b in zip(step.inputs, other.inputs) for m, n in zip(a.shape, b.shape) if m != n}
    if len(changes) != 1:
        return None
    ((length, former),) = changes
    long = [(node, x) for node, x in zip(step.inputs, inputs) if length in node.shape]
    roles = {node.role for node, _ in long}
    # Another width of the weights is another model. Only with one row can a memory be a shared input.
    is_memory = Role.ROW in roles or (rows == 1 and roles == {Role.SHARED})
    if not is_memory or any(
        isinstance(x, torch.nn.Parameter) or node.shape == (length, length) for node, x in long
    ):
        return None
    sizes = (zip(a.shape, b.shape) for a, b in zip(walk(step.roots), walk(other.roots)))
    margins = frozenset(m - length for pairs in sizes for m, n in pairs if m - n == length - former)
    common = 2 * max(length, former) + 1
    own = lengthened(step, length, common, margins)
    return (length, margins) if own and own == lengthened(other, former, common, margins) else None


def _capacity(length: int, compiled: set[int]) -> int:
    power = max(_SHORTEST, 1 << (length - 1).bit_length())
    fitting = [size for size in list(compiled) if length <= size <= max(_SPARE * length, power) <= 1024]
    capacity = min(fitting, default=power * 3 // 4 if 256 < length <= power * 3 // 4 else power)
    compiled.add(capacity)
    return capacity


def with_memories(then: Launcher, call: LoopCall) -> Sequence[Tensor]:
    if (padding := padding_of(call.loop, call.inputs, call.timeline.rows)) is None:
        return then(call)
    (loop, length, capacity), step, (leading, rows) = (
        padding,
        call.loop.step,
        (call.timeline.leading, call.timeline.rows),
    )
    observer.report(
        f"A memory of length {length} is padded to {capacity}, so that other lengths share its kernel."
    )

    def padded(node: Node, x: Tensor) -> Tensor:
        if length not in node.shape:
            return x
        first = {Role.SHARED: (), Role.TOKEN: leading}.get(node.attr.role, (rows,))
        margins = [
            margin for size in node.shape[::-1] for margin in (0, (capacity - length) * (size == length))
        ]
        return F.pad(x.reshape((*first, *node.shape)), margins)

    def cropped(node: Node, x: Tensor, first: Sequence[int]) -> Tensor:
        if length not in node.shape:
            return x
        whole = x.view(*first, *(capacity if size == length else size for size in node.shape))
        for axis, size in enumerate(node.shape, len(first)):
            whole = whole.narrow(axis, 0, size)
        return whole.contiguous().view(*first, -1)

    inputs = [*map(padded, step.inputs, call.inputs), call.inputs[0].new_full((), length, dtype=loop.dtype)]
    results = then(call._replace(loop=loop, inputs=inputs, state=[*map(padded, step.state, call.state)]))
    firsts = [leading] * len(step.outputs) + [(rows,)] * len(step.state)
    return [*map(cropped, step.outputs + step.state, results, firsts)]
