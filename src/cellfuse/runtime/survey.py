"""Watch the first steps of a call, and decide whether one graph stands for all of them.

The watched steps are those of the plain loop. If the step is refused, the loop just carries on, so
its side effects are exactly those of a loop that was never watched.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from cellfuse.capture.functions import record_backwards
from cellfuse.capture.invariants import fetch
from cellfuse.capture.lower import FLOATS, Captured, lower
from cellfuse.capture.private import is_plain
from cellfuse.capture.record import Recorder
from cellfuse.capture.trace import Trace
from cellfuse.capture.watch import Snapshot
from cellfuse.errors import Refusal
from cellfuse.passes.outside import Split, split
from cellfuse.runtime.call import Call, Result, run_step
from cellfuse.runtime.plain import PlainLoop

MAX_REMEMBERED = 512
_KEEP_IN_STATE = "Carry everything that changes in `state` or `xs`."


@dataclass
class Lowered:
    captured: Captured
    split: Split
    is_confirmed: bool = False  # two consecutive steps have given this graph


_remembered: dict[Any, Lowered] = {}


@dataclass
class Look:
    """One watched step."""

    trace: Trace
    lowered: Lowered
    feeds: list[Tensor]
    change: str | None


@dataclass
class Survey:
    loop: PlainLoop
    _traces: list[tuple[Recorder, Snapshot]] = field(default_factory=list)

    def run(self) -> Look:
        """Raises `Refusal` if the step cannot be compiled. Otherwise torch's generator is as it was."""
        look = self._look()
        is_doubtful = look.change or not look.lowered.is_confirmed or self._traces[0][1].is_partial
        if is_doubtful and self.loop.remaining:
            first, look = look, self._look()
            if look.change or not _agree(first, look):
                changed = look.change or first.change
                problem = (
                    f"it changes {changed} at each step" if changed else "it does something else at each step"
                )
                raise Refusal(problem, _KEEP_IN_STATE, _where(look.trace))
            look.lowered.is_confirmed = True
        elif look.change:
            raise Refusal(f"it changes {look.change}", _KEEP_IN_STATE, _where(look.trace))
        self._traces[0][0].rewind_generator()
        return look

    def undo(self) -> None:
        """For when no loop is going to run."""
        for recorder, snapshot in reversed(self._traces):
            recorder.restore_tensors()
            recorder.rewind_generator()
            snapshot.restore()

    def record(self, call: Call, x: Sequence[Tensor], state: Sequence[Tensor]) -> Result:
        # Copies, so that a step which works in place leaves the caller's tensors to the kernel.
        x, state = [leaf.clone() for leaf in x], [leaf.clone() for leaf in state]
        recorder = Recorder(x, state, call.rows)
        self._traces.append((recorder, Snapshot(call.step)))
        with recorder.watching():
            result = run_step(call, x, state)
        recorder.trace.ys = tuple(map(recorder.slot_of, result.ys))
        recorder.trace.next = tuple(map(recorder.slot_of, result.state))
        return result

    def _look(self) -> Look:
        self.loop.advance(self.record)
        recorder, snapshot = self._traces[-1]
        trace = recorder.trace
        replaced: list[tuple[Tensor, Tensor]] = []

        def is_recomputed(old: Any, new: Any) -> bool:
            """A hook may set a weight anew at each step, as pruning does, if it never reads the old one."""
            is_swap = isinstance(old, Tensor) and isinstance(new, Tensor) and id(old) not in recorder.slots
            replaced.append((old, new))
            return is_swap and id(new) in recorder.slots

        change = snapshot.change(is_recomputed)
        if recorder.applications:
            if change:  # applying a Function again might repeat that change
                raise Refusal(f"it changes {change}", _KEEP_IN_STATE, _where(trace))
            record_backwards(recorder)
        lowered = _lowered(trace)
        if not change and any(recorder.slots[id(new)] in lowered.captured.varying for _, new in replaced):
            change = "an attribute that holds a tensor"
        feeds = [fetch(feed, trace, lowered.captured.recipes) for feed in lowered.captured.feeds]
        if not all(map(is_plain, feeds)):
            raise Refusal("it uses a sparse tensor, a tensor subclass, or one that is not on the CPU")
        is_rows_first = all(layout.batch in (None, (0, 1, 1)) for layout in lowered.captured.layouts)
        if self.loop.call.lengths is not None and not is_rows_first:
            raise Refusal("with lengths, the rows of y must be its first axis")
        return Look(trace, lowered, feeds, change)


def _lowered(trace: Trace) -> Lowered:
    key = trace.fingerprint(), tuple(trace.places)
    found = _remembered.get(key)
    if found is None:
        captured = lower(trace)
        exact = [
            y for y, layout in zip(captured.step.outputs, captured.layouts) if layout.dtype not in FLOATS
        ]
        found = Lowered(captured, split(captured.step, exact))
        for oldest in list(_remembered)[: -MAX_REMEMBERED + 1]:
            _remembered.pop(oldest, None)
        _remembered[key] = found
    return found


def _where(trace: Trace) -> str:
    return "{}:{}".format(*trace.places[0]) if trace.places else ""


def _agree(a: Look, b: Look) -> bool:
    def parameters(trace: Trace) -> set[int]:
        return {id(t) for t in (trace.tensors[slot.index] for slot in trace.outside) if t.requires_grad}

    def equal(x: Tensor, y: Tensor) -> bool:
        return x is y or (x.shape == y.shape and bool(((x == y) | ((x != x) & (y != y))).all()))

    first, second = a.lowered.captured, b.lowered.captured
    return (
        (first.step, first.layouts) == (second.step, second.layouts)
        and (
            a.change is not None
            or (repr(a.trace.numbers) == repr(b.trace.numbers) and parameters(a.trace) == parameters(b.trace))
        )
        and all(map(equal, a.feeds, b.feeds))
    )
