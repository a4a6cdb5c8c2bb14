"""Run compiled steps over a sequence: torch before the loop, one network of kernels, and torch after it."""

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from cellfuse.capture import surplus
from cellfuse.capture.lowering.integers import INTEGERS, exact_limit
from cellfuse.capture.lowering.lower import Captured, Layout
from cellfuse.capture.lowering.rows import from_rows
from cellfuse.compat.modes import is_any_autocast_enabled
from cellfuse.compile import CompiledStep, Formats, Loop, Resets, compile_step
from cellfuse.device import observer
from cellfuse.device.backend import Backend
from cellfuse.device.network import Network, network_of
from cellfuse.device.options import PRECISIONS, Options, Outrun
from cellfuse.device.timeline import Timeline
from cellfuse.errors import Alarm, Refusal
from cellfuse.ir import interpreter
from cellfuse.ir.node import Node
from cellfuse.run import pairs
from cellfuse.run.adapters.chain import launch_adapted
from cellfuse.run.autograd import launch, wanted_of
from cellfuse.run.call import Result
from cellfuse.run.tracer import TracedStep

_dtype_of, _form_of = operator.attrgetter("dtype"), operator.attrgetter("dtype", "shape")
Form = tuple[torch.dtype, torch.Size]


class BoundStep(NamedTuple):
    """A compiled step, with the tensors of one pass."""

    backend: Backend
    compiled: CompiledStep
    traced: TracedStep
    inputs: list[Tensor]  # of its graph: the leaves of x, then the feeds
    resets: Sequence[Tensor]  # the flags and the targets, if it has any
    reverse: bool

    @property
    def can_join(self) -> bool:
        """Whether it may share a network with other passes. A network has one seed, and no torch ops."""
        captured = self.traced.captured
        if len(captured.layouts) != 1 or captured.is_random or not self.compiled.is_all_in_loop:
            return False
        if self.compiled.loop.has_lookups or captured.complex_ys is not None:
            return False
        (y,) = captured.layouts
        return len(y.shape) == 2 and y.has_rows_first and y.dtype.is_floating_point

    def is_like(self, other: "BoundStep") -> bool:
        """Whether the two have outputs and states of one kind."""
        a, b = self.compiled.loop, other.compiled.loop
        return (
            self.backend is other.backend
            and self.traced.captured.layouts == other.traced.captured.layouts
            and (a.dtype, a.step.state) == (b.dtype, b.step.state)
        )


def bind_step(
    backend: Backend,
    traced: TracedStep,
    xs: list[Tensor],
    resets: Sequence[Tensor],
    reverse: bool,
    precision: str | None = None,
) -> BoundStep:
    captured, narrow = traced.captured, None
    if captured.complex_ys is not None:
        xs, resets = pairs.interleaved(xs), [*resets[:1], *pairs.split(resets[1:])]
    if is_any_autocast_enabled() and torch.is_autocast_enabled(kind := xs[0].device.type):
        narrow = torch.get_autocast_dtype(kind)
    inputs, kind_of_resets = xs + traced.feeds, Resets(reverse, len(resets) > 1) if resets else None
    compiled = _compiled(backend, captured, kind_of_resets, precision, narrow, *map(_dtype_of, inputs))
    return BoundStep(backend, compiled, traced, inputs, resets, reverse)


@functools.lru_cache(512)
def _compiled(
    backend: Backend,
    captured: Captured,
    resets: Resets | None,
    precision: str | None,
    narrow: torch.dtype | None,
    *inputs: torch.dtype,
) -> CompiledStep:
    """`narrow` is the dtype of autocast, if that is on."""
    if precision and PRECISIONS[precision] not in backend.halves.narrowed:
        raise Refusal(f"precision={precision!r} has no kernels on this device", "Run it on a CPU.")
    if precision and captured.dtype is not torch.float32:
        raise Refusal(f"precision={precision!r} needs a step that computes in float32, not {captured.dtype}")
    outputs = [layout.dtype for layout in captured.layouts]
    if narrow:
        kept = [not y.is_floating_point or y is torch.float64 for y in outputs]
        outputs = [
            y if kept[i] or i in (captured.complex_ys or ()) else narrow for i, y in enumerate(outputs)
        ]
    formats = Formats(captured.dtype, inputs, tuple(outputs), captured.products, PRECISIONS[precision])
    return compile_step(captured.step, formats, resets, backend.halves)


