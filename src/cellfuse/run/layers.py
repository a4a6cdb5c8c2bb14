"""`Layers`: the one way in which `scan`, `Recurrent` and the stock modules run.

Each pass runs compiled if it can, and as the plain loop if not. Compiled passes share a network where their
back end gains by that, which is how directions come to run side by side and layers as a wavefront.
"""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cellfuse import tree
from cellfuse.compat.exporting import is_exporting
from cellfuse.compat.modes import autocast_dtype, is_any_autocast_enabled
from cellfuse.compat.stacks import is_checkpointed, save_marker
from cellfuse.device import observer
from cellfuse.device.backend import Resident
from cellfuse.device.options import Options, Outrun
from cellfuse.device.timeline import Timeline
from cellfuse.errors import Alarm, Refusal, UnsupportedStep
from cellfuse.run.arranged import ArrangedStep
from cellfuse.run.autograd import wanted_of
from cellfuse.run.backends import backend_for, needs_torch_ops
from cellfuse.run.call import Call, Outcome, Result, widened
from cellfuse.run.compiled import BoundStep, assemble, bind_step, run_compiled
from cellfuse.run.export.loop import export_call
from cellfuse.run.export.rows import ExportTimeline
from cellfuse.run.plain import PlainLoop
from cellfuse.run.tracer import Tracer
from cellfuse.run.unsteady import run_unsteady
from cellfuse.run.watcher import Unsteady, Watcher

MAX_REWRITES = 8  # of a call whose state takes several steps to settle
_PLAIN, _ARRANGED, _COMPILED = range(3)  # routes; each further pass of a network adds one to the last
Started = BoundStep | ArrangedStep | PlainLoop | Result


def over_layers(depth: int, drop: Callable[[Any], Any], x: Any, run: Callable[..., Any]) -> tuple[Any, Any]:
    """The loop over layers, with `drop` between them. Dynamo must be able to trace it.

    `run(layer, x)` takes one or more layers, and returns their number, their output and their final state.
    """
    layer, finals = 0, []
    while layer < depth:
        count, x, state = run(layer, drop(x) if layer else x)
        layer += count
        finals.append(state)
    return x, finals[0] if len(finals) == 1 else [torch.cat(leaves) for leaves in zip(*finals)]


