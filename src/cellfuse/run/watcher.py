"""Take the first steps of the plain loop under a recorder, in a way that can be undone.

They show whether the call is unsteady: whether its state changes its shape or is kept outside its arguments,
or has its rows elsewhere than sizes suggest.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cellfuse import tree
from cellfuse.capture.guards.places import Kept, can_carry
from cellfuse.capture.guards.snapshot import Snapshot
from cellfuse.capture.lowering.flow import Flow
from cellfuse.capture.lowering.rows import axis_of_size
from cellfuse.capture.recording import aliases
from cellfuse.capture.recording.recorder import Recorder
from cellfuse.capture.trace import Slot, Trace
from cellfuse.compat import private
from cellfuse.compat.modes import is_transforming
from cellfuse.compat.stacks import is_watched, outside_checkpoints
from cellfuse.run.call import Call, Outcome, check_result, invoke, run_step
from cellfuse.run.plain import PlainLoop

MAX_OPENINGS = 512
_unsteady: dict[Hashable, frozenset[str]] = {}  # openings of unsteady calls, with the names of what they keep


class Unsteady(Exception):
    """The call has to be rewritten before one graph can stand for its steps."""

    def __init__(self, watcher: "Watcher") -> None:
        self.watcher = watcher


class _Watched(NamedTuple):
    recorder: Recorder
    snapshot: Snapshot
    state: Sequence[Tensor]  # that the step was given copies of


class Watcher:
    known_names: frozenset[str] | None = None  # of what the step keeps, if an earlier call has shown them
    _key: Hashable  # the opening of the call

    def __init__(self, loop: PlainLoop, may_rewrite: bool = False) -> None:
        """Only if the caller `may_rewrite` the call is `Unsteady` raised."""
        self.loop, self.call, self._may_rewrite = loop, loop.call, may_rewrite and loop.call.axes is None
        self._watched: list[_Watched] = []
        self.snapshot = Snapshot(self.call.step)

    def record(self, call: Call, x: Sequence[Tensor], state: Sequence[Tensor]) -> Outcome:
        # Copies, so that a step which works in place leaves the caller's tensors to the kernel.
        copies = [leaf.clone() for leaf in x], [leaf.clone() for leaf in state]
        recorder = Recorder(*copies, call.timeline.rows)
        recorder.originals = dict(zip(map(id, recorder.trace.tensors), (*x, *state)))
        self._watched.append(_Watched(recorder, Snapshot(call.step), state))
        return recorded(call, recorder, *copies)

    def undo(self) -> None:
        """For when the steps that were watched are not going to count."""
        while self._watched:
            recorder, snapshot, _ = self._watched.pop()
            recorder.undo()
            snapshot.restore()

    def without_steps(self) -> Outcome:
        """The result if no row has a step. Only a step on zeros, which is undone, tells what y is like."""
        call, run = self.call, run_step if private.missing else self.record
        with torch.no_grad():
            try:
                ys, structure, *_ = run(call, [x.new_zeros(x.shape[1:]) for x in call.xs], call.init)
            finally:
                self.undo()
        ys = [y.new_zeros(call.timeline.steps, *y.shape) for y in ys]
        return Outcome(ys, structure, call.init, call.state_structure)

    def check_rows(self) -> None:
        """For the plain loop of a call that needs rows. Watches its first step, if sizes don't tell all."""
        call, rows = self.call, self.call.timeline.rows
        if private.missing or is_watched() or not self._may_rewrite:
            return
        is_plain = all(x.shape[1:2] == (rows,) and rows not in x.shape[2:] for x in call.xs) and all(
            isinstance(leaf, Tensor) and leaf.shape[:1] == (rows,) and rows not in leaf.shape[1:]
            for leaf in tree.spread(call.state())[0]
        )
        is_plain &= call.loose_reset_to is None and not call.has_stop
        if is_transforming():  # which must see every step that counts
            if not (is_plain or call.is_fixed or torch.compiler.is_compiling()) and self._must_grow():
                raise Unsteady(self)
        elif not (is_plain or call.is_fixed) or self.snapshot.may_store():
            outside_checkpoints(self._take_first)

    def _must_grow(self) -> bool:
        has_others = not all(isinstance(item, Tensor) for item in tree.spread(self.call.state())[0])
        return has_others or None in self.call.likely_axes().state

    def _take_first(self) -> None:
        """Record the first step. Raises `Unsteady`: after that step, or if rows are needed, before it."""
        call, loop = self.call, self.loop
        if not self._may_rewrite:
            loop.advance(self.record)
        elif call.needs_rows:
            if call.loose_reset_to is not None or None in call.likely_axes().state:
                raise Unsteady(self)
            loop.advance(self._record_by_rows)
        else:
            loop.advance(self.record)
            if not loop.results[0].is_like(call.init, call.state_structure) or self.kept():
                raise Unsteady(self)

    def _record_by_rows(self, call: Call, x: Sequence[Tensor], state: Sequence[Tensor]) -> Outcome:
        constants = {id(tensor) for tensor in self.snapshot.tensors() if not tensor.requires_grad}
        outcome = self.record(call, x, state)
        rows, guess = call.timeline.rows, call.likely_axes()
        guess = guess._replace(ys=tuple([axis_of_size(y.shape, rows) for y in outcome.ys]))
        is_right = outcome.is_like(call.init, call.state_structure) and not (
            call.has_stop and outcome.ys[-1].shape != (rows,)
        )
        is_right = is_right and (call.is_fixed or Flow(self.last_trace).axes(rows, call.has_stop) == guess)
        if is_right and not self.kept():
            return outcome
        # An edit in place has become part of a tensor's history, which can be cut only if it had none.
        edited = [tensor for tensor in self._edited_outside() if tensor.grad_fn]
        if not self.snapshot.can_undo() or not constants.issuperset(map(id, edited)):
            return outcome
        try:
            for tensor in edited:
                tensor.detach_()
        except RuntimeError:  # it is a view
            return outcome
        self.undo()
        raise Unsteady(self)

    @property
    def last_trace(self) -> Trace:
        return self._watched[-1].recorder.trace

    def kept(self) -> list[tuple[Kept, Any]]:
        """What the last recorded step has left outside its state, each with its earlier value."""
        recorder, snapshot, _ = self._watched[-1]
        rebound, edited = snapshot.rebound() if snapshot.change() else [], self._edited_outside()
        olds = [item for _, old, _ in rebound if can_carry(old) for item in tree.spread(old)[0]]
        constants = _constants(recorder, olds + edited) if rebound else set()
        # A hook may set a weight anew at each step, as pruning does, from tensors that stay the same.
        found = [
            (Kept(place, False), old)
            for place, old, new in rebound
            if can_carry(new) and not (isinstance(old, Tensor) and recorder.slots.get(id(new)) in constants)
        ]
        for tensor in edited:
            if type(tensor) is Tensor and (holder := snapshot.holder(tensor)) and holder.get() is tensor:
                found.append((Kept(holder, True), tensor))
        return found

    def has_edited_outside(self) -> bool:
        return bool(self._watched and self._edited_outside())

    def _edited_outside(self) -> list[Tensor]:
        trace = self.last_trace
        if not any(op.targets() for op in trace.ops):
            return []
        written = {*aliases.Memory(trace).written_at} - trace.fresh()
        return [trace.tensors[x.index] for x in trace.outside if x in written]

    def remember(self, names: frozenset[str] | None) -> None:
        """Let the next call that opens like this one take its first steps unwatched; or with None, not."""
        if names is None:
            _unsteady.pop(self._key, None)
        elif self.known_names is None:
            if len(_unsteady) >= MAX_OPENINGS:
                _unsteady.clear()
            _unsteady[self._key] = names

    def _recall(self, needs_names: bool) -> None:
        """Raises `Unsteady` if an earlier call that opened like this one was.

        One that kept nothing may only have filled a cache. This call would then take a route of its own,
        which the next doesn't repeat; so a call under a checkpoint `needs_names`.
        """
        names = _unsteady.get(self._key) if self._may_rewrite and not self.call.needs_rows else None
        if names is not None and (names or not needs_names):
            self.known_names = names
            raise Unsteady(self)


def _constants(recorder: Recorder, kept: Sequence[Any]) -> set[Slot]:
    """The tensors that a step has made from neither its inputs, its state, nor what it has `kept`."""
    trace, memory = recorder.trace, aliases.Memory(recorder.trace)
    moving = {recorder.slots.get(id(item)) for item in kept}
    for op in trace.ops:
        if not moving.isdisjoint(op.operands()):
            moving.update(own for out in op.outs if out for own in (out, memory.root(out)))
    return {x for x in memory.made_at if not (x in moving or memory.root(x) in moving or memory.varies(x))}


def recorded(call: Call, recorder: Recorder, x: Sequence[Tensor], state: Sequence[Tensor]) -> Outcome:
    returned = recorder.watch(lambda: invoke(call, x, state))
    result = check_result(call, returned)
    recorder.script.end(returned)
    recorder.finish(result.ys, result.state)
    return result
