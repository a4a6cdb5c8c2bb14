"""The layers of a stock module. Their graphs are known beforehand, so no call has to trace them."""

import contextlib
import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from cellfuse import tree
from cellfuse.capture.lowering.ops import FLOATS
from cellfuse.compat.modes import autocast_dtype
from cellfuse.device.backend import Backend, Resident
from cellfuse.device.timeline import Timeline
from cellfuse.errors import Obstacle, Refusal
from cellfuse.run.backends import backend_for, needs_torch_ops
from cellfuse.run.call import Call
from cellfuse.run.compiled import BoundStep, bind_step
from cellfuse.run.export.rows import ExportTimeline
from cellfuse.run.layers import Layers, Started
from cellfuse.run.plain import PlainLoop
from cellfuse.run.tracer import TracedStep
from cellfuse.stock.spec import StackSpec, Weights
from cellfuse.stock.steps import STEPS, captured_step


class StockLayers(Layers):
    has_one_route = True

    def __init__(
        self,
        spec: StackSpec,
        weights: Sequence[Weights],
        timeline: Timeline,
        state: Sequence[Tensor] | None,
        reset: Tensor | None = None,
        dropout: float = 0,
        is_stacked: bool = True,
    ) -> None:
        """`weights` has an entry for each pass."""
        super().__init__(timeline, spec.options, state, is_stacked, spec.depth, spec.directions, dropout)
        self._specs, self._weights, self._reset = spec.layers, weights, reset
        self.tensors = [*(state or ()), *(weight for own in weights for weight in own.values())]
        self._backend: Backend | None = None  # without one, `run` is the plain loop

    def run_compiled(self, x: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Raises `Refusal` if kernels cannot take the call."""
        self._choose_backend(x)
        try:
            return self.run(x)
        finally:
            self._backend = None

    def try_compiled(self, x: Tensor, is_covered: bool) -> tuple[Tensor, list[Tensor]] | None:
        """The same, or None if torch's ops have to take the call.

        A call that torch's own module covers loses nothing there, so it needs no warning.
        """
        options = self.options
        try:
            if not (needs_torch_ops(options) or not x.numel() or x.is_meta or torch.compiler.is_compiling()):
                return self.run_compiled(x)
        except Refusal as refusal:
            if (
                options.insists
                or options.backend != "auto"
                or options.precision
                or not is_covered
                or isinstance(refusal, Obstacle)
            ):
                options.fall_back(refusal)
        return None

    def resident(self, x: Tensor, state: Sequence[Tensor], batch_first: bool) -> Resident | None:
        if not needs_torch_ops(self.options):
            with contextlib.suppress(Refusal):
                self._choose_backend(x)
        return super().resident(x, state, batch_first)

    def _choose_backend(self, x: Tensor) -> None:
        backend = backend_for(self.options, [x, *self.tensors])
        if x.dtype not in FLOATS:
            raise Refusal(f"there is no back end for {x.dtype}")
        self._backend = backend

    def call(self, number: int, x: Tensor) -> Call:
        spec, state = self._specs[number // self.directions], self.state
        if state is None:
            init = [x.new_zeros(self.timeline.rows, size) for size in spec.state_sizes]
        else:
            init = [leaf[number] if self.is_stacked else leaf for leaf in state]
        step = functools.partial(STEPS[spec.mode], w=self._weights[number])
        return Call.of(step, x, tuple(init), self.timeline, self._reset, None, self._is_reverse(number))

    def _is_reverse(self, number: int) -> bool:
        return number % self.directions == 1

    def _start(self, number: int, x: Tensor) -> Started:
        if type(self.timeline) is ExportTimeline:
            return super()._start(number, x)
        return self._bind_ahead(number, x) or PlainLoop(self.call(number, x))

    def _bind_ahead(self, number: int, x: Tensor) -> BoundStep | None:
        if self._backend is None:
            return None
        spec, weights = self._specs[number // self.directions], self._weights[number]
        captured, names = captured_step(spec, self.timeline.rows, autocast_dtype(x) or x.dtype)
        traced = TracedStep(captured, [*map(weights.__getitem__, names)], [], tree.LEAF)
        resets = [] if self._reset is None else [self.timeline.unpad(self._reset)]
        return bind_step(self._backend, traced, [x], resets, self._is_reverse(number), self.options.precision)

    def _fall_back(self, refusal: Refusal) -> None:
        raise refusal  # the whole call goes to torch, not one pass of it


def check_alike(x: Tensor, others: Sequence[Tensor]) -> None:
    for tensor in others:
        if tensor.device != x.device:
            raise RuntimeError(
                f"input, state and weights must be on one device; found {x.device} and {tensor.device}"
            )
        if tensor.dtype is not x.dtype and not (autocast_dtype(x) and autocast_dtype(tensor)):
            raise RuntimeError(
                f"input, state and weights must have one dtype; found {x.dtype} and {tensor.dtype}"
            )


def run_torch(
    spec: StackSpec, x: Tensor, state: Sequence[Tensor], weights: Sequence[Tensor], is_training: bool = False
) -> list[Tensor]:
    """Torch's own operator on `x`, [T, B, size]. Returns the output, then the leaves of the final state."""
    first = spec.first
    operator, hx = getattr(torch, first.mode.lower()), state if first.mode == "LSTM" else state[0]
    return list(
        operator(x, hx, weights, first.bias, spec.depth, 0.0, is_training, spec.directions == 2, False)
    )
