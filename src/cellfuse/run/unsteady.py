"""Calls whose first step is unlike the later ones, or whose step keeps state outside its arguments.

A graph needs a state of tensors that keep their shapes. So such a call is rewritten into one that has it:

- Without lengths, resets or stops, the plain loop takes the first step, which settles a state that starts
  as None, as a number or in a smaller shape. A second step shows what changes at every step, and the rest is
  a new call.
- With them, rows start and restart at different times. So both steps are only rehearsed, and the first state
  is broadcast to what they make of it.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cellfuse import tree
from cellfuse.capture.guards import counters, places
from cellfuse.capture.guards.places import Kept
from cellfuse.capture.guards.snapshot import Snapshot
from cellfuse.capture.lowering.flow import Flow
from cellfuse.capture.trace import Trace
from cellfuse.compat.stacks import outside_checkpoints
from cellfuse.device.timeline import Timeline
from cellfuse.errors import Refusal
from cellfuse.run.call import Call, Outcome, check_reset_to, run_step, without_rows
from cellfuse.run.plain import PlainLoop
from cellfuse.run.watcher import Watcher

# Runs a call. If it is a trial, then whatever keeps it from compiling is raised, and it leaves no trace.
Run = Callable[[Call, bool], Outcome]


def run_unsteady(watcher: Watcher, run: Run, fall_back: Callable[[Refusal], None]) -> Outcome:
    """Take over from a watcher that has raised `Unsteady`."""
    return (
        _with_rows(watcher.call, run)
        if watcher.call.needs_rows
        else _after_first_steps(watcher, run, fall_back)
    )


def state_of(outcome: Outcome) -> Any:
    return tree.unflatten(outcome.state_structure, outcome.state)


def _is_counter(item: Any) -> bool:
    return isinstance(item, (int, float)) and not isinstance(item, bool)


def carrying(call: Call, kept: Sequence[Kept], state: Any, values: Any) -> Call:
    if not kept:
        return call.with_state(state)
    return call._replace(step=places.carrying(call.step, kept)).with_state((state, values))


def stored(outcome: Outcome, kept: Sequence[Kept]) -> Outcome:
    """The outcome of a call from `carrying`, once what the step keeps is back in its places."""
    if not kept:
        return outcome
    state, values = state_of(outcome)
    for own, value in zip(kept, values):
        own.store(value)
    return Outcome(outcome.ys, outcome.y_structure, *tree.flatten_state(state))


def _advance_unwatched(loop: PlainLoop) -> None:
    """A checkpoint must see the same as when the step is recorded, which is nothing."""
    outside_checkpoints(lambda: loop.advance(run_step))


def _after_first_steps(watcher: Watcher, run: Run, fall_back: Callable[[Refusal], None]) -> Outcome:
    loop, call, names = watcher.loop, watcher.call, watcher.known_names
    if names is not None:
        _advance_unwatched(loop)
    has_effects = watcher.snapshot.change() is not None or watcher.has_edited_outside()
    is_needed = has_effects or not loop.results[0].is_like(call.init, call.state_structure)
    before, found = tree.unflatten(loop.structure, loop.state), list[tuple[Kept, Any]]()
    if loop.remaining and (has_effects or any(map(_is_counter, tree.spread(before)[0]))):
        if names is None:
            outside_checkpoints(lambda: loop.advance(watcher.record))
            found = watcher.kept()
        else:
            snapshot = Snapshot(call.step)
            _advance_unwatched(loop)
            rebound = [(place, old) for place, old, new in snapshot.rebound() if places.can_carry(new)]
            found = [(Kept(place, False), old) for place, old in rebound if place.name in names]
    if not loop.remaining:
        return loop.finish()
    kept, olds = [own for own, _ in found], tuple([old for _, old in found])
    rest = carrying(loop.rest(), kept, tree.unflatten(loop.structure, loop.state), places.values(kept))
    items, structure = tree.spread(rest.state())
    pairs = zip(items, tree.parts(structure, (before, olds) if kept else before) or ())
    moving = [i for i, (new, (_, old)) in enumerate(pairs) if _is_counter(new) and repr(old) != repr(new)]
    if not moving:
        outcome = run(rest, False)
    else:
        try:
            outcome = _with_counters(rest, moving, loop.results[-1], watcher.snapshot, run)
        except Refusal as refusal:
            fall_back(refusal)
            return loop.finish()
    is_repeatable = is_needed and not any(own.is_edited for own in kept)
    watcher.remember(frozenset(own.place.name for own in kept) if is_repeatable else None)
    return loop.join(stored(outcome, kept))


def _with_counters(call: Call, positions: list[int], last: Outcome, snapshot: Snapshot, run: Run) -> Outcome:
    """Run a call whose state has Python numbers that change, at some `positions`. Raises `Refusal`."""
    problem = "it keeps a Python number that changes at each step, and "
    if snapshot.is_partial:
        raise Refusal(problem + "reads from a generator")
    items, structure = tree.spread(call.state())
    is_wide = any(tensor.dtype is torch.float64 for tensor in (*call.xs, *call.init, *last.ys))
    try:
        given = [
            counters.as_tensor(x, call.xs[0].device) if i in positions else x for i, x in enumerate(items)
        ]
        step = counters.counting(call.step, positions, torch.float64 if is_wide else torch.float32)
        outcome = run(call._replace(step=step).with_state(tree.unflatten(structure, given)), True)
    except Refusal as refusal:
        raise type(refusal)(
            problem + refusal.problem, refusal.remedy, refusal.where, refusal.others
        ) from None
    except Exception as error:  # if the step itself is at fault, the plain loop will say so
        raise Refusal(problem + f"fails if that is a tensor: {error}") from None
    finals = [x.item() if i in positions else x for i, x in enumerate(tree.spread(state_of(outcome))[0])]
    ys = [y.to(like.dtype) for y, like in zip(outcome.ys, last.ys)]
    return Outcome(ys, outcome.y_structure, *tree.flatten_state(tree.unflatten(structure, finals)))


class _Rehearsal(NamedTuple):
    """A step that has been undone."""

    outcome: Outcome
    trace: Trace
    kept: list[Kept]
    values: dict[tuple[int, Any], Any]  # that it left in places, by `_key`


def _key(own: Kept) -> tuple[int, Any]:
    return id(own.place.owner), own.place.key


def _rehearse(call: Call, count: int) -> list[_Rehearsal]:
    """Take some steps, each on the first step's input, and undo them."""
    with torch.no_grad():
        xs = [x.detach().expand(count, *x.shape) for x in PlainLoop(call).next_inputs()]
        free = call._replace(xs=xs, init=[leaf.detach() for leaf in call.init], needs_rows=False, reset=None)
        watcher = Watcher(PlainLoop(free._replace(timeline=Timeline(count, call.timeline.rows))))
        rehearsals = []
        try:
            for _ in range(count):
                watcher.loop.advance(watcher.record)
                kept = [own for own, _ in watcher.kept()]
                values = dict(zip(map(_key, kept), _map(torch.clone, places.values(kept))))
                rehearsals.append(_Rehearsal(watcher.loop.results[-1], watcher.last_trace, kept, values))
        finally:
            watcher.undo()
    return rehearsals


