"""Which tensors share memory. A graph holds values, so an edit must not be visible through an alias."""

import types
from collections.abc import Collection, Sequence

import numpy as np
from torch import Tensor

from cellfuse.capture.trace import REBOUND, Op, Slot, Trace, facts, slot
from cellfuse.compat.tensors import is_strided
from cellfuse.errors import Refusal

_NEW_TENSOR = "Make a new tensor instead, as `h = h + x` does."
_MAX_WORK = 10_000  # for an exact answer on two strided tensors


class Memory:
    """The views and edits among some `ops` of a trace; by default, all."""

    def __init__(self, trace: Trace, ops: Sequence[Op] | None = None) -> None:
        self.trace = trace
        self.made_at: dict[Slot, int] = {}
        self.written_at: dict[Slot, int] = {}  # for each root, the last time
        self._roots: dict[Slot, Slot] = {}
        self._varying = set(map(slot, range(trace.inputs + trace.states)))
        for i, op in enumerate(trace.ops if ops is None else ops):
            outs, targets = [out for out in op.outs if out], [*map(self.root, op.targets())]
            self.written_at.update(dict.fromkeys(targets, i))
            self.made_at.update(dict.fromkeys(() if targets else outs, i))
            if op.func == REBOUND:
                self._roots[outs[0]] = self.root(op.args[1])
            if isinstance(op.func, str):
                continue
            about, operands = facts(op.func), [*map(self.root, op.operands())]
            if about.is_view:
                self._roots.update(dict.fromkeys(outs, self.root(op.args[0])))
            elif about.is_random or not self._varying.isdisjoint(operands):
                self._varying.update(targets or outs)

    def root(self, x: Slot) -> Slot:
        """The tensor that owns the memory of `x`."""
        return self._roots.get(x, x)

    def varies(self, x: Slot) -> bool:
        return self.root(x) in self._varying

    def edited(self) -> tuple[int, ...]:
        """The inputs and states, by number, whose tensors are edited in place at this or a later step."""
        trace = self.trace
        given = trace.inputs + trace.states
        found = {x.index for x in self.written_at if x.index < given}
        for _ in trace.next if found else ():
            found |= {x.index for x in self._carried(found) if x.index < given}
        return tuple(sorted(found))

    def _carried(self, edited: Collection[int]) -> list[Slot]:
        """The tensors that the next step will get as its `edited` states."""
        return [self.root(x) for i, x in enumerate(self.trace.next, self.trace.inputs) if i in edited]

    def check(self) -> None:
        """Refuse a step whose tensors share memory in ways that its graph would not show."""
        trace = self.trace
        carried, results = self._carried(self.edited()), [*map(self.root, trace.next)]
        if any(results.count(x) > 1 for x in carried):
            raise Refusal(
                "it edits its state in place, and returns one tensor as two parts of it", _NEW_TENSOR
            )
        if not set(carried).isdisjoint(map(self.root, trace.ys)):
            raise Refusal("it edits its state in place, and so its earlier outputs", "Return a copy as y.")
        if any(x in trace.outside and x not in trace.fresh() for x in carried):
            raise Refusal("it edits its state in place, and so a tensor from outside the step", _NEW_TENSOR)
        own = {_storage(trace.tensors[x.index]) for x in self._varying.difference(trace.outside)} - {0}
        if any(_storage(trace.tensors[x.index]) in own for x in trace.outside):
            raise Refusal(
                "it wraps a tensor's memory in a new tensor, as `nn.Parameter` or DLPack does",
                "Use the tensor itself, or `detach` it.",
            )


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if is_strided(tensor) else 0


def has_alias(edited: Sequence[int], tensors: Sequence[Tensor], sequences: int) -> bool:
    """Whether an `edited` tensor overlaps another or, if it is among the first `sequences`, its own steps."""
    for i in edited:
        tensor, others = tensors[i], [*tensors[:i], *tensors[i + 1 :]]
        if any(_overlap(tensor, other) for other in others):
            return True
        if i < sequences and _overlap(tensor[:1], tensor[1:]):
            return True
    return False


def _overlap(a: Tensor, b: Tensor) -> bool:
    if not (is_strided(a) and is_strided(b) and a.numel() and b.numel() and a.device == b.device):
        return False
    try:
        return np.shares_memory(_addresses(a), _addresses(b), max_work=_MAX_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _addresses(tensor: Tensor) -> np.ndarray:
    """An array that lies where `tensor` does. It is never read, so that may be on any device."""
    size = tensor.element_size()
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), True),
        "typestr": f"|V{size}",
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * size for stride in tensor.stride()),
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=interface))
