"""Run a captured step over a sequence: torch before the loop, the kernel, and torch after it."""

import functools

import torch
from torch import Tensor

from cellfuse.backends import reference
from cellfuse.backends.llvm import target
from cellfuse.capture.lower import FLOATS
from cellfuse.capture.private import autocast_dtype
from cellfuse.capture.rows import from_rows
from cellfuse.errors import Refusal
from cellfuse.ir.graph import Step
from cellfuse.ir.node import Node
from cellfuse.passes.resets import with_resets
from cellfuse.runtime import bridge, observer
from cellfuse.runtime.call import Call
from cellfuse.runtime.driver import draw_seed
from cellfuse.runtime.options import Options
from cellfuse.runtime.pipeline import Formats, Loop, compile_loop
from cellfuse.runtime.plain import choose_rows, stand_ins
from cellfuse.runtime.survey import Look
from cellfuse.runtime.timeline import Timeline

_with_resets = functools.lru_cache(256)(with_resets)


def loop_of(step: Step, formats: Formats, has_resets: bool, reverse: bool, has_targets: bool = False) -> Loop:
    if has_resets:
        step = _with_resets(step, reverse, has_targets)
        formats = formats._replace(
            inputs=formats.inputs + (formats.compute,) * (len(step.inputs) - len(formats.inputs))
        )
    return compile_loop(step, formats, target.current())


def loop_for(call: Call, look: Look) -> Loop:
    captured, split, tensors = look.lowered.captured, look.lowered.split, [*call.xs, *look.feeds]
    inputs = tuple(tensors[n.attr.number].dtype if n.op == "input" else captured.dtype for n in split.before)
    # An output goes straight into its own format, unless torch computes on it after the loop.
    wanted = {node: layout.dtype for node, layout in zip(captured.step.outputs, captured.layouts)}
    if not set(captured.step.outputs) <= set(split.handed) or len(wanted) < len(captured.layouts):
        wanted = {}
    outputs = [wanted.get(node) for node in split.handed]
    if torch.is_autocast_enabled("cpu"):
        outputs = [torch.get_autocast_dtype("cpu") if dtype is torch.float32 else dtype for dtype in outputs]
    formats = Formats(
        captured.dtype, inputs, tuple(dtype or captured.dtype for dtype in outputs), captured.products
    )
    return loop_of(split.loop, formats, call.reset is not None, call.reverse, call.reset_to is not None)


def run_fused(call: Call, look: Look, loop: Loop, options: Options) -> tuple[list[Tensor], list[Tensor]]:
    """The outputs and the final state."""
    captured, split = look.lowered.captured, look.lowered.split
    dtype, lengths, steps, rows = captured.dtype, call.lengths, call.steps, call.rows
    seed = draw_seed() if captured.is_random else 0
    tensors = [*call.xs, *look.feeds]
    early = [node for node in split.before if node.op != "input"]
    late = [node for node in captured.step.outputs if node not in split.handed]
    observer.report(observer.Outside(early, late))

    def without_padding(tokens: Tensor) -> Tensor:
        return tokens if lengths is None else stand_ins(tokens, lengths, torch.arange(steps))

    known: dict[Node, Tensor] = {}
    if early or late:
        scope = reference.Scope(dtype, range(steps), rows, seed, look.numbers)
        valid = [*map(without_padding, call.xs), *look.feeds]
        known = {n: reference.lift(n, t) for n, t in zip(captured.step.inputs, valid) if n.op == "input"}
        known.update(zip(early, reference.evaluate(early, known, scope)))

    inputs = [tensors[node.attr.number] if node.op == "input" else known[node] for node in split.before]
    if call.reset is not None:
        inputs += [call.reset, *(call.reset_to or ())]
    inputs += call.init
    handed, finals = bridge.run(
        loop, Timeline.padded(steps, rows, lengths), options, [(call.reverse, inputs)], seed
    )

    values = dict(zip(split.handed, handed))
    if late:
        known |= {node: without_padding(y).view(steps, rows, *node.shape) for node, y in values.items()}
        for node, y in zip(late, reference.evaluate(late, known, scope)):
            y = y.expand(steps, rows, *node.shape)
            values[node] = (
                y.clone() if lengths is None else choose_rows(torch.arange(steps)[:, None] < lengths, y, None)
            )
    if len(captured.step.outputs) > len(captured.layouts) and values[captured.step.outputs[-1]].any():
        raise Refusal("an index is out of range, or an integer is too large for the loop's floats")
    ys = []
    for i, (node, layout) in enumerate(zip(captured.step.outputs, captured.layouts)):
        y = from_rows(values[node], layout.batch, layout.shape)
        format = autocast_dtype(y) if layout.dtype in FLOATS else None
        ys.append(y.to(format or layout.dtype, copy=node in captured.step.outputs[:i]))
    return ys, [_like(final, init) for final, init in zip(finals, call.init)]


def _like(final: Tensor, init: Tensor) -> Tensor:
    return (final if final.shape == init.shape else final.view(init.shape)).to(init.dtype)
