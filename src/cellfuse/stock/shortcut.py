"""A cache in front of `StockLayers`, from a module's settings to the networks that its usual call makes.

Nothing here reports a fault or warns. Whatever is unusual is left to the module's full checks.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from cellfuse.capture.lowering.ops import FLOATS
from cellfuse.compat.modes import is_any_autocast_enabled
from cellfuse.compat.modules import own_parameters
from cellfuse.compat.tensors import PLAIN_TYPES
from cellfuse.compile import Formats, compile_step
from cellfuse.device import observer
from cellfuse.device.backend import Backend, Misfit
from cellfuse.device.network import Network, state_shape
from cellfuse.device.options import BACKENDS, MODULE_OPTIONS, PRECISIONS, Options
from cellfuse.device.timeline import Timeline
from cellfuse.errors import Refusal
from cellfuse.run import frozen
from cellfuse.run.autograd import launch, wanted_of
from cellfuse.run.backends import backend_for, needs_torch_ops
from cellfuse.run.compiled import state_formats
from cellfuse.run.layers import over_layers
from cellfuse.stock.spec import LayerSpec, StackSpec, weight_shapes
from cellfuse.stock.steps import captured_step

_PLAIN = frozenset(PLAIN_TYPES)
_DEFAULTS = Options()
_form_of = operator.attrgetter("device", "dtype", "layout", "shape")
SETTINGS = ("num_layers", "bidirectional", *LayerSpec._fields, *MODULE_OPTIONS)
_BACKEND = SETTINGS.index("backend")
_CHOICES = {name: Options(backend=name) for name in BACKENDS}


class _Cached(NamedTuple):
    network: Network
    options: Options
    names: tuple[str | None, ...]  # of the network's inputs; None stands for x
    places: list[int]  # of x among them
    token_bytes: int  # of all outputs together


@functools.lru_cache(256, typed=True)
def _cached(
    backend: Backend,
    dtype: torch.dtype,
    has_state: bool,
    is_cell: bool,
    precision: str | None,
    layers: range,
    depth: int,
    bidirectional: bool,
    *rest: Any,
) -> _Cached | None:
    first, options = (
        LayerSpec(*rest[: len(LayerSpec._fields)]),
        Options(*rest[len(LayerSpec._fields) :])._replace(precision=precision),
    )
    if precision and (dtype is not torch.float32 or PRECISIONS[precision] not in backend.halves.narrowed):
        return None
    spec, steps = StackSpec(first, depth, 2 if bidirectional else 1, options.checked()), []
    inputs: list[tuple[str | None, tuple[int, ...] | None]] = []  # the name and the shape of each
    passes = spec.passes[layers.start * spec.directions : layers.stop * spec.directions]
    for number, (layer, suffix) in enumerate(passes):
        captured, names = captured_step(layer, 2, dtype)
        formats = Formats(captured.dtype, (dtype,) * (1 + len(names)), (dtype,), dtype, PRECISIONS[precision])
        steps.append(step := compile_step(captured.step, formats, None, backend.halves))
        for port in step.ports:
            if port:
                name = names[port - 1]
                inputs.append((name if is_cell else name + suffix, weight_shapes(layer)[name]))
            elif number < spec.directions:
                inputs.append((None, None))
    (names, shapes), state = zip(*inputs), tuple((size,) for size in first.state_sizes) if has_state else None
    carried = state_formats(steps[0].loop, backend.halves.states, [dtype] * len(first.state_sizes))
    network = Network(tuple(steps), (False, True)[: spec.directions], state, not is_cell, shapes, carried)
    if any(slot.dtype is not dtype for slot in (*network.slots, *network.outputs, *network.finals)):
        return None  # torch has to convert something
    places = [i for i, name in enumerate(names) if name is None]
    return _Cached(network, options, names, places, len(layers) * network.outputs[0].size * dtype.itemsize)


def is_usual(x: Tensor) -> bool:
    """Whether a call on these tokens may take the short cut."""
    return (
        type(x) is Tensor
        and x.dtype in FLOATS
        and not (is_any_autocast_enabled() or torch.compiler.is_compiling() or observer.named_gpu())
        and not needs_torch_ops(_DEFAULTS)
    )


def run(
    module: nn.Module, settings: Sequence[Any], x: Tensor, hx: Any, timeline: Timeline
) -> Sequence[Tensor] | None:
    """The output and the leaves of the final state, or None if the full checks must decide.

    `settings` are the values of `SETTINGS`.
    """
    is_cell, depth = isinstance(module, nn.RNNCellBase), settings[0]
    if (choice := settings[_BACKEND]) not in ("auto", "llvm", "triton"):
        return None
    own = frozen.for_module(module, _DEFAULTS)
    try:
        backend = backend_for(_CHOICES[choice], (x,))
        if settings[1] and not backend.takes(1, 2, 0, False):  # each direction needs a network of its own
            return None
        whole = _cached(backend, x.dtype, hx is not None, is_cell, own.precision, range(depth), *settings)
        if whole is None or timeline.is_empty:
            return None
        network, names = whole.network, whole.names
        state: Sequence[Any] = ()
        if hx is not None:
            state = hx if len(network.inits) > 1 and type(hx) in (tuple, list) else (hx,)
        tensors = _tensors(whole, module, x, state)
        if len(tensors) != len(network.slots) or not vars(module).keys().isdisjoint(names):
            return None
        if not _PLAIN.issuperset(map(type, tensors)):
            return None
        if (choice == "triton" or not x.is_cpu) and not _fits(network, tensors, x, timeline):
            return None
        if depth > 1 and not _is_taken(backend, whole, tensors, timeline):
            return _run_in_parts(backend, module, settings, x, state, timeline, own)
        # Torch's cell keeps no input for frozen weights, so programs may edit theirs before backward.
        if is_cell and (wanted := wanted_of(tensors)) and not all(w for w, n in zip(wanted, names) if n):
            return None
        return launch(backend, network, tensors, timeline, _with(whole.options, own))
    except (Refusal, Misfit):
        return None


def _fits(network: Network, tensors: Sequence[Tensor], x: Tensor, timeline: Timeline) -> bool:
    """Whether each tensor is what its slot says. The CPU's launch checks that by itself."""
    device, forms = x.device, []
    for slot in network.slots:
        shape = (
            state_shape(slot, timeline.rows) if slot.parts else slot.shape or (*timeline.leading, slot.size)
        )
        forms.append((device, slot.dtype, torch.strided, shape))
    return not any(tensor.is_nested for tensor in tensors) and [*map(_form_of, tensors)] == forms


