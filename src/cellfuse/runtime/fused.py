"""Run a captured step over a sequence: torch before the loop, the kernel, and torch after it."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from cellfuse.backends import reference
from cellfuse.backends.llvm.target import Target
from cellfuse.capture.lower import FLOATS
from cellfuse.capture.private import autocast_dtype
from cellfuse.capture.rows import from_rows
from cellfuse.errors import Refusal
from cellfuse.ir.graph import Step
from cellfuse.ir.node import Node
from cellfuse.passes.resets import with_resets
from cellfuse.plan.gpu import Gpu
from cellfuse.runtime import dispatch, observer
from cellfuse.runtime.call import Call
from cellfuse.runtime.options import Options
from cellfuse.runtime.pipeline import Formats, Loop, compile_loop
from cellfuse.runtime.plain import choose_rows, stand_ins
from cellfuse.runtime.survey import Look
from cellfuse.runtime.timeline import Timeline

_with_resets = functools.lru_cache(256)(with_resets)


class Resets(NamedTuple):
    reverse: bool
    has_targets: bool


def loop_of(step: Step, formats: Formats, target: Target | Gpu, resets: Resets | None) -> Loop:
    if resets:
        step = _with_resets(step, *resets)
        added = (formats.compute,) * (len(step.inputs) - len(formats.inputs))
        formats = formats._replace(inputs=formats.inputs + added)
    return compile_loop(step, formats, target)


def loop_for(call: Call, look: Look, target: Target | Gpu) -> Loop:
    captured, split, tensors = look.lowered.captured, look.lowered.split, [*call.xs, *look.feeds]
    inputs = tuple(tensors[n.attr.number].dtype if n.op == "input" else captured.dtype for n in split.before)
    # An output goes straight into its own format, unless torch computes on it after the loop.
    wanted = {node: layout.dtype for node, layout in zip(captured.step.outputs, captured.layouts)}
    if not set(captured.step.outputs) <= set(split.handed) or len(wanted) < len(captured.layouts):
        wanted = {}
    outputs = [wanted.get(node) for node in split.handed]
    if torch.is_autocast_enabled(kind := call.xs[0].device.type):
        outputs = [torch.get_autocast_dtype(kind) if dtype is torch.float32 else dtype for dtype in outputs]
    formats = Formats(
        captured.dtype, inputs, tuple(dtype or captured.dtype for dtype in outputs), captured.products
    )
    resets = None if call.reset is None else Resets(call.reverse, call.reset_to is not None)
    return loop_of(split.loop, formats, target, resets)


def run_fused(call: Call, look: Look, loop: Loop, options: Options) -> tuple[list[Tensor], list[Tensor]]:
    """The outputs and the final state."""
    captured, split = look.lowered.captured, look.lowered.split
    dtype, lengths, steps, rows = captured.dtype, call.lengths, call.steps, call.rows
    device = call.xs[0].device
    seed = dispatch.draw_seed(device) if captured.is_random else None
    tensors = [*call.xs, *look.feeds]
    early = [node for node in split.before if node.op != "input"]
    late = [node for node in captured.step.outputs if node not in split.handed]
    observer.report(observer.Outside(early, late))

    def without_padding(tokens: Tensor) -> Tensor:
        return tokens if lengths is None else stand_ins(tokens, lengths, torch.arange(steps, device="cpu"))

    known: dict[Node, Tensor] = {}
    if early or late:
        scope = reference.Scope(dtype, device, range(steps), rows, 0 if seed is None else seed, look.numbers)
        valid = [*map(without_padding, call.xs), *look.feeds]
        known = {n: reference.lift(n, t) for n, t in zip(captured.step.inputs, valid) if n.op == "input"}
        known.update(zip(early, reference.evaluate(early, known, scope)))

    inputs = [tensors[node.attr.number] if node.op == "input" else known[node] for node in split.before]
    if call.reset is not None:
        inputs += [call.reset, *(call.reset_to or ())]
    inputs += call.init
    handed, finals = dispatch.run(
        loop, Timeline.padded(steps, rows, lengths), options, [(call.reverse, inputs)], seed
    )

    values = dict(zip(split.handed, handed))
    if late:
        known |= {node: without_padding(y).view(steps, rows, *node.shape) for node, y in values.items()}
        for node, y in zip(late, reference.evaluate(late, known, scope)):
            y = y.expand(steps, rows, *node.shape)
            live = (
                None if lengths is None else (torch.arange(steps, device="cpu")[:, None] < lengths).to(device)
            )
            values[node] = y.clone() if live is None else choose_rows(live, y, None)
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