def _with_rows(call: Call, run: Run) -> Outcome:
    steady, kept = outside_checkpoints(lambda: _steady(call))
    return stored(run(steady, False), kept)


def _steady(call: Call) -> tuple[Call, list[Kept]]:
    first, second = _rehearse(call, 2)
    if call.has_stop and call.reset is None and not call.timeline.is_ragged:
        call = call._replace(timeline=Timeline(call.timeline.steps, len(first.outcome.ys[-1])))
    rows, settled = call.timeline.rows, state_of(second.outcome)
    if name := _first_counter(state_of(first.outcome), settled) or _first_counter(call.state(), settled):
        raise without_rows(name, rows, "it is a Python number that changes")
    state, is_invented = grown_like(call.state(), settled)
    # What has no rows is left in its place. The step is then refused, and runs as the plain loop.
    kept = [
        own for own in second.kept if all(isinstance(x, Tensor) for x in _items(second.values[_key(own)]))
    ]
    while True:
        values, are_invented = grown_like(
            places.values(kept), tuple([second.values[_key(own)] for own in kept])
        )
        steady = carrying(call, kept, state, values)
        (trial,) = _rehearse(steady, 1)
        axes = Flow(trial.trace).axes(rows, call.has_stop)
        found = tree.unflatten(steady.state_structure, axes.state)
        with_rows = [own for own, nest in zip(kept, found[1] if kept else ()) if None not in _items(nest)]
        if with_rows == kept and (is_invented or are_invented) and not _agree(first, trial, kept):
            if not (kept and are_invented):
                raise ValueError(
                    "with lengths, reset or until, a part of init that is None, or that does not broadcast "
                    "to its later shape, counts as zeros; but the step makes something else of it"
                )
            with_rows = []
        if with_rows == kept:
            break
        kept = with_rows
    own_leaves, own_structure = tree.flatten_state(state)
    for name, leaf, axis in zip(tree.paths(own_structure, "init"), own_leaves, axes.state):
        if axis is None:
            raise without_rows(name, rows, f"its shape is {list(leaf.shape)}")
    targets = reset_targets(call, state)
    if targets is not None:
        targets += [torch.zeros_like(leaf) for leaf in steady.init[len(targets) :]]
    return steady._replace(axes=axes, reset_to=targets, loose_reset_to=None), kept


