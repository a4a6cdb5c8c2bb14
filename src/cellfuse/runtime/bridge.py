"""Run loops on the CPU as one node of autograd."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cellfuse.backends.llvm.abi import Key
from cellfuse.ir.node import Role
from cellfuse.runtime import definition, observer, workspace
from cellfuse.runtime.driver import Binder, Job, Run, Words
from cellfuse.runtime.options import Options
from cellfuse.runtime.pipeline import Given, Loop, Mode
from cellfuse.runtime.timeline import Timeline

Tensors = Sequence[Tensor | None]


def run(
    loop: Loop,
    timeline: Timeline,
    options: Options,
    directions: Sequence[tuple[bool, Tensors]],
    seed: int = 0,
) -> Sequence[Tensor]:
    """The outputs, with the directions side by side, and then each direction's final states."""
    tensors = [tensor for _, own in directions for tensor in in_formats(loop, own)]
    is_training = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)
    passes = []
    for reverse, own in directions:
        wanted = tuple([is_training and t is not None and t.requires_grad for t in own])
        job = Job.of(loop, timeline, options, is_training, reverse, seed)
        passes.append((job, loop.mode(wanted, bool(options.recompute))))
        observer.report(passes[-1])
    return _Scan.apply(passes, *tensors) if is_training else _forward(passes, tensors)[0]


def in_formats(loop: Loop, tensors: Tensors) -> Tensors:
    return [t if t is None or t.dtype is dtype else t.to(dtype) for t, dtype in zip(tensors, loop.formats)]


def _bind_inputs(binder: Binder, loop: Loop, tensors: Tensors) -> dict[Key, Words]:
    triples = zip(loop.step.inputs, tensors, loop.formats)
    return {("input", i): binder.input(*triple) for i, triple in enumerate(triples)}


def bind_forward(binder: Binder, loop: Loop, tensors: Tensors, finals: Sequence[Words]) -> dict[Key, Words]:
    """All but the outputs."""
    words = _bind_inputs(binder, loop, tensors)
    for i, (node, init) in enumerate(zip(loop.step.state, tensors[len(loop.step.inputs) :])):
        words["init", i], words["final", i] = binder.input(node, init, loop.dtype), finals[i]
    return words


def _part(words: Words, direction: int, size: int, dtype: torch.dtype) -> Words:
    """One direction's columns of an output."""
    return words[0] + direction * size * dtype.itemsize, words[1], words[2]


