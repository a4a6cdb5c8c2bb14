"""Stacked layers that stay set up between calls: weights packed, arguments bound, state in place."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cellfuse.backends.llvm import abi, threads
from cellfuse.plan.algorithm import Problem
from cellfuse.runtime import workspace
from cellfuse.runtime.bridge import bind_forward, in_formats
from cellfuse.runtime.driver import NULL, Binder, Job, Run
from cellfuse.runtime.stack import Layer
from cellfuse.runtime.timeline import Timeline

_PARITY, _STEPS, _END, _PACKS = (abi.FIELDS[name] for name in ("parity", "steps", "end", "packs"))


class Resident:
    """Not safe for several threads at once. A call does nothing that could have been done earlier."""

    def __init__(self, layers: Sequence[Layer], state: Sequence[Tensor], steps: int, algorithm: str) -> None:
        """`state`, contiguous [layers, B, ...] tensors, is updated in place. `steps` is a typical length."""
        self.runs: list[Run] = []
        self.rows, self.threads = state[0].shape[1], threads.available()
        self.layers, self.state = layers, state
        self._binder = Binder(timeline := Timeline(steps, self.rows))
        for i, (loop, tensors, _) in enumerate(layers):
            problem = Problem(
                steps, self.rows, self.threads, loop.precision, False, algorithm, False, is_packed=True
            )
            job = Job(loop, timeline, loop.plan(problem), False, 0)
            own = [
                self._binder.input(node, leaf[i], loop.dtype) for node, leaf in zip(loop.step.state, state)
            ]
            inputs = in_formats(loop, [*tensors, *[None] * len(state)])
            self._binder.copies += [tensor for tensor in inputs if tensor is not None]
            words = bind_forward(self._binder, loop, inputs, own) | {("output", 0): NULL}
            run = Run(job, loop.mode((), False).kernel(job.plan.variant), words, "stream workspace")
            run.words[_PACKS] = 1
            run.go()  # no steps: it only packs
            run.words[_PACKS] = 0
            self.runs.append(run)
        self._first, self._last = self.runs[0].words, self.runs[-1].words
        self._x_at = self.runs[0].signature.word_of(("input", layers[0].below))
        self._y_at = self.runs[-1].signature.word_of(("output", 0))
        self._between: list[Tensor] = []

    def __del__(self) -> None:
        for run in self.runs:
            run.close()

    def expect(self, steps: int, batch_first: bool) -> None:
        """From now on, chunks are contiguous and have this length and layout."""

        def strides(width: int) -> tuple[int, int]:
            return (width, steps * width) if batch_first else (self.rows * width, width)

        self._between, source = [], (0, *strides(self.layers[0].loop.step.inputs[self.layers[0].below].size))
        for run, (loop, _, below) in zip(self.runs, self.layers):
            width, address = loop.step.outputs[0].size, 0
            if run is not self.runs[-1]:
                size, format = steps * self.rows * width, loop.precision.outputs[0]
                self._between.append(workspace.result((size,), format, name="chunks between layers"))
                address = self._between[-1].data_ptr()
            run.words[_STEPS] = run.words[_END] = steps
            run.rebind(("input", below), source)
            run.rebind(("output", 0), source := (address, *strides(width)))
        self._flip = steps & 1

    def run(self, x: int, y: int) -> None:
        """From the address of a chunk to that of its output."""
        self._first[self._x_at], self._last[self._y_at] = x, y
        for run in self.runs:
            run.go()
            run.words[_PARITY] ^= self._flip

    @property
    def formats(self) -> tuple[torch.dtype, torch.dtype]:
        """Of the input and of the output."""
        first = self.layers[0]
        return first.loop.precision.inputs[first.below], self.layers[-1].loop.precision.outputs[0]
