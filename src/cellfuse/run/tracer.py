"""Watch the first steps of a call, and decide whether one graph stands for all of them.

The watched steps are those of the plain loop. If the step is refused, the loop just carries on, so
its side effects are exactly those of a loop that was never watched.
"""

import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from cellfuse import tree
from cellfuse.capture import probes, surplus
from cellfuse.capture.guards import script
from cellfuse.capture.guards.snapshot import Snapshot
from cellfuse.capture.lowering.feeds import fetch
from cellfuse.capture.lowering.lower import Captured, lower_any
from cellfuse.capture.lowering.rows import Axes
from cellfuse.capture.probes import Reliance
from cellfuse.capture.recording import aliases, backwards, functions
from cellfuse.capture.recording.recorder import Recorder
from cellfuse.capture.trace import Slot, Trace, slot
from cellfuse.compat.stacks import is_checkpointed, outside_checkpoints
from cellfuse.compat.tensors import is_strided
from cellfuse.device.options import Outrun
from cellfuse.errors import Refusal
from cellfuse.run.call import invoke
from cellfuse.run.watcher import Watcher, recorded

MAX_WATCHED = 16  # steps, until the state gives the same answers as at an earlier one
MAX_REMEMBERED = 512
_KEEP_IN_STATE = "Carry everything that changes in `state` or `xs`."


_remembered: dict[Any, Captured | Refusal] = {}


class TracedStep(NamedTuple):
    """The graph of a step, and what this call gives it beside xs and the state."""

    captured: Captured
    feeds: list[Tensor]
    numbers: list[float]
    y_structure: tree.Structure


class _Known(NamedTuple):
    """What a script leads to."""

    traced: TracedStep  # without feeds
    names: dict[Slot, int]  # of the tensors from outside the step
    constants: dict[Slot, Tensor]  # those that `torch.tensor` made from the script's own numbers
    edited: tuple[int, ...]  # the leaves of xs and init that the step edits in place
    as_given: list[int] | None  # the name of each feed, if none has to be computed or moved
    last: list[Tensor]  # the feed that holds the graph's numbers, if `as_given` names one by -1