class Layers(ABC):
    """The checked arguments of a call. Its passes are numbered by layer, and then by direction."""

    grown: tree.Structure | None = None  # of the final state, if it may differ from that of the first
    narrows_state = True  # whether the final state gets the dtype of autocast
    has_one_route = False  # whatever its steps have done in earlier calls
    _rewrites = MAX_REWRITES  # that are left

    def __init__(
        self,
        timeline: Timeline,
        options: Options,
        state: Sequence[Tensor] | None,
        is_stacked: bool = True,
        depth: int = 1,
        directions: int = 1,
        dropout: float = 0,
    ) -> None:
        """Each leaf of `state` is [passes, B, ...] if it `is_stacked`. None stands for zeros."""
        self.timeline, self.options, self.is_stacked = timeline, options, is_stacked
        self.depth, self.directions, self.dropout = depth, directions, dropout
        self._is_casting = is_any_autocast_enabled()
        self.state = [*map(widened, state)] if state and self._is_casting else state

    @abstractmethod
    def call(self, number: int, x: Tensor) -> Call:
        """A pass, given the tokens that its layer takes."""

    def run(self, x: Tensor) -> tuple[Any, list[Tensor]]:
        """The last layer's output, and the leaves of the final state."""
        y, finals = over_layers(self.depth, self._drop, x, self._run_from)
        return y, [*map(_narrowed, finals)] if self._is_casting and self.narrows_state else finals

    def resident(self, x: Tensor, state: Sequence[Tensor], batch_first: bool) -> Resident | None:
        """All layers, set up for chunks like `x` and to update `state` in place, if they can be."""
        first = self._bind_ahead(0, x)
        if not (first and first.can_join and 0 in first.compiled.ports and state):
            return None
        if (above := self._bind_above([first], self.depth)) is None:
            return None
        network, tensors = assemble([first, *above], 1, state, is_stacked=True)
        chunk = first.compiled.ports.index(0)
        is_in_place = all(tensors[i] is leaf for i, leaf in zip(network.inits, state))
        dtypes = {x.dtype, network.formats[chunk], network.outputs[0].dtype, *first.compiled.formats.outputs}
        if not is_in_place or len(dtypes) > 1:
            return None
        given = [None if i == chunk else tensor for i, tensor in enumerate(tensors)]
        with contextlib.suppress(Refusal):  # a call for each chunk will say why
            return first.backend.resident(network, given, self.timeline, self.options, batch_first)
        return None

    def _drop(self, x: Tensor) -> Tensor:
        return F.dropout(x, self.dropout) if self.dropout else x

    def _run_from(self, layer: int, x: Tensor) -> tuple[int, Any, list[Tensor]]:
        if self.depth == self.directions == 1:
            ys, structure, finals = self._run_alone(0, self._start(0, x), x)
            return 1, tree.unflatten(structure, ys), finals
        numbers = range(layer * self.directions, (layer + 1) * self.directions)
        sides: list[Any] = []
        for number in numbers:
            sides.append(side := self._start(number, x))
            # A pass may wait for the others only while none of them has any effects.
            if not (isinstance(side, BoundStep) and side.can_join):
                sides = [self._run_alone(own, side, x) for own, side in zip(numbers, sides)]
        if len(steps := self._joined(layer, sides)) > 1:
            with contextlib.suppress(Refusal):  # each pass will meet it again
                ys, _, finals = self._run_compiled(numbers[0], steps, self.directions)
                return len(steps) // self.directions, ys[0], finals
        results = [self._run_alone(number, side, x) for number, side in zip(numbers, sides)]
        ys, structure, finals = results[0]
        if len(results) > 1:
            ys = [torch.cat([result.ys[0] for result in results], len(self.timeline.leading))]
            finals = [torch.cat(leaves) for leaves in zip(*(result.state for result in results))]
        return 1, tree.unflatten(structure, ys), finals

    def _start(self, number: int, x: Tensor) -> Started:
        """Compile a pass. If that cannot be done, return its plain loop, which may have begun."""
        call = self.call(number, x)
        if type(self.timeline) is ExportTimeline:
            if not is_exporting():
                from cellfuse.run.fullgraph.step import trace_call

                return self._finished(trace_call(call, self.timeline.given, self.options))
            exported = export_call(call, self.options.backend == "torch")
            return PlainLoop(call) if exported is None else self._finished(exported)
        plain = PlainLoop(call)
        try:
            if self._may_compile(plain) and (step := self._compile(Tracer(plain, self._rewrites > 0))):
                return step
            if plain.call.needs_rows and plain.remaining and self.timeline.rows and not plain.results:
                Watcher(plain, self._rewrites > 0).check_rows()
            return plain
        except Unsteady as unsteady:
            watcher = unsteady.watcher
        try:
            outcome = run_unsteady(watcher, self._run_rewritten, self._fall_back)
        except UnsupportedStep:
            watcher.undo()
            raise
        observer.report(watcher.undo)
        if not watcher.loop.remaining:
            self._mark(_PLAIN, 0)
        return self._finished(outcome)

    def _mark(self, route: int, steps: int) -> None:
        """Tell a checkpoint how the steps that it sees are run, so that it can compare its two runs.

        It pairs their saved tensors by order. A step that fills a cache in the first run takes another route
        in the second, and the wrong pairs would go unnoticed where their shapes agree.
        """
        if not self.has_one_route and is_checkpointed():
            save_marker(route, steps)

    def _compile(self, tracer: Tracer) -> BoundStep | ArrangedStep | None:
        try:
            return self._bind(tracer)
        except Refusal as refusal:
            try:
                self._fall_back(refusal)
            except Exception:
                tracer.undo()
                raise
            observer.report(tracer.undo)
        return None

    def _run_rewritten(self, call: Call, is_trial: bool) -> Outcome:
        options = self.options
        if any(leaf.device != call.xs[0].device for leaf in call.init) and not needs_torch_ops(options):
            refusal = Refusal(
                "it keeps a tensor on another device than its inputs", "Keep all on one device."
            )
            if is_trial:
                raise refusal
            self._fall_back(refusal)
            options = options._replace(backend="torch")
        layers = (Trial if is_trial else OnePass)(call, options)
        layers._rewrites = 0 if is_trial else self._rewrites - 1
        # Backward reads the first state, and what a step keeps in place is about to be overwritten.
        layers.state = [leaf.clone() for leaf in call.init]
        ys, state = layers.run(call.xs[0])
        return Outcome(*tree.flatten(ys, "ys"), state, layers.grown or call.state_structure)

    def _bind_ahead(self, number: int, x: Tensor) -> BoundStep | None:
        """Compile a pass whose input does not exist yet. `x` is like it, but for its values."""
        if x.requires_grad or not self._may_compile(plain := PlainLoop(self.call(number, x))):
            return None
        if not (tracer := Tracer(plain)).snapshot.is_restorable:
            return None
        with contextlib.suppress(Exception):  # whatever goes wrong comes again on the real input
            step = self._bind(tracer)
            if isinstance(step, BoundStep) and not tracer.has_filled_a_cache:
                return step
        tracer.undo()
        return None

    def _may_compile(self, plain: PlainLoop) -> bool:
        is_empty = plain.timeline.is_empty or plain.call.xs[0].is_meta
        return not (is_empty or needs_torch_ops(self.options))

    def _bind(self, tracer: Tracer) -> BoundStep | ArrangedStep:
        call = tracer.call
        backend = backend_for(self.options, [*call.xs, *call.init])
        traced = tracer.run(self.options.may_yield)
        if traced.captured.axes is not None or call.has_stop:
            return ArrangedStep(backend, traced, call)
        resets = () if call.reset is None else [self.timeline.unpad(call.reset), *(call.reset_to or ())]
        return bind_step(backend, traced, call.xs, resets, call.reverse, self.options.precision)

    def _fall_back(self, refusal: Refusal) -> None:
        self.options.fall_back(refusal)

    def _joined(self, layer: int, sides: Sequence[BoundStep | Result]) -> list[BoundStep]:
        """The passes that run as one network from `layer` on: none, its directions, or all that remain."""
        steps = [side for side in sides if isinstance(side, BoundStep)]
        if len(steps) < len(sides) or not steps[0].is_like(steps[-1]) or not self._is_taken(steps, 1):
            return []
        depth = self.depth - layer
        if depth > 1 and not self.dropout and self._is_taken(steps, depth):
            above = self._bind_above(steps, depth)
            if above and self._is_taken(steps + above, depth):
                return steps + above
        return steps

    def _is_taken(self, steps: Sequence[BoundStep], depth: int) -> bool:
        loop, (length, rows, _, _) = steps[0].compiled.loop, self.timeline.extent
        size = length * rows * loop.step.outputs[0].size * loop.precision.outputs[0].itemsize
        is_training = depth > 1 and self._is_training(steps)
        return steps[0].backend.takes(depth, self.directions, depth * self.directions * size, is_training)

    def _is_training(self, steps: Sequence[BoundStep]) -> bool:
        return bool(wanted_of([*(self.state or ()), *(t for s in steps for t in (*s.inputs, *s.resets))]))

    def _bind_above(self, below: list[BoundStep], depth: int) -> list[BoundStep] | None:
        """The passes of the other layers among the last `depth`, if they can all join those `below`."""
        first, leading, steps = below[0], self.timeline.leading, []
        dtype, width = (
            first.compiled.formats.outputs[0],
            self.directions * first.traced.captured.layouts[0].shape[1],
        )
        row = first.inputs[0].new_zeros(*leading[1:], width, dtype=dtype)
        x = row.requires_grad_(self._is_training(below)).expand(*leading, width)
        for number in range((self.depth - depth + 1) * self.directions, self.depth * self.directions):
            step = self._bind_ahead(number, x)
            if not (step and step.can_join and step.is_like(first) and 0 in step.compiled.ports):
                return None
            steps.append(step)
        return steps

    def _run_alone(self, number: int, side: Started, x: Tensor) -> Result:
        if isinstance(side, Result):
            return side
        alarm = None
        if not isinstance(side, PlainLoop):
            try:
                if isinstance(side, BoundStep):
                    return self._run_compiled(number, [side], 1)
                return self._run_arranged(side)
            except Alarm as raised:
                self._notice(alarm := raised.with_traceback(None))
            except Refusal as refusal:
                self._fall_back(refusal)
            call, axes = self.call(number, x), side.traced.captured.axes
            if axes and axes.ys is not None and call.needs_rows:
                call = call._replace(axes=axes, timeline=call.timeline.with_rows(axes.rows))
            side = PlainLoop(call)
        self._mark(_PLAIN, len(side.remaining))
        outcome = side.finish() if side.times else Watcher(side).without_steps()
        if alarm:  # the plain loop has not raised an error of the user's own
            self._fall_back(alarm)
        return self._finished(outcome)

    def _notice(self, alarm: Alarm) -> None:  # noqa: B027
        """A kernel has raised an alarm, and the plain loop is about to run."""

    def _run_arranged(self, step: ArrangedStep) -> Result:
        self._mark(_ARRANGED, self.timeline.steps)
        result = step.run(step.call.init if self.is_stacked else self.state or (), self.options)
        return result._replace(state=[leaf[None] for leaf in result.state]) if self.is_stacked else result

    def _finished(self, outcome: Outcome) -> Result:
        ys, structure, state, self.grown = outcome
        ys = [*map(_narrowed, ys)] if self._is_casting else ys
        return Result(ys, structure, [torch.stack([leaf]) for leaf in state] if self.is_stacked else state)

    def _run_compiled(self, first: int, steps: list[BoundStep], directions: int) -> Result:
        self._mark(_COMPILED + len(steps) - 1, self.timeline.steps)
        state = self.state
        if state and len(steps) < self.depth * self.directions:
            state = [leaf[first : first + len(steps)] for leaf in state]
        return run_compiled(steps, directions, state, self.is_stacked, self.timeline, self.options)