def assemble(
    steps: Sequence[BoundStep],
    directions: int,
    state: Sequence[Tensor] | None,
    is_stacked: bool,
    computed: dict[Node, Tensor] | None = None,
) -> tuple[Network, list[Tensor]]:
    """The network of some passes, and its tensors. Torch has `computed` what comes before the loop."""
    tensors: list[Tensor] = []
    for number, (_, compiled, _, inputs, resets, _) in enumerate(steps):
        for node, port in zip(compiled.loop_inputs, compiled.ports):
            if port != 0 or number < directions:
                tensors.append(computed[node] if port is None else inputs[port])  # type: ignore[index]
        tensors += resets
    tensors += state or ()
    backends, passes, _, _, _, reverses = zip(*steps)
    forms = None if state is None else tuple(map(_form_of, state))
    network = _network(backends[0], passes, reverses[:directions], forms, is_stacked)
    if [*map(_dtype_of, tensors)] != network.formats:
        tensors = [t if t.dtype is dtype else t.to(dtype) for t, dtype in zip(tensors, network.formats)]
    return network, tensors


def _network(
    backend: Backend,
    passes: tuple[CompiledStep, ...],
    reverses: tuple[bool, ...],
    state: tuple[Form, ...] | None,
    is_stacked: bool,
) -> Network:
    shapes = None if state is None else tuple([tuple(shape)[1 + is_stacked :] for _, shape in state])
    formats = state_formats(passes[0].loop, backend.halves.states, [dtype for dtype, _ in state or ()])
    return network_of(passes, reverses, shapes, is_stacked, None, formats)


def state_formats(
    loop: Loop, halves: Sequence[torch.dtype], leaves: Sequence[torch.dtype]
) -> tuple[torch.dtype, ...]:
    """Those of the leaves, if kernels can take them as they are. Without any, that of the output."""
    if not halves:
        return ()
    given = leaves or [*loop.precision.outputs[:1]] * len(loop.step.state)
    return tuple(dtype if dtype in halves and loop.dtype is torch.float32 else loop.dtype for dtype in given)


@functools.lru_cache(256)
def _all_in_kernel(
    backend: Backend,
    compiled: CompiledStep,
    captured: Captured,
    reverse: bool,
    is_stacked: bool,
    rows: int,
    state: tuple[Form, ...] | None,
) -> Network | None:
    """The network of one pass without resets, if torch has nothing to compute, convert or reshape for it."""
    if not compiled.is_all_in_loop or captured.is_random or captured.complex_ys is not None:
        return None
    network, formats = _network(backend, (compiled,), (reverse,), state, is_stacked), compiled.formats
    given = [formats.inputs[port] for port in compiled.ports if port is not None]
    finals = [formats.outputs[0]] * len(network.finals) if state is None else [dtype for dtype, _ in state]
    outputs = [((rows, slot.size), slot.dtype) for slot in network.outputs]
    is_as_given = (
        network.formats[: len(given)] == given
        and [slot.dtype for slot in network.finals] == finals
        and [(tuple(y.shape), dtype) for y, dtype in zip(captured.layouts, formats.outputs)] == outputs
        and all(y.has_rows_first and (y.batch or rows == 1) for y in captured.layouts)
    )
    return network if is_as_given else None


