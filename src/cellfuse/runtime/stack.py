"""Forward-only stacked layers. They pass chunks of steps along, so only the last output is ever whole."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from cellfuse.runtime import observer, workspace
from cellfuse.runtime.bridge import Tensors, bind_forward, in_formats
from cellfuse.runtime.driver import NULL, Binder, Job, Run, Words
from cellfuse.runtime.options import Options
from cellfuse.runtime.pipeline import Loop
from cellfuse.runtime.timeline import Timeline

_CHUNK_BYTES = 1 << 20
_CHUNK_TOKENS = 1024  # at least, as each layer has to fetch its weights again for every chunk


class Layer(NamedTuple):
    """A loop with one output. Above the first layer, input `below` is None: it gets the last output."""

    loop: Loop
    tensors: Tensors  # its inputs, then its initial states
    below: int


def run_stack(layers: Sequence[Layer], timeline: Timeline, options: Options) -> tuple[Tensor, list[Tensor]]:
    """The last layer's output, and each final state as [layers, B, size]. All layers have equal sizes."""
    jobs = [Job.of(layer.loop, timeline, options, training=False) for layer in layers]
    loop, rows, binder = layers[0].loop, timeline.rows, Binder(timeline)
    width, format = loop.step.outputs[0].size, loop.precision.outputs[0]
    output, itemsize = (
        workspace.result((*timeline.leading, width), format, timeline.has_padding, "output"),
        format.itemsize,
    )
    finals = [
        workspace.result((len(layers), rows, node.size), loop.dtype, name="final state")
        for node in loop.step.state
    ]
    bases = [(final.data_ptr(), node.size) for final, node in zip(finals, loop.step.state)]
    whole: Words = output.data_ptr(), rows * width, width

    if len(layers) == 1:
        chunks, relay = jobs[0].chunks(), None
    else:
        block_steps = min(job.plan.block_steps for job in jobs)  # every layer's chunks must start a block
        jobs = [job._replace(plan=job.plan._replace(block_steps=block_steps)) for job in jobs]
        chunks = jobs[-1].chunks(max(_CHUNK_TOKENS, _CHUNK_BYTES // (width * itemsize)) / rows)
        half = chunks[0][1] * rows * width * itemsize
        relay = workspace.take(min(2, len(layers) - 1) * half, "chunks between layers")

    runs: list[Run] = []
    for begin, end in chunks:
        skipped = int(timeline.starts[begin]) if timeline.is_packed else begin * rows  # type: ignore[index]
        source = NULL
        for i, (layer, job) in enumerate(zip(layers, jobs)):
            to = whole
            if relay and i + 1 < len(layers):
                to = relay.address + i % 2 * half - skipped * width * itemsize, *whole[1:]
            if begin == 0:
                own = [(base + i * rows * size * loop.dtype.itemsize, 0, size) for base, size in bases]
                tensors = in_formats(layer.loop, layer.tensors)
                binder.copies += [tensor for tensor in tensors if tensor is not None]
                words = bind_forward(binder, layer.loop, tensors, own)
                words["output", 0] = NULL
                mode = layer.loop.mode((), False)
                observer.report((job, mode))
                runs.append(Run(job, mode.kernel(job.plan.variant), words, "forward workspace"))
            runs[i].rebind(("output", 0), to)
            if i:
                runs[i].rebind(("input", layer.below), source)
            runs[i].advance(begin, end, begin == 0)
            if end == timeline.steps:
                runs[i].close()
            source = to
    if relay:
        workspace.give_back(relay)
    return output, finals
