"""The plain Python loop: what `scan` means, and what runs when a step cannot be compiled."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from cellfuse import tree
from cellfuse.capture.lowering.rows import Axes, axis_of_size
from cellfuse.device.timeline import Timeline, choose_rows
from cellfuse.run.call import Call, Outcome, check_reset_to, run_step, shapes_of, widened, without_rows

Runner = Callable[[Call, Sequence[Tensor], Sequence[Tensor]], Outcome]


class PlainLoop:
    """The loop, one step at a time. Capture watches its first steps, so a refusal wastes none."""

    def __init__(self, call: Call) -> None:
        self.call, self.timeline = call, call.timeline
        self.rewind()

    def rewind(self) -> None:
        self.state, self.structure = self.call.init, self.call.state_structure
        vars(self).pop("remaining", None)
        self.results: list[Outcome] = []
        self._last: list[Tensor] = []  # copies of the inputs and the state that the last step was given
        self._stopped: Tensor | None = None

    # These four wait for lengths that lie on a GPU, so a call that takes no step must not ask for them.
    @functools.cached_property
    def remaining(self) -> range:
        return self.times

    @property
    def times(self) -> range:
        return range(self._longest - 1, -1, -1) if self.call.reverse else range(self._longest)

    @functools.cached_property
    def _longest(self) -> int:
        return self.timeline.steps if (lengths := self.timeline.sorted_lengths) is None else lengths.item(0)

    @functools.cached_property
    def _shortest(self) -> int:
        return self.timeline.steps if (lengths := self.timeline.sorted_lengths) is None else lengths.item(-1)

    @functools.cached_property
    def _lengths(self) -> Tensor:
        return self.timeline.lengths_on(self.call.xs[0].device)

    @functools.cached_property
    def _axes(self) -> Axes:
        return self.call.likely_axes()

    def next_state(self) -> list[Tensor]:
        """What the next step will be given."""
        return self.state if self.call.reverse else self._restart(self.remaining[0], self.state)

    def next_inputs(self) -> list[Tensor]:
        t = self.remaining[0]
        if not self.timeline.is_ragged:
            return [x[t] for x in self.call.xs]
        return [
            x[t] if axis is None else _moved(self.timeline.at(_moved(x, axis + 1, 1), t), 0, axis)
            for x, axis in zip(self.call.xs, self._axes.xs)
        ]

    def advance(self, runner: Runner) -> None:
        """Take the next step through `runner`."""
        self._step(self.next_inputs(), runner)

    def finish(self) -> Outcome:
        """Take the remaining steps, and return the outputs of all as tokens. There must be at least one."""
        timeline, xs = self.timeline, self.call.xs
        if timeline.is_ragged:
            xs = [
                x if axis is None else _moved(timeline.pad(_moved(x, axis + 1, 1)), 1, axis + 1)
                for x, axis in zip(xs, self._axes.xs)
            ]
        by_step = [x.unbind() for x in xs]
        while self.remaining:
            t = self.remaining[0]
            # Autograd lets a step edit `xs[t]` in place, but not a result of `unbind`.
            self._step([x[t].clone() if x[t].requires_grad else x[t] for x in by_step], run_step)
        results = self.results[::-1] if self.call.reverse else self.results
        ys = [torch.stack(steps) for steps in zip(*(result.ys for result in results))]
        if missing := timeline.steps - len(results):
            before = self._longest - len(results) if self.call.reverse else 0
            ys = [padded(y, before, missing - before) for y in ys]
        return Outcome([*map(timeline.unpad, ys)], results[0].y_structure, self.state, self.structure)

    def rest(self) -> Call:
        """The remaining steps as a call of their own. The call must not need rows."""
        call, count = self.call, len(self.remaining)
        xs = [x[:count] if call.reverse else x[len(x) - count :] for x in call.xs]
        timeline = Timeline(count, self.timeline.rows)
        return call._replace(xs=xs, init=self.state, state_structure=self.structure, timeline=timeline)

    def join(self, rest: Outcome) -> Outcome:
        """The outcome of the whole call, from that of `rest`."""
        self._check_outputs(rest.y_structure, [y[0] for y in rest.ys])
        order, ys = -1 if self.call.reverse else 1, []
        for y, *steps in zip(rest.ys, *(result.ys for result in self.results)):
            ys.append(torch.cat([*(step[None] for step in steps), y][::order]))
        return rest._replace(ys=ys)

    def _step(self, x: list[Tensor], runner: Runner) -> None:
        call = self.call
        if self.structure is not call.state_structure:
            call = call._replace(state_structure=self.structure)
        if call.needs_rows:
            result = self._step_by_rows(self.remaining[0], x, runner)
        else:
            result = runner(call, x, self.state)
            self.state, self.structure = [*map(widened, result.state)], result.state_structure
        self._check_outputs(result.y_structure, result.ys)
        self.results.append(result)
        self.remaining = self.remaining[1:]

    def _check_outputs(self, structure: tree.Structure, ys: Sequence[Tensor]) -> None:
        for first in self.results[:1]:
            if structure != first.y_structure:
                raise ValueError(
                    f"the step's y must keep its structure; got {first.y_structure}, then {structure}"
                )
            if any(a.shape != b.shape for a, b in zip(first.ys, ys)):
                raise ValueError(
                    f"the step's y must keep its shapes; got {shapes_of(first.ys)}, then {shapes_of(ys)}"
                )

    def _step_by_rows(self, t: int, x: list[Tensor], runner: Runner) -> Outcome:
        call, before = self.call, self.state
        if not self.results:
            self._check_rows()
        if t >= self._shortest or self._stopped is not None:  # rows that stand still must not see an edit
            before = [leaf.clone() for leaf in before]
        result = runner(call, *self._with_stand_ins(t, x, self.next_state()))
        if result.state_structure != self.structure or any(
            old.dim() != new.dim() for old, new in zip(before, result.state)
        ):
            raise ValueError(
                f"with lengths, reset or until, the step must keep the state as {self.structure} with shapes "
                f"{shapes_of(before)}; got {result.state_structure} with {shapes_of(result.state)}"
            )
        state = [*map(widened, result.state)]
        state = self._restart(t, state) if call.reverse else state
        if self.timeline.is_ragged or call.has_stop:
            live = t < self._lengths if self._stopped is None else (t < self._lengths) & ~self._stopped
            ys = [choose_rows(live, y, None, axis) for y, axis in zip(result.ys, self._y_axes(result))]
            result = result._replace(ys=ys)
            state = [choose_rows(live, *triple) for triple in zip(state, before, self._axes.state)]
            if call.has_stop:
                self._stop(t, ys[-1])
        self.state = state
        return result

    def _check_rows(self) -> None:
        call = self.call
        if call.loose_reset_to is not None:
            check_reset_to(call.loose_reset_to, call.init, call.state_structure)
        if None in self._axes.state:
            number = self._axes.state.index(None)
            name, shape = tree.paths(call.state_structure, "init")[number], list(call.init[number].shape)
            raise without_rows(name, self.timeline.rows, f"its shape is {shape}")

    def _y_axes(self, result: Outcome) -> Sequence[int | None]:
        rows = self.timeline.rows
        axes = self._axes.ys or [axis_of_size(y.shape, rows) for y in result.ys]
        if self.call.has_stop and result.ys[-1].shape != (rows,):
            raise ValueError(
                f"until must give one boolean for each of the {rows} rows; got {len(result.ys[-1])}"
            )
        if None in axes:
            structure = result.y_structure.children[0] if self.call.has_stop else result.y_structure
            name = tree.paths(structure, "y")[number := axes.index(None)]
            raise without_rows(f"the step's {name}", rows, f"its shape is {list(result.ys[number].shape)}")
        return axes

    def _stop(self, t: int, flags: Tensor) -> None:
        self._stopped = flags if self._stopped is None else self._stopped | flags
        has_more = self._lengths > (0 if self.call.reverse else t + 1)
        if not (has_more & ~self._stopped).any():
            self.remaining = self.remaining[:1]

    def _with_stand_ins(
        self, t: int, x: list[Tensor], state: list[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """A row without this step repeats a real one. So it fails no check, and sends no NaN backward."""
        call, axes, count = self.call, self._axes, len(x)
        if self._stopped is not None:
            live = (t < self._lengths) & ~self._stopped
            triples = zip((*x, *state), self._last, axes.xs + axes.state)
            given = [new if a is None else choose_rows(live, new, old, a) for new, old, a in triples]
            x, state = given[:count], given[count:]
        if t >= self._shortest:
            lengths = self._lengths
            if self._last and not call.reverse:
                olds = self._last[-len(state) :]
                state = [choose_rows(t < lengths, *triple) for triple in zip(state, olds, axes.state)]
            if not self._shortest:
                longest = lengths.argmax()[None]
                state = [
                    choose_rows(lengths > 0, leaf, leaf.detach().index_select(axis or 0, longest), axis)
                    for leaf, axis in zip(state, axes.state)
                ]
        if call.has_stop or (self.timeline.is_ragged and t + 1 >= self._shortest):
            self._last = [leaf.detach().clone() for leaf in (*x * call.has_stop, *state)]
        return x, state

    def _restart(self, t: int, state: list[Tensor]) -> list[Tensor]:
        call = self.call
        if call.reset is None:
            return state
        targets: Sequence[Tensor | None] = call.reset_to or [None] * len(state)
        return [choose_rows(~call.reset[t], *triple) for triple in zip(state, targets, self._axes.state)]


def padded(y: Tensor, before: int, after: int) -> Tensor:
    """With steps of zeros at its ends."""
    return torch.cat([y.new_zeros(before, *y.shape[1:]), y, y.new_zeros(after, *y.shape[1:])])


def _moved(tensor: Tensor, source: int, destination: int) -> Tensor:
    return tensor if source == destination else tensor.movedim(source, destination).contiguous()