class OnePass(Layers):
    """A call of `scan`."""

    def __init__(self, call: Call, options: Options) -> None:
        super().__init__(call.timeline, options, call.init, is_stacked=False)
        self._call = call

    def run(self, x: Tensor) -> tuple[Any, list[Tensor]]:
        ys, structure, finals = self._run_alone(0, self._start(0, x), x)
        return tree.unflatten(structure, ys), [*map(_narrowed, finals)] if self._is_casting else finals

    def call(self, number: int, x: Tensor) -> Call:
        return self._call


class Trial(OnePass):
    """A call that must not run as the plain loop. It raises what keeps it from compiling, and is undone."""

    _rewrites = 0

    def _compile(self, tracer: Tracer) -> BoundStep | ArrangedStep:
        try:
            return self._bind(tracer)
        except Exception:
            tracer.undo()
            raise

    def _fall_back(self, refusal: Refusal) -> None:
        raise refusal

    def _notice(self, alarm: Alarm) -> None:
        raise alarm


class DryRun(Trial):
    """A call that is traced for the sake of its obstacles, though it is too small to gain from a kernel."""

    def _run_alone(self, number: int, side: Started, x: Tensor) -> Result:
        raise Outrun("it is so short and small that Python is quicker")


def _narrowed(result: Tensor) -> Tensor:
    return result if (dtype := autocast_dtype(result)) is None else result.to(dtype)