def run_compiled(
    steps: Sequence[BoundStep],
    directions: int,
    state: Sequence[Tensor] | None,
    is_stacked: bool,
    timeline: Timeline,
    options: Options,
) -> Result:
    """One step, or several that `can_join`. Raises `Refusal` if the plain loop has to take over."""
    backend, compiled, traced, inputs, resets, reverse = steps[-1]
    captured = traced.captured
    if (compiled.loop.has_nests or captured.surplus) and options.may_yield:
        _check_gain(steps[-1], timeline.rows, bool(wanted_of([*inputs, *(state or ())])))
    if len(steps) == 1 and not resets:
        forms = None if state is None else tuple(map(_form_of, state))
        if network := _all_in_kernel(backend, compiled, captured, reverse, is_stacked, timeline.rows, forms):
            tensors = [*map(inputs.__getitem__, compiled.ports), *(state or ())]  # type: ignore[arg-type]
            ys = [*launch_adapted(backend, network, tensors, timeline, options, None, False)]
            return Result(ys[: (count := len(network.outputs))], traced.y_structure, ys[count:])
    given, graph, device = state, compiled.graph, inputs[0].device
    if state and captured.complex_ys is not None:
        state = pairs.split(state)
    # From the device's own generator, and left there, so that a CUDA graph draws anew at each replay.
    seed = torch.randint(2**63 - 1, (), device=device) if captured.is_random else None
    known: dict[Node, Tensor] = {}
    if compiled.before or compiled.after:
        observer.report(compiled)
        sizes = range(timeline.steps), timeline.rows, 0 if seed is None else seed
        scope = interpreter.Scope(captured.dtype, device, *sizes, traced.numbers, timeline.is_ragged)
        count = len(inputs) - len(traced.feeds)
        padded = zip(graph.inputs, [*map(timeline.pad, inputs[:count]), *traced.feeds])
        known = {node: interpreter.lift(node, tensor) for node, tensor in padded if node.role}
        known.update(zip(compiled.before, interpreter.evaluate(compiled.before, known, scope)))

    computed = {node: timeline.unpad(known[node]) for node in compiled.before}
    network, tensors = assemble(steps, directions, state, is_stacked, computed)
    if len(steps) > 1:
        results = launch(backend, network, tensors, timeline, options, seed)
    else:
        shares_draws = captured.is_random and bool(known)
        results = launch_adapted(backend, network, tensors, timeline, options, seed, shares_draws)
    values, finals = dict(zip(compiled.loop_outputs, results)), results[len(compiled.loop_outputs) :]

    if compiled.after:
        leading = timeline.steps, timeline.rows
        known |= {node: timeline.pad(y).view(*leading, *node.shape) for node, y in values.items()}
        for node, y in zip(compiled.after, interpreter.evaluate(compiled.after, known, scope)):
            values[node] = timeline.without_padding(y.expand(*leading, *node.shape))
    if len(graph.outputs) > len(captured.layouts) and values[graph.outputs[-1]].any():
        raise Alarm("a check failed in the kernel alone, or an integer is too large for the loop's floats")
    ys = []
    for i, (node, layout, dtype) in enumerate(zip(graph.outputs, captured.layouts, compiled.formats.outputs)):
        y, is_repeated = _shaped(values[node], layout, directions, timeline), node in graph.outputs[:i]
        ys.append(y.to(dtype, copy=is_repeated) if is_repeated or y.dtype is not dtype else y)
    dtypes = [ys[0].dtype] * len(finals) if state is None else [leaf.dtype for leaf in state]
    finals = [*map(_in_dtype, finals, dtypes)]
    if captured.complex_ys is not None:
        ys, finals = pairs.as_complex(ys, captured.complex_ys), pairs.joined(finals, given or finals)
    return Result(ys, traced.y_structure, finals)


def _check_gain(step: BoundStep, rows: int, is_training: bool) -> None:
    """Raises `Outrun` if the plain loop would be quicker."""
    if step.traced.captured.surplus > 1:
        raise Outrun(surplus.PROBLEM, Outrun.REMEDY)
    if (slowdown := step.backend.slowdown(step.compiled.loop, rows, is_training)) > 1:
        raise Outrun(
            "its convolutions, products or writes by index are so large that a kernel would take "
            f"{slowdown:.1f} times as long as torch's own operations, by estimate",
            Outrun.REMEDY,
        )


def _shaped(y: Tensor, layout: Layout, directions: int, timeline: Timeline) -> Tensor:
    """From tokens that hold each row's part to the shape that the step gave."""
    if directions > 1 or (timeline.is_packed and len(layout.shape) == 2):
        return y
    return (
        y.reshape(len(y), *layout.shape[1:])
        if timeline.is_packed
        else from_rows(y, layout.batch, layout.shape)
    )


def _in_dtype(final: Tensor, dtype: torch.dtype) -> Tensor:
    if final.dtype is dtype:
        return final
    # The loop checks the integers that a step sees, but a row's last state may have met no step.
    if dtype in INTEGERS and (final.abs() >= exact_limit(final.dtype)).any():
        raise Alarm("an integer is too large for the loop's floats")
    return final.to(dtype)
