"""From a trace to the graph of one row's step."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from cellfuse.capture import trace as events
from cellfuse.capture.lowering.casts import (
    HALVES,
)
from cellfuse.capture.lowering.checks import AcrossRows
from cellfuse.capture.lowering.context import Context
from cellfuse.capture.lowering.flow import Flow
from cellfuse.capture.lowering.foreign import Foreign
from cellfuse.capture.lowering.integers import INTEGERS
from cellfuse.capture.lowering.invariants import Feed
from cellfuse.capture.lowering.ops import FLOATS, OpLowering
from cellfuse.capture.lowering.pooled import Pooled, lower_pooled
from cellfuse.capture.lowering.rows import Axes, Batch, Value, local
from cellfuse.capture.rewriting.inverses import without_fixed_solves
from cellfuse.capture.rewriting.masks import without_masks
from cellfuse.capture.rewriting.pairs import without_complex
from cellfuse.capture.rewriting.scalars import without_scalar_indices
from cellfuse.capture.surplus import surplus
from cellfuse.capture.trace import Op, Slot, Trace, facts, slot
from cellfuse.errors import Refusal
from cellfuse.ir import build, views
from cellfuse.ir.graph import Step
from cellfuse.ir.node import Node, Role, Shape, walk
from cellfuse.ir.node import Op as NodeOp

MAX_OPS = 5000
MAX_PROPOSALS = 2  # of where the rows lie, beside the first axis
MAX_COPIED = 4096  # elements of shared inputs and states that each row may have a copy of
Pool = Callable[[Context, Op, str], list[Value | None] | None]  # lowers an op that has been refused


class Layout(NamedTuple):
    """How the rows of an output make up the tensor that the step returned."""

    shape: Shape
    batch: Batch | None
    dtype: torch.dtype
    is_shared: bool = False  # by several rows

    @property
    def has_rows_first(self) -> bool:
        return self.batch in (None, (0, 1, 1)) and not self.is_shared


@dataclass(eq=False, slots=True)
class Captured:
    step: Step  # its inputs are the leaves of x, then one for each feed
    feeds: tuple[Feed, ...]
    recipes: dict[Slot, Op]  # for feeds whose tensor the step went on to overwrite
    origins: dict[Slot, Op] | None  # for all feeds, from the tensors outside the step alone
    layouts: tuple[Layout, ...]  # an output beyond these is the sum of `Context.alarms`
    dtype: torch.dtype  # that the loop computes in
    products: torch.dtype  # the precision that torch ran them in
    is_random: bool
    varying: frozenset[Slot]
    axes: Axes | None = None  # None if the rows are the first axis of every input and state
    complex_ys: tuple[int, ...] | None = None  # None if nothing in the step is complex
    surplus: float = 0.0  # above 1, long transforms or selections make a kernel slower than the plain loop
    numbers_dtype: torch.dtype = torch.float64  # of their feed; the loop's own, if nothing else reads them
    is_confirmed: bool = False  # two consecutive steps have given this graph


def lower_any(trace: Trace, required: Axes | None, has_lengths: bool, has_resets: bool) -> Captured:
    """With the rows that are `required`, or else with any that the step has.

    If it has none, or its state mixes them, the whole of each tensor is one row. Lengths and resets
    rule that out.
    """
    refusal, trace = None, without_fixed_solves(without_masks(without_scalar_indices(trace)))
    for axes in _proposals(trace, required, True) if trace.is_standalone else ():
        with contextlib.suppress(Refusal):  # another choice of rows may spare an op from being foreign
            found = lower(trace if axes is None else replace(trace, rows=axes.rows), axes)
            if not any(isinstance(node.attr, (Foreign, AcrossRows)) for node in walk(found.step.roots)):
                return found
    for axes in _proposals(trace, required, not (has_lengths or has_resets)):
        own = trace if axes is None else replace(trace, rows=axes.rows)
        try:
            return lower(own, axes)
        except Refusal as error:
            refusal = error
        if own.rows > 1:
            with contextlib.suppress(Refusal):
                return lower(own, axes, functools.partial(lower_pooled, has_lengths=has_lengths))
    assert refusal is not None
    raise refusal


def _proposals(trace: Trace, required: Axes | None, may_merge: bool) -> Iterator[Axes | None]:
    shapes = [shape for shape, _ in trace.metas[: trace.inputs + trace.states]]
    usual = (trace.rows, (0,) * trace.inputs, (0,) * trace.states)
    if required is not None:
        yield None if required[:3] == usual and not any(required.ys or ()) else required
    else:
        if is_usual := all(shape[:1] == (trace.rows,) for shape in shapes):
            yield None
        others = (axes for axes in Flow(trace).proposals() if not (is_usual and axes[:3] == usual))
        for axes in itertools.islice(others, MAX_PROPOSALS):
            sizes = [(math.prod(shape), axis is None) for shape, axis in zip(shapes, axes.xs + axes.state)]
            copied = sum(size for size, is_shared in sizes if is_shared)
            if copied <= MAX_COPIED or copied * axes.rows <= sum(size for size, _ in sizes):
                yield axes
    if may_merge:
        yield Axes(1, (None,) * trace.inputs, (None,) * trace.states)


def lower(trace: Trace, axes: Axes | None = None, pool: Pool | None = None) -> Captured:
    """Raises `Refusal` if the step cannot be compiled."""
    count = sum(op.func is not torch.ops.aten.detach.default for op in trace.ops)  # autograd adds its own
    if count > MAX_OPS:
        raise Refusal(
            f"it runs {count} operations; the limit is {MAX_OPS}", "Make an inner loop a `scan` of its own."
        )
    given = (0,) * (trace.inputs + trace.states) if axes is None else axes.xs + axes.state
    # The imaginary parts of the state follow its other leaves.
    given += tuple(given[i] for i in range(trace.inputs, len(given)) if trace.metas[i][1].is_complex)
    refusals, real = [], without_complex(trace)
    for guess in range(3):
        lowering = _Lowering(real, axes, given, pool, guess, set())
        try:
            lowering.follow_ops()
            # Torch's copy of a buffer is lost if it is filled first with invariants, then with varying data.
            if twice := lowering.cx.invariants.edited & lowering.cx.invariants.stale:
                lowering = _Lowering(real, axes, given, pool, guess, twice)
                lowering.follow_ops()
            captured = lowering.finish()
            captured.surplus = surplus(trace)
            if _is_all_floats(captured):
                captured.numbers_dtype = captured.dtype
            if real is not trace:
                captured.complex_ys = tuple(i for i, y in enumerate(real.ys) if y in real.interleaved)
            return captured
        except Refusal as refusal:
            refusals.append(refusal)
            if not lowering.cx.has_guessed:
                break
    raise refusals[0]


def _is_all_floats(captured: Captured) -> bool:
    """Whether no foreign op and no integer output could need more precision than the loop has."""
    has_foreign = any(node.op is NodeOp.FOREIGN for node in walk(captured.step.roots))
    return not has_foreign and all(y.dtype.is_floating_point for y in captured.layouts)


def _check_pooled(following: list[Node]) -> None:
    pooled = [node for node in walk(following) if isinstance(node.attr, Pooled)]
    if any(node.role is Role.STATE for node in walk(pooled)):
        raise Refusal("its state depends on a result that all rows share")


class _Lowering(OpLowering):
    """Adds the two ends: the ports, and the results."""

    def __init__(
        self,
        trace: Trace,
        axes: Axes | None,
        given: tuple[int | None, ...],
        pool: Pool | None,
        guess: int,
        buffers: set[Slot],
    ) -> None:
        super().__init__(trace, guess, buffers)
        self.axes, self.pool = axes, pool
        self.batches = [*map(self._batch_at, given)]
        self.ports = [self._port(i, Role.TOKEN, i) for i in range(trace.inputs)]
        self.state = [self._port(trace.inputs + i, Role.STATE, i) for i in range(trace.states)]

    def finish(self) -> Captured:
        trace, cx, ports, state = self.trace, self.cx, self.ports, self.state
        self._check_results()
        self._check_backwards()
        own = self.batches[trace.inputs :]
        new = [views.squeeze(self._leaving(out, batch)) for out, batch in zip(trace.next, own)]
        _check_pooled(new)
        batches = [self._batch_of(y, i) for i, y in enumerate(trace.ys)]
        ys = [views.squeeze(self._leaving(y, batch)) for y, batch in zip(trace.ys, batches)]
        for leaf, node, out in zip(state, new, trace.next):
            self.integers.guard(leaf, cx.dtype(out))
            self.integers.guard(node, cx.dtype(out))
        ys += [sum(cx.alarms, build.const(0))] if cx.alarms else []
        inputs = (*ports, *map(views.squeeze, cx.invariants.feeds.values()))
        invariants, outside = cx.invariants, set(trace.outside)
        recipes = invariants.recipes(lambda x: invariants.root(x) in invariants.stale)
        if recipes is None:
            raise Refusal("it changes a tensor in place both before and after that tensor meets the state")
        reads_values = any(
            op.func == events.READ if isinstance(op.func, str) else facts(op.func).reads_values
            for op in trace.ops
        )
        return Captured(
            Step(inputs, tuple(state), tuple(new), tuple(ys)),
            tuple(cx.invariants.feeds),
            recipes,
            None if reads_values else invariants.recipes(lambda x: x not in outside),
            tuple(
                Layout(cx.shape(y), batch, cx.dtype(y), batch is None and trace.rows > 1)
                for y, batch in zip(trace.ys, batches)
            ),
            self.dtype,
            next((half for half in HALVES if self.product_dtypes == {half}), self.dtype),
            self.is_random,
            frozenset(filter(cx.varies, map(slot, range(len(trace.metas))))),
            self.axes,
        )

    def _apply_rule(self, op: Op, operands: list[Slot], where: str) -> list[Value | None]:
        try:
            return super()._apply_rule(op, operands, where)
        except Refusal:
            if self.is_in_backward or not (self.pool and (results := self.pool(self.cx, op, where))):
                raise
            return results

    def _batch_at(self, axis: int | None) -> Batch | None:
        return None if axis is None or self.trace.rows == 1 else Batch(axis)

    def _batch_of(self, y: Slot, number: int) -> Batch | None:
        if self.cx.varies(y):
            return self.cx.value(y).batch
        if self.axes and self.axes.ys:
            return self._batch_at(self.axes.ys[number])
        return self._batch_at(0 if self.cx.shape(y)[:1] == (self.trace.rows,) else None)

    def _check_backwards(self) -> None:
        """Each row has a part of the gradient of a shared value, but a custom backward must see their sum."""
        for op in self.trace.ops if self.trace.has_functions and self.trace.rows > 1 else ():
            if op.func == events.BACKWARD and any(self.cx.value(x).batch is None for x in op.args):
                raise Refusal("it applies a custom Function to a value that changes and that all rows share")

    def _port(self, index: int, role: Role, number: int) -> Node:
        shape = self.trace.metas[index][0]
        own = local(shape, batch := self.batches[index])
        node = build.const(0, own) if 0 in own else build.port(role, number, own)
        self.cx.values[slot(index)] = Value(node, batch, shape)
        self.made_with_grad.add(slot(index))
        return views.squeeze(node)

    def _check_results(self) -> None:
        trace, cx = self.trace, self.cx
        given = [slot(trace.inputs + i) for i in range(trace.states)]
        for before, after in zip(given, trace.next):
            if cx.dtype(before) != cx.dtype(after) and not (trace.autocast and cx.dtype(after) in HALVES):
                change = f"{cx.dtype(before)} to {cx.dtype(after)}"
                raise Refusal(f"it changes the state from {change}", "Give `init` the dtype of the result.")
            if cx.dtype(before) not in (*FLOATS, *INTEGERS, torch.bool):
                raise Refusal(f"its state is {cx.dtype(before)}", "Keep the state in float32 or float64.")

    def _leaving(self, out: Slot, batch: Batch | None) -> Node:
        if out in self.unavailable or 0 in self.cx.shape(out):
            raise Refusal("it returns an empty tensor, or an op's internal result")
        try:
            return self.cx.place(out, batch)
        except Refusal as refusal:
            raise Refusal(f"the state that it returns {refusal.problem}", refusal.remedy) from None
