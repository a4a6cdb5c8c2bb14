"""What a call of a loop means, in torch ops: for second derivatives, and for checking kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cellfuse.backends import reference
from cellfuse.capture.private import is_batched, is_strided, is_transforming, without_autocast
from cellfuse.ir.node import Role
from cellfuse.runtime.pipeline import Loop
from cellfuse.runtime.plain import stand_ins
from cellfuse.runtime.timeline import Timeline

Tensors = Sequence[Tensor | None]
Seed = int | Tensor


def results(
    loop: Loop, timeline: Timeline, reverses: Sequence[bool], seed: Seed, tensors: Tensors
) -> list[Tensor]:
    """The outputs, with the directions side by side, and then each direction's final states."""
    step, lengths, count = loop.step, timeline.lengths(), len(tensors) // len(reverses)
    device = next((tensor.device for tensor in tensors if tensor is not None), torch.device("cpu"))
    scope = reference.Scope(loop.dtype, device, range(timeline.steps), timeline.rows, seed)
    outputs, finals = [], []
    with without_autocast():
        for d, reverse in enumerate(reverses):
            values = []
            for node, tensor in zip(step.inputs + step.state, tensors[d * count :]):
                tensor = torch.zeros(timeline.rows, node.size, device=device) if tensor is None else tensor
                if node.role is Role.TOKEN and lengths is not None:
                    tensor = stand_ins(
                        timeline.pad(tensor), lengths, torch.arange(timeline.steps, device="cpu")
                    )
                elif node.role is Role.TOKEN:
                    tensor = timeline.pad(tensor)
                values.append(tensor.to(loop.dtype))
            ys, last = reference.run(
                step, values[: len(step.inputs)], values[len(step.inputs) :], scope, lengths, reverse
            )
            outputs.append([timeline.unpad(y.reshape(timeline.steps, timeline.rows, -1)) for y in ys])
            finals += [leaf.reshape(timeline.rows, -1) for leaf in last]
        return [
            torch.cat(parts, -1).to(format) for *parts, format in zip(*outputs, loop.precision.outputs)
        ] + finals


def is_needed_for(grads: Tensors) -> bool:
    """Whether a backward pass must be made of torch ops: for a second derivative, or a batch of gradients."""
    is_unusual = any(g is not None and (is_batched(g) or not is_strided(g)) for g in grads)
    return torch.is_grad_enabled() or is_unusual or is_transforming()


def gradients(
    loop: Loop,
    timeline: Timeline,
    reverses: Sequence[bool],
    seed: Seed,
    tensors: Tensors,
    grads: Tensors,
    needs: Sequence[bool],
) -> Tensors:
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Each use gets an alias of its own, or a tied weight would get the gradient of both uses twice.
        aliases = [None if t is None else t.view_as(t) for t in tensors]
        ends = results(loop, timeline, reverses, seed, aliases)
    pairs = [(end, g) for end, g in zip(ends, grads) if g is not None and end.requires_grad]
    wanted = [alias for alias, need in zip(aliases, needs) if need and alias is not None]
    if not pairs:
        return [None] * len(tensors)
    outputs, cotangents = zip(*pairs)
    found = iter(
        torch.autograd.grad(outputs, wanted, cotangents, create_graph=create_graph, allow_unused=True)
    )
    return [next(found) if need else None for need in needs]