def _with(cached: Options, own: Options) -> Options:
    """The cache must not keep a frozen model's packed weights alive."""
    return cached if own.packed is None else cached._replace(packed=own.packed)


def _tensors(cached: _Cached, module: nn.Module, x: Tensor, state: Sequence[Tensor]) -> list[Any]:
    tensors: list[Any] = [*map(own_parameters(module).get, cached.names), *state]  # type: ignore[arg-type]
    for place in cached.places:
        tensors[place] = x
    return tensors


def _is_taken(backend: Backend, cached: _Cached, tensors: Sequence[Tensor], timeline: Timeline) -> bool:
    network, size = cached.network, timeline.steps * timeline.rows * cached.token_bytes
    return backend.takes(network.depth, network.directions, size, bool(wanted_of(tensors)))


def _run_in_parts(
    backend: Backend,
    module: nn.Module,
    settings: Sequence[Any],
    x: Tensor,
    state: Sequence[Tensor],
    timeline: Timeline,
    given: Options,
) -> Sequence[Tensor] | None:
    """A network for each layer, until the back end takes all that remain as one."""
    depth, directions = settings[0], 2 if settings[1] else 1
    if any(leaf.shape[:1] != (depth * directions,) for leaf in state):
        return None

    def run_from(layer: int, x: Tensor) -> tuple[int, Tensor, Sequence[Tensor]]:
        for stop in (depth, layer + 1):
            part = cast(
                _Cached,
                _cached(backend, x.dtype, bool(state), False, given.precision, range(layer, stop), *settings),
            )
            own = [leaf[layer * directions : stop * directions] for leaf in state]
            tensors = _tensors(part, module, x, own)
            if stop == layer + 1 or (layer and _is_taken(backend, part, tensors, timeline)):
                break
        y, *finals = launch(backend, part.network, tensors, timeline, _with(part.options, given))
        return stop - layer, y, finals

    y, finals = over_layers(depth, lambda x: x, x, run_from)
    return y, *finals
