"""Run a loop on a GPU as one node of autograd, once its kernels have proved right there."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cellfuse.capture.private import without_autocast
from cellfuse.errors import Refusal
from cellfuse.ir.node import Node, Role
from cellfuse.plan.gpu import Gpu, Layout
from cellfuse.runtime import cache, definition, observer
from cellfuse.runtime.bridge import in_formats
from cellfuse.runtime.gpu import driver, planner
from cellfuse.runtime.gpu.driver import Job, Tensors
from cellfuse.runtime.options import Options
from cellfuse.runtime.pipeline import Given, Loop, Mode
from cellfuse.runtime.timeline import Timeline

_TRIAL_STEPS, _TRIAL_ROWS = 3, 19  # more rows than a tile has
_verdicts: dict[str, bool] = {}


def run(
    loop: Loop,
    timeline: Timeline,
    options: Options,
    directions: Sequence[tuple[bool, Tensors]],
    seed: Tensor | None,
) -> list[Tensor]:
    """The outputs, with the directions side by side, and then each direction's final states."""
    outputs, step = [], loop.step
    finals: list[Tensor] = []
    padded = Timeline.padded(timeline.steps, timeline.rows, timeline.lengths())
    for reverse, given in directions:
        tensors = [
            tensor
            if tensor is None
            else _checked(node, timeline.pad(tensor) if node.role is Role.TOKEN else tensor, padded)
            for node, tensor in zip(step.inputs + step.state, in_formats(loop, given))
        ]
        results = _direction(loop, padded, options, reverse, tensors, seed)
        outputs.append([timeline.unpad(y) for y in results[: len(step.outputs)]])
        finals += results[len(step.outputs) :]
    return [parts[0] if len(parts) == 1 else torch.cat(parts, -1) for parts in zip(*outputs)] + finals


def _checked(node: Node, tensor: Tensor, timeline: Timeline) -> Tensor:
    count = {Role.SHARED: 1, Role.TOKEN: timeline.steps * timeline.rows}.get(node.attr.role, timeline.rows)
    if tensor.numel() != count * node.size or not tensor.untyped_storage().nbytes():
        raise RuntimeError(
            f"cellfuse expected a tensor of {count * node.size} elements; got {list(tensor.shape)}"
        )
    return tensor.resolve_neg().contiguous()


def _direction(
    loop: Loop, timeline: Timeline, options: Options, reverse: bool, tensors: Tensors, seed: Tensor | None
) -> Sequence[Tensor]:
    wanted = tuple([torch.is_grad_enabled() and t is not None and t.requires_grad for t in tensors])
    mode, gpu = loop.mode(wanted, bool(options.recompute)), loop.target
    assert isinstance(gpu, Gpu)
    present = [tensor for tensor in tensors if tensor is not None]
    if not present:
        raise Refusal("it has neither inputs nor state")
    choice, device = planner.choose(mode, options.algorithm), present[0].device
    job = _job(mode, choice.layout, timeline, options.recompute, reverse, seed, device)
    observer.report(Planned(job, choice))
    if observer.named_gpu() is not None:
        return definition.results(loop, timeline, [reverse], 0 if seed is None else seed, tensors)
    with _on(device):
        if not _is_proven(job, timeline, tensors, wanted):
            raise Refusal(f"on {gpu.name} its kernels differ from the reference", "Please report this.")
        return _Scan.apply(job, timeline, *tensors) if any(wanted) else _forward_only(job, tensors)


def _forward_only(job: Job, tensors: Tensors) -> list[Tensor]:
    with torch.no_grad(), without_autocast():
        return driver.forward(job, tensors)[0]


class Planned(NamedTuple):
    """An event for `explain`."""

    job: Job
    choice: planner.Choice