def settled(call: Call) -> Call:
    """The call with a first state of the lasting form, for what has no plain loop to take the first step.

    Raises `Refusal` if the step makes something else of that. An example of zeros would not show it.
    """
    generator = torch.Generator().manual_seed(0)
    xs = [
        x[:1] + torch.rand(x[:1].shape, generator=generator, device="cpu").to(x)
        if x.is_floating_point()
        else x
        for x in call.xs
    ]
    first, second = _rehearse(call._replace(xs=xs), 2)
    start, later, kept = call.state(), state_of(second.outcome), second.kept
    if kept:
        start, later = (
            (start, places.values(kept)),
            (later, tuple([second.values[_key(own)] for own in kept])),
        )
    items, structure = tree.spread(start)
    numbers = {
        i: counters.as_tensor(type(new)(items[i]), xs[0].device)
        for i, (_, new) in enumerate(tree.parts(structure, later) or ())
        if _is_counter(new) and _is_counter(items[i]) and repr(new) != repr(items[i])
    }
    if numbers:
        news = [new for _, new in tree.parts(structure, later) or ()]
        start, later = (
            tree.unflatten(structure, [numbers.get(i, item) for i, item in enumerate(own)])
            for own in (items, news)
        )
    state, step = grown_like(start, later)[0], places.carrying(call.step, kept) if kept else call.step
    if positions := [i for i, item in enumerate(_items(state)) if any(item is n for n in numbers.values())]:
        is_wide = any(tensor.dtype is torch.float64 for tensor in (*xs, *call.init, *first.outcome.ys))
        step = counters.counting(step, positions, torch.float64 if is_wide else torch.float32)
    steady = call._replace(step=step).with_state(state)
    if not _agree(first, _rehearse(steady._replace(xs=xs), 1)[0], kept):
        raise Refusal(
            "its first step is unlike the later ones", "Give `init` as tensors of their later shapes."
        )
    return steady


def _items(nest: Any) -> list[Any]:
    return tree.spread(nest)[0]


def _map(function: Callable[[Tensor], Tensor], nest: Any) -> Any:
    leaves, structure = tree.flatten_state(nest)
    return tree.unflatten(structure, map(function, leaves))


def _first_counter(before: Any, after: Any) -> str | None:
    """The name of a number that is another in the later of two states."""
    items, structure = tree.spread(after)
    for name, new, (_, old) in zip(tree.paths(structure, "init"), items, tree.parts(structure, before) or ()):
        if isinstance(new, tree.NUMBERS) and repr(new) != repr(old):
            return name
    return None


def grown_like(nest: Any, like: Any) -> tuple[Any, bool]:
    """`nest` in the shapes and dtypes of `like`. Also says if zeros stand for what does not broadcast."""
    items, structure = tree.spread(nest)
    if (found := tree.parts(structure, like)) is None:
        return _map(torch.zeros_like, like), True
    grown, is_invented = [], False
    for old, (_, new) in zip(items, found):
        if isinstance(new, Tensor) and old is not None:
            start = old.to(new.dtype) if isinstance(old, Tensor) else new.new_full((), old)
            with contextlib.suppress(RuntimeError):
                grown.append(start if start.shape == new.shape else start.expand(new.shape).clone())
                continue
        grown.append(_map(torch.zeros_like, new))
        is_invented |= bool(tree.flatten_state(new)[0])
    return tree.unflatten(structure, grown), is_invented


def _agree(expected: _Rehearsal, found: _Rehearsal, kept: Sequence[Kept]) -> bool:
    """Whether the first step does the same on a state that has been grown."""
    state, values = state_of(found.outcome) if kept else (state_of(found.outcome), ())
    pairs = [(expected.outcome.ys, found.outcome.ys), (state_of(expected.outcome), state)]
    pairs += [(expected.values.get(_key(own)), value) for own, value in zip(kept, values)]
    return all(
        torch.allclose(a.to(b.dtype), b, equal_nan=True)
        for left, right in pairs
        for a, b in zip(_items(left), _items(right))
        if isinstance(a, Tensor) and isinstance(b, Tensor) and a.shape == b.shape
    )


def reset_targets(call: Call, state: Any) -> list[Tensor] | None:
    """The leaves of `reset_to`, which may be built like the first state or the grown one, or of numbers."""
    leaves, structure = tree.flatten_state(state)
    if (loose := call.loose_reset_to) is not None:
        if structure != call.state_structure and all(isinstance(x, tree.NUMBERS) for x in _items(loose)):
            grown, is_invented = grown_like(loose, state)
            loose = loose if is_invented else grown
        return check_reset_to(loose, leaves, structure)
    if call.reset_to is None:
        return None
    return tree.flatten_state(grown_like(tree.unflatten(call.state_structure, call.reset_to), state)[0])[0]