class Tracer(Watcher):
    has_filled_a_cache = False  # the first step changed something, and the next did not
    is_standalone = False  # as of a `Trace`
    _may_have_functions = False
    _edited: tuple[int, ...] = ()

    _may_yield = _is_checkpointed = False

    def run(self, may_yield: bool = False) -> TracedStep:
        """Raises `Refusal` if the step cannot be compiled, or if it `may_yield` to a quicker plain loop.

        Otherwise the loop and torch's generator are as they were.
        """
        self._may_yield, self._is_checkpointed = may_yield, is_checkpointed()
        return outside_checkpoints(self._run)

    def _run(self) -> TracedStep:
        snapshot = self.snapshot
        self._key = opening = self._opening(), *snapshot.code
        with_functions = opening, backwards.BackwardFollower
        if snapshot.is_restorable and (
            traced := self._follow(opening, script.Follower)
            or self._follow(with_functions, backwards.BackwardFollower)
        ):
            return traced
        if not self.loop.remaining:  # which shows only now, if the lengths lie on a GPU
            raise Outrun("no row has a step to record")
        self._recall(needs_names=self._is_checkpointed)
        probes.check(Reliance.STEPS)
        if torch.is_grad_enabled():
            probes.check(Reliance.TRAINING)
        traced, change = self._trace_next()
        is_steady, self.has_filled_a_cache = self._is_steady(), change is not None
        is_doubtful = change or not (is_steady and traced.captured.is_confirmed) or snapshot.is_partial
        if is_doubtful and self.loop.remaining:
            traced = self._confirm(traced, change)
        elif change:
            self._refuse_change(change)
        first = self._watched[0].recorder
        is_sure = traced.captured.is_confirmed and is_steady and not change and snapshot.is_restorable
        if self._may_have_functions:
            is_sure = is_sure and first.script.is_complete and not first.calls.queries
            traced = self._with_functions(traced, with_functions if is_sure else None)
        elif is_sure:
            self._publish(opening, traced, first)
        for watched in reversed(self._watched):
            watched.recorder.draws.rewind()
        self.loop.rewind()
        return traced

    def _refuse(self, problem: str) -> NoReturn:
        places = self._watched[0].recorder.trace.places
        raise Refusal(problem, _KEEP_IN_STATE, str(places[0]) if places else "")

    def _refuse_change(self, change: str) -> NoReturn:
        first, *others = self._changes(change)
        raise first.beside(*others)

    def _changes(self, *known: str) -> list[Refusal]:
        """One for each thing outside its state that the last recorded step has changed."""
        recorder, snapshot, _ = self._watched[-1]
        names = dict.fromkeys((*known, *snapshot.changes(functools.partial(_is_recomputed, recorder))))
        start = str(recorder.trace.places[0]) if recorder.trace.places else ""
        return [
            Refusal(f"it changes {name}", _remedy(name), self.snapshot.line_of(name) or start)
            for name in names
        ]

    def _trace_next(self) -> tuple[TracedStep, str | None]:
        """Record the next step. Also returns what it changed outside its state."""
        self.loop.advance(self.record) if self._watched else self._take_first()
        recorder, snapshot, state = self._watched[-1]
        if not self.loop.results[-1].is_like(state, self.call.state_structure):
            self._refuse("the shapes, dtypes or numbers in its state keep changing")
        trace, memory = recorder.trace, aliases.Memory(recorder.trace)
        self._edited = memory.edited()
        if self._has_alias(self._edited, [trace.tensors[x.index] for x in trace.outside]):
            self.undo()  # the step ran on copies, which share nothing
            self.loop.rewind()
            raise Refusal(
                "it edits in place a tensor of `init` or `xs` that shares its memory with another",
                "Give each its own memory with `clone`, or make a new tensor as `h = h + x` does.",
            )
        replaced: list[Tensor] = []

        def is_recomputed(old: Any, new: Any) -> bool:
            replaced.append(new)
            return _is_recomputed(recorder, old, new)

        change = snapshot.change(is_recomputed)
        if not change and recorder.draws.is_seeded:
            change = "the seed of torch's random generator"
        recorder.script.is_complete &= not replaced
        try:
            traced = self._lower(trace)
            memory.check()
        except Refusal as refusal:
            if not change:
                raise
            if len(self._watched) == 1 and self.loop.remaining:  # the first step may have filled a cache
                self.loop.advance(self.record)
            raise refusal.beside(*self._changes()) from None
        varying = traced.captured.varying
        if not change and any(recorder.slots[id(new)] in varying for new in replaced):
            change = "an attribute that holds a tensor"
        if trace.grad and not self._may_have_functions:
            self._may_have_functions = recorder.calls.may_have_functions or functions.unexplained(
                trace, memory
            )
        return traced, change

    def _lower(self, trace: Trace) -> TracedStep:
        call = self.call
        has_lengths = call.timeline.is_ragged or call.has_stop
        required = call.likely_axes() if call.needs_rows else None
        trace.is_standalone = self.is_standalone
        captured = _lowered(trace, required, has_lengths, call.reset is not None)
        tensors = {slot(index): tensor for index, tensor in enumerate(trace.tensors)}
        feeds = fetch(captured, tensors, captured.recipes, trace.numbers, trace.device)
        if not all(is_strided(feed) and feed.device == trace.device for feed in feeds):
            raise Refusal("it uses a sparse tensor, a tensor subclass, or a tensor on another device")
        if has_lengths and any(y.is_shared or (y.batch and y.batch[1:] != (1, 1)) for y in captured.layouts):
            raise Refusal(
                "with lengths or until, each tensor of y must have an axis that holds just the rows"
            )
        return TracedStep(captured, feeds, trace.numbers, self.loop.results[0].y_structure)

    def _has_alias(self, edited: Sequence[int], outside: Sequence[Tensor]) -> bool:
        call = self.call
        return bool(edited) and aliases.has_alias(edited, [*call.xs, *call.init, *outside], len(call.xs))

    def _is_steady(self) -> bool:
        """Whether the next step's state would answer the step's questions as a watched one has.

        A state of zeros needs no gradient, say, but the next one does, and a step may branch on that.
        """
        names = {name for watched in self._watched for name in watched.recorder.calls.queries}
        if not (names and self.loop.remaining):
            return not names

        used: set[Slot] = set()
        for recorder, _, _ in self._watched:
            trace = recorder.trace
            used.update(recorder.calls.queried, trace.next, *(op.operands() for op in trace.ops))

        def answers(state: Sequence[Tensor]) -> list[Hashable]:
            leaves = [leaf for i, leaf in enumerate(state, len(self.call.xs)) if slot(i) in used]
            return [script.VARYING_QUERIES[name](leaf) for name in names for leaf in leaves]

        return answers(self.loop.next_state()) in [answers(watched.state) for watched in self._watched]

    def _confirm(self, first: TracedStep, change: str | None) -> TracedStep:
        """Watch more steps, which must all do what the first did. The first alone may fill a cache."""
        while True:
            later, later_change = self._trace_next()
            if not later_change and self._watched[-1].snapshot.has_advanced_a_generator():
                later_change = "an iterator"
            if later_change or not self._agree(first, later, change is not None):
                if change := later_change or change:
                    self._refuse_change(change)
                self._refuse("it does something else at each step")
            first.captured.is_confirmed = later.captured.is_confirmed = True
            if not self.loop.remaining or self._is_steady():
                return later if change else first
            if len(self._watched) == MAX_WATCHED:
                self._refuse("it asks for `requires_grad` or strides of a state in which they keep changing")

    def _with_functions(self, traced: TracedStep, opening: Hashable) -> TracedStep:
        """The step with the backwards of any custom Functions. Given an `opening`, it gets a script."""
        probes.check(Reliance.FUNCTIONS)
        call, first = self.call, self._watched[0].recorder
        given = functions.needing_gradients([*first.originals.values()])
        x, state = given[: len(call.xs)], given[len(call.xs) :]
        recorder, snapshot = functions.AutogradRecorder(x, state, call.timeline.rows), Snapshot(call.step)
        try:
            recorded(call, recorder, x, state)
            if recorder.calls.queries and not _same_graph(traced, self._lower(recorder.trace)):
                raise Refusal("it applies a custom Function, and also branches on `requires_grad`")
            functions.add_backwards(recorder)
            aliases.Memory(recorder.trace).check()
            if change := snapshot.change(
                lambda old, new: isinstance(old, Tensor) and id(new) in recorder.slots
            ):
                self._refuse(f"the backward of a custom Function changes {change}")
            found = self._lower(recorder.trace)
            if opening and recorder.trace.has_functions and recorder.script.is_complete:
                backwards.write(recorder)
                self._publish(opening, found, recorder)
        except Exception as error:
            snapshot.restore()
            raise (
                error
                if isinstance(error, Refusal)
                else Refusal(f"it fails on inputs that need a gradient: {error}")
            ) from None
        finally:
            recorder.undo()
        return found if recorder.trace.has_functions else traced

    def _agree(self, a: TracedStep, b: TracedStep, has_filled_a_cache: bool) -> bool:
        def parameters(trace: Trace) -> set[int]:
            return {id(t) for t in (trace.tensors[slot.index] for slot in trace.outside) if t.requires_grad}

        def equal(x: Tensor, y: Tensor) -> bool:
            return x is y or (x.shape == y.shape and bool(((x == y) | ((x != x) & (y != y))).all()))

        first, second = self._watched[0].recorder, self._watched[-1].recorder
        before, after = first.draws.first, second.draws.first
        is_reseeded = before is not None and after is not None and torch.equal(before, after)
        uses_the_same = repr(a.numbers) == repr(b.numbers) and parameters(first.trace) == parameters(
            second.trace
        )
        return (
            _same_graph(a, b)
            and (has_filled_a_cache or uses_the_same)
            and not is_reseeded
            and all(map(equal, a.feeds, b.feeds))
        )

    def _opening(self) -> Hashable:
        """All that a step is given."""
        call, first = self.call, self.call.xs[0]
        return (
            call.x_structure,
            call.state_structure,
            *map(_describe_tokens, call.xs),
            *map(script.describe, call.init),
            # Only the step can tell the rows of a call that has no more than `until`.
            None
            if call.has_stop and call.reset is None and not call.timeline.is_ragged
            else call.timeline.extent[1:],
            call.needs_rows,
            self.is_standalone,
            call.reset is None,
            call.loose_reset_to is None,
            tuple([leaf.requires_grad for leaf in call.reset_to]) if call.reset_to else None,
            torch.is_grad_enabled(),
            torch.get_default_dtype(),
            first.device,
            torch.get_autocast_dtype("cpu" if first.is_cpu else first.device.type),
        )

    def _publish(self, opening: Hashable, traced: TracedStep, recorder: Recorder) -> None:
        writer, trace = recorder.script, recorder.trace
        if not writer.is_complete or traced.captured.origins is None:
            return
        outside = {slot: trace.tensors[slot.index] for slot in trace.outside}
        fresh = trace.fresh()
        constants = {slot: t.detach().clone() for slot, t in outside.items() if slot in fresh}
        names = {
            slot: writer.names.numbers.get(id(t), -1) for slot, t in outside.items() if slot not in constants
        }
        if -1 not in names.values():
            as_given = _as_given(traced, names, trace.device)
            last = [feed for name, feed in zip(as_given or (), traced.feeds) if name < 0]
            known = _Known(traced._replace(feeds=[]), names, constants, self._edited, as_given, last)
            writer.publish(opening, known)

    def _run_on(self, given: list[Tensor]) -> Any:
        count = len(self.call.xs)
        return invoke(self.call, given[:count], given[count:])

    def _follow(self, opening: Hashable, kind: type[script.Follower]) -> TracedStep | None:
        call, snapshot = self.call, self.snapshot
        if (start := script.start_of(opening)) is None:
            return None
        followed = script.follow(start, self._run_on, kind)
        if snapshot.change():
            snapshot.restore(sparing=True)
            if snapshot.change() and snapshot.is_alone:  # the step did it after all, if it does it again
                again = Snapshot(call.step)
                script.follow(start, self._run_on, kind)
                if again.change():
                    snapshot.restore()
            return None
        if followed is None:
            return None
        ((captured, _, numbers, y_structure), names, constants, edited, as_given, last), tensors = followed
        if captured.surplus > 1 and self._may_yield:  # before its feeds are computed
            raise Outrun(surplus.PROBLEM, Outrun.REMEDY)
        if as_given is not None and not edited:
            return TracedStep(captured, [*map((tensors + last).__getitem__, as_given)], numbers, y_structure)
        known = dict(zip(names, map(tensors.__getitem__, names.values())))
        known |= constants
        if edited and self._has_alias(edited, [*known.values()]):
            return None
        feeds = fetch(captured, known, captured.origins, numbers, call.xs[0].device)
        return TracedStep(captured, feeds, numbers, y_structure)


