"""Run the layers and directions of a stock module, once its arguments have been checked."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cellfuse.backends.llvm import target
from cellfuse.errors import Refusal
from cellfuse.nn.steps import STEPS, Form, Weights, graph, weight_shapes
from cellfuse.runtime import bridge
from cellfuse.runtime.fused import loop_of
from cellfuse.runtime.options import Options
from cellfuse.runtime.pipeline import Loop
from cellfuse.runtime.scan import check_support, needs_torch_ops, scan
from cellfuse.runtime.stack import Layer, run_stack
from cellfuse.runtime.timeline import Timeline


class Network(NamedTuple):
    forms: Sequence[Form]  # for each layer
    weights: Sequence[Weights]  # for each layer and direction
    dropout: float
    options: Options

    @property
    def directions(self) -> tuple[bool, ...]:
        return (False, True)[: len(self.weights) // len(self.forms)]


def read_weights(module: torch.nn.Module, form: Form, suffix: str) -> Weights:
    """The module's present weights: pruning and the like may have replaced them since the last call."""
    weights = {}
    for name, shape in weight_shapes(form).items():
        weights[name] = weight = getattr(module, name + suffix)
        if not isinstance(weight, Tensor) or weight.shape != shape:
            found = list(weight.shape) if isinstance(weight, Tensor) else type(weight).__name__
            raise RuntimeError(f"{name}{suffix} must be a tensor of shape {list(shape)}, not {found}")
    return weights


def check_alike(x: Tensor, others: Sequence[Tensor]) -> None:
    for tensor in others:
        if tensor.device != x.device:
            raise RuntimeError(
                f"input, state and weights must be on one device; found {x.device} and {tensor.device}"
            )
        if tensor.dtype is not x.dtype and not torch.is_autocast_enabled(x.device.type):
            raise RuntimeError(
                f"input, state and weights must have one dtype; found {x.dtype} and {tensor.dtype}"
            )


def can_fuse(network: Network, x: Tensor, others: Sequence[Tensor], is_stock: bool) -> bool:
    """Whether kernels take this call. If torch's own module covers it (`is_stock`), a no needs no warning."""
    options = network.options
    if needs_torch_ops(options) or not x.numel() or x.is_meta or torch.compiler.is_compiling():
        return False
    try:
        check_support([x, *others])
        if x.dtype not in (torch.float32, torch.float64):
            raise Refusal(f"there is no back end for {x.dtype}", "Use float32 or float64.")
        _loop(network.forms[0], x.dtype, False, False, target.current())
    except Refusal as refusal:
        if options.insists or not is_stock:
            options.fall_back(refusal)
        return False
    return True


@functools.lru_cache(256)
def _loop(
    form: Form, dtype: torch.dtype, has_resets: bool, reverse: bool, _: target.Target
) -> tuple[Loop, tuple[str, ...]]:
    step, names = graph(form)
    return loop_of(step, dtype, has_resets, reverse), names


def run_fused(
    network: Network, x: Tensor, state: Sequence[Tensor] | None, timeline: Timeline, reset: Tensor | None
) -> tuple[Tensor, list[Tensor]]:
    """`x` holds the tokens of `timeline`, and each leaf of `state` is [layers × directions, B, size]."""
    forms, directions, options, machine = network.forms, network.directions, network.options, target.current()
    leaves = len(forms[0].state_sizes)
    inits = (
        [(None,) * leaves] * len(network.weights) if state is None else list(zip(*map(Tensor.unbind, state)))
    )
    flags = [] if reset is None else [timeline.unpad(reset).to(x.dtype)]
    dtype = x.dtype

    def layer(i: int, reverse: bool, below: Tensor | None) -> Layer:
        loop, names = _loop(forms[i], dtype, bool(flags), reverse and bool(flags), machine)
        k = i * len(directions) + reverse
        inputs = [below if name == "x" else network.weights[k][name] for name in names]
        return Layer(loop, [*inputs, *flags, *inits[k]], names.index("x"))

    tensors = (x, *(state or ()), *(w for weights in network.weights for w in weights.values()))
    is_training = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    if not (is_training or network.dropout or len(directions) > 1):
        return run_stack([layer(i, False, None if i else x) for i in range(len(forms))], timeline, options)

    finals: list[Tensor] = []
    for i in range(len(forms)):
        x = F.dropout(x, network.dropout) if i and network.dropout else x
        passes = [(reverse, layer(i, reverse, x)) for reverse in directions]
        # Directions that share a loop write into one output; with resets their loops differ.
        groups = [[one] for one in passes] if flags else [passes]
        outputs = []
        for group in groups:
            (y,), last = bridge.run(
                group[0][1].loop, timeline, options, [(r, own.tensors) for r, own in group]
            )
            outputs.append(y)
            finals += last
        x = outputs[0] if len(outputs) == 1 else torch.cat(outputs, -1)
    return x, [torch.stack(finals[leaf::leaves]) for leaf in range(leaves)]


def run_plain(
    network: Network, x: Tensor, state: Sequence[Tensor] | None, timeline: Timeline, reset: Tensor | None
) -> tuple[Tensor, list[Tensor]]:
    """The same in torch ops."""
    forms, lengths, x = network.forms, timeline.lengths(), timeline.pad(x)
    if state is None:
        state = [x.new_zeros(len(network.weights), timeline.rows, size) for size in forms[0].state_sizes]
    finals: list[tuple[Tensor, ...]] = []
    for i, form in enumerate(forms):
        x = F.dropout(x, network.dropout) if i and network.dropout else x
        outputs = []
        for reverse in network.directions:
            step = functools.partial(STEPS[form.mode], w=network.weights[len(finals)])
            init = tuple(leaf[len(finals)] for leaf in state)
            y, last = scan(step, x, init, lengths=lengths, reset=reset, reverse=reverse, backend="torch")
            outputs.append(y)
            finals.append(last)
        x = torch.cat(outputs, -1)
    return timeline.unpad(x), [torch.stack(leaf) for leaf in zip(*finals)]