def _on(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Triton launches on the current device, and its current stream."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def _job(
    mode: Mode,
    layout: Layout,
    timeline: Timeline,
    recompute: bool | str,
    reverse: bool,
    seed: Tensor | None,
    device: torch.device,
) -> Job:
    steps, rows, lengths = timeline.steps, timeline.rows, timeline.lengths()
    on_device = (
        torch.full((rows,), steps, device=device)
        if lengths is None
        else lengths.to(device, non_blocking=True)
    )
    block_steps = driver.block_steps(mode, steps, rows, recompute)
    return Job(mode, layout, steps, block_steps, on_device, lengths is not None, reverse, seed)


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, job: Job, timeline: Timeline, *tensors: Tensor | None) -> tuple[Tensor, ...]:
        with without_autocast():
            results, saved = driver.forward(job, tensors)
        outputs, states = job.mode.differentiable
        moving = {*outputs, *(len(job.mode.loop.step.outputs) + i for i in states)}
        ctx.mark_non_differentiable(*(result for i, result in enumerate(results) if i not in moving))
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors, *saved)
        ctx.job, ctx.timeline = job, timeline
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        job, needs, (*tensors, tape, checkpoints) = ctx.job, ctx.needs_input_grad[2:], ctx.saved_tensors
        loop, (outputs, states) = job.mode.loop, job.mode.differentiable
        if definition.is_needed_for(grads):
            seed = 0 if job.seed is None else job.seed
            return (
                None,
                None,
                *definition.gradients(loop, ctx.timeline, [job.reverse], seed, tensors, grads, needs),
            )
        finals = grads[len(loop.step.outputs) :]
        given = Given(
            tuple(i for i in outputs if grads[i] is not None),
            tuple(i for i in states if finals[i] is not None),
        )
        tensors = [
            t if t is None else _checked(n, t, ctx.timeline)
            for n, t in zip(loop.step.inputs + loop.step.state, tensors)
        ]
        dense = [g if g is None else g.resolve_neg().contiguous() for g in grads]
        with _on(tape.device), without_autocast():
            found = driver.backward(job, given, tensors, (tape, checkpoints), dense)
        return None, None, *(g if need else None for g, need in zip(found, needs))


@functools.lru_cache(512)
def _verdict_key(mode: Mode, layout: Layout) -> str:
    from cellfuse.backends.triton import toolchain

    passes = [planner.kernels_of(mode, given, layout) for given in mode.passes]
    texts = [source.text for own in passes for source in own.sources]
    return cache.key(f"verdict {toolchain.VERSION} {torch.__version__} {mode.loop.target} {layout} {texts}")


def _is_proven(job: Job, timeline: Timeline, tensors: Tensors, wanted: Sequence[bool]) -> bool:
    key = _verdict_key(job.mode, job.layout)
    if key not in _verdicts:
        if job.lengths.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "call cellfuse once, with the same settings, before capturing it in a CUDA graph"
            )
        # Only a pass is kept on disk: a failure may be the data's, and deserves another trial some day.
        _verdicts[key] = cache.read(key) is not None or _agrees(job, timeline, tensors, wanted)
        if _verdicts[key]:
            cache.write(key, b"")
    return _verdicts[key]


def _agrees(job: Job, timeline: Timeline, tensors: Tensors, wanted: Sequence[bool]) -> bool:
    """Compare with the reference on the call's first few steps and rows."""
    loop, lengths = job.mode.loop, timeline.lengths()
    steps, rows = min(timeline.steps, _TRIAL_STEPS), min(timeline.rows, _TRIAL_ROWS)
    if lengths is not None and not lengths[:rows].any():
        rows = timeline.rows
    short = Timeline.padded(steps, rows, None if lengths is None else lengths[:rows].clamp(max=steps))
    trial = _job(job.mode, job.layout, short, False, job.reverse, job.seed, job.lengths.device)
    parts = {Role.SHARED: (), Role.TOKEN: (slice(steps), slice(rows))}
    leaves = [
        t
        if t is None
        else t.detach()[parts.get(node.attr.role, (slice(rows),))].clone().requires_grad_(needs)
        for node, t, needs in zip(loop.step.inputs + loop.step.state, tensors, wanted)
    ]
    seed = 0 if job.seed is None else job.seed
    found, expected = (
        _with_gradients(results, [leaf for leaf, needs in zip(leaves, wanted) if needs and leaf is not None])
        for results in (
            _Scan.apply(trial, short, *leaves),
            definition.results(loop, short, [job.reverse], seed, leaves),
        )
    )
    assert isinstance(loop.target, Gpu)
    is_coarse = loop.target.allows_tf32 or loop.precision.products.itemsize < 4
    return all(_is_close(a.double(), b.double(), 0.1 if is_coarse else 0.01) for a, b in zip(found, expected))


def _with_gradients(results: Sequence[Tensor], leaves: list[Tensor]) -> list[Tensor]:
    moving = [y for y in results if y.requires_grad]
    if not moving:
        return [*results, *map(torch.zeros_like, leaves)]
    cotangents = [torch.arange(y.numel(), device=y.device).cos().view(y.shape).to(y.dtype) for y in moving]
    return [*results, *torch.autograd.grad(moving, leaves, cotangents, materialize_grads=True)]


def _is_close(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    """Loose enough for rounding to flip the odd threshold; a wrong kernel is wrong by far more."""
    finite = expected.isfinite()
    error, size = (torch.where(finite, x, 0).abs().mean() for x in (found - expected, expected))
    return bool(error <= tolerance * (size + 1e-3))