def _describe_tokens(x: Tensor) -> Hashable:
    return tuple(x.shape)[1:], x.stride()[1:], x.dtype, x.requires_grad


def _as_given(traced: TracedStep, names: dict[Slot, int], device: torch.device) -> list[int] | None:
    """The names of the feeds, unless `fetch` has to do more than look them up."""
    found = []
    for (own, batch), feed in zip(traced.captured.feeds, traced.feeds):
        # On a GPU, `fetch` moves scalars there, and keeps the numbers alive for a CUDA graph.
        is_fixed = device.type == "cpu" or (own is not None and feed.dim())
        if batch is not None or not is_fixed or not (own is None or own in names):
            return None
        found.append(-1 if own is None else names[own])
    return None if traced.captured.origins else found


def _is_recomputed(recorder: Recorder, old: Any, new: Any) -> bool:
    """A hook may set a weight anew at each step, as pruning does, if it never reads the old one."""
    return isinstance(old, Tensor) and id(old) not in recorder.slots and id(new) in recorder.slots


def _remedy(change: str) -> str:
    if change in ("Python's `random`", "NumPy's random generator"):
        return "Draw random numbers with torch."
    return f"{_KEEP_IN_STATE} Return what is to be collected as part of y."


def _same_graph(a: TracedStep, b: TracedStep) -> bool:
    first, second = a.captured, b.captured
    return (first.step, first.layouts, first.axes) == (second.step, second.layouts, second.axes)


def _lowered(trace: Trace, required: Axes | None, has_lengths: bool, has_resets: bool) -> Captured:
    key = trace.fingerprint(), tuple(trace.places), required, has_lengths, has_resets
    found = _remembered.get(key)
    if found is None:
        try:
            found = lower_any(trace, required, has_lengths, has_resets)
        except Refusal as refusal:
            found = refusal.beside()  # a copy, without the traceback and its tensors
        except (ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise Refusal(f"an operation has arguments that its rule doesn't expect: {error!r}") from error
        for oldest in list(_remembered)[: -MAX_REMEMBERED + 1]:
            _remembered.pop(oldest, None)
        _remembered[key] = found
    if isinstance(found, Refusal):
        raise found.beside()
    return found