def saved_sizes(job: Job, mode: Mode) -> tuple[int, int]:
    """The elements of the tape, and of the checkpoints."""
    blocks = -(-job.timeline.steps // job.plan.block_steps)
    return job.timeline.tokens * mode.tape_size, blocks * job.timeline.rows * mode.checkpoint_size


def _saved_words(job: Job, mode: Mode, binder: Binder, saved: Tensor | None) -> tuple[int, int]:
    if saved is None:
        return 0, 0
    tape, checkpoints = saved_sizes(job, mode)
    address = binder.words(saved, job.loop.dtype, (), tape + checkpoints)[0]
    return address, address + tape * job.loop.dtype.itemsize


def _forward(passes: list[tuple[Job, Mode]], tensors: Tensors) -> tuple[list[Tensor], list[Tensor | None]]:
    first, count = passes[0][0], len(tensors) // len(passes)
    loop, timeline, binder = first.loop, first.timeline, Binder(first.timeline)
    step, dtype, formats = loop.step, loop.dtype, loop.precision.outputs
    results = [
        workspace.result((*timeline.leading, len(passes) * y.size), format, timeline.has_padding, "output")
        for y, format in zip(step.outputs, formats)
    ]
    outputs = [(y.data_ptr(), timeline.rows * y.shape[-1], y.shape[-1]) for y in results]
    saved: list[Tensor | None] = []
    for d, (job, mode) in enumerate(passes):
        finals = [
            workspace.result((timeline.rows, node.size), dtype, name="final state") for node in step.state
        ]
        own = tensors[d * count : (d + 1) * count]
        words = bind_forward(binder, loop, own, [(t.data_ptr(), 0, t.shape[1]) for t in finals])
        words |= {("output", i): _part(outputs[i], d, y.size, formats[i]) for i, y in enumerate(step.outputs)}
        size = sum(saved_sizes(job, mode))
        saved.append(workspace.lease(size, dtype, "saved for backward") if size else None)
        kernel, addresses = mode.kernel(job.plan.variant), _saved_words(job, mode, binder, saved[-1])
        Run(job, kernel, words, "forward workspace", addresses).complete(job.chunks())
        results += finals
    return results, saved


def _backward(
    job: Job,
    mode: Mode,
    tensors: Tensors,
    saved: Tensor | None,
    dys: Sequence[Words | None],
    dfinals: Tensors,
) -> list[Tensor | None]:
    """The gradients of one direction's inputs and initial states."""
    step, dtype, binder = job.loop.step, job.loop.dtype, Binder(job.timeline)
    given = Given(
        tuple(i for i in mode.differentiable.outputs if dys[i] is not None),
        tuple(i for i in mode.differentiable.states if dfinals[i] is not None),
    )
    gradients: list[Tensor | None] = [None] * len(tensors)
    if not any(given):
        return gradients
    kernel = mode.kernel(job.plan.variant, given)
    words = _bind_inputs(binder, job.loop, tensors)
    for key in kernel.signature.tensors:
        kind, i = key
        if kind == "output_grad":
            words[key] = dys[i]  # type: ignore[assignment]
        elif kind == "init":
            words[key] = binder.input(step.state[i], dfinals[i], dtype)
        elif kind == "final":
            node, init = step.state[i], tensors[len(step.inputs) + i]
            shape = (job.timeline.rows, node.size) if init is None else init.shape
            gradients[len(step.inputs) + i] = carry = workspace.result(shape, dtype, name="state gradient")
            words[key] = binder.input(node, carry, dtype)
        elif kind == "gradient":
            node, like = step.inputs[i], tensors[i]
            assert like is not None
            zeroed = node.role is Role.ROW or (node.role is Role.TOKEN and job.timeline.has_padding)
            name = "weight gradient" if node.role is Role.SHARED else "input gradient"
            gradients[i] = workspace.result(like.shape, like.dtype, zeroed, name)
            words[key] = binder.input(node, gradients[i], like.dtype)
    Run(job, kernel, words, "backward workspace", _saved_words(job, mode, binder, saved)).complete(
        job.chunks()[::-1]
    )
    return gradients


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: list[tuple[Job, Mode]], *tensors: Tensor | None) -> tuple[Tensor, ...]:
        results, saved = _forward(passes, tensors)
        step = passes[0][0].loop.step
        moving = {i for _, mode in passes for i in mode.differentiable.outputs}
        for d, (_, mode) in enumerate(passes):
            moving.update(len(step.outputs) + d * len(step.state) + i for i in mode.differentiable.states)
        ctx.mark_non_differentiable(*(result for i, result in enumerate(results) if i not in moving))
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors, *saved)
        ctx.passes = passes
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        passes, everything = ctx.passes, ctx.saved_tensors
        tensors, saved = everything[: -len(passes)], everything[-len(passes) :]
        if definition.is_needed_for(grads):
            (loop, timeline, _, _, seed), reverses = passes[0][0], [job.reverse for job, _ in passes]
            return None, *definition.gradients(
                loop, timeline, reverses, seed, tensors, grads, ctx.needs_input_grad[1:]
            )
        first, count = passes[0][0], len(tensors) // len(passes)
        step, binder, leading = first.loop.step, Binder(first.timeline), first.timeline.leading
        formats = first.loop.precision.outputs
        dys = [
            None if g is None else binder.words(g, format, leading, len(passes) * y.size)
            for y, g, format in zip(step.outputs, grads, formats)
        ]
        gradients: list[Tensor | None] = []
        for d, (job, mode) in enumerate(passes):
            own = [dy and _part(dy, d, y.size, format) for y, dy, format in zip(step.outputs, dys, formats)]
            dfinals = grads[len(dys) + d * len(step.state) :]
            gradients += _backward(job, mode, tensors[d * count : (d + 1) * count], saved[d], own, dfinals)
        return None, *(g if needs else None for g, needs in zip(gradients, ctx.needs_input_grad[1:]))
