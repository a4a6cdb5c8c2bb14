"""Launch a network of one pass through those adapters that apply to it."""

import functools
from collections.abc import Sequence

from torch import Tensor

from cellfuse.device.backend import Backend
from cellfuse.device.network import Network, state_shape
from cellfuse.device.options import Options
from cellfuse.device.timeline import Timeline
from cellfuse.run.adapters.lanes import in_lanes
from cellfuse.run.adapters.launch import Launcher, LoopCall, launch_loop
from cellfuse.run.adapters.lookups import with_lookups
from cellfuse.run.adapters.memories import padding_of, with_memories
from cellfuse.run.autograd import launch

_launch: Launcher = functools.partial(with_lookups, launch_loop)
_launch_in_lanes: Launcher = functools.partial(with_lookups, functools.partial(in_lanes, launch_loop))


def launch_adapted(
    backend: Backend,
    network: Network,
    tensors: list[Tensor],
    timeline: Timeline,
    options: Options,
    seed: Tensor | None,
    shares_draws: bool,
) -> Sequence[Tensor]:
    """If it `shares_draws` with ops outside the loop, its elements and rows must keep their numbers."""
    ((loop, reverse, sources),) = network.passes
    count, rows = len(sources), timeline.rows
    is_kept = shares_draws or not (padding_of(loop, tensors, rows) or backend.rows_in_lanes(loop, rows) > 1)
    if is_kept and not loop.has_lookups:
        return launch(backend, network, tensors, timeline, options, seed)
    call = LoopCall(backend, loop, reverse, tensors[:count], tensors[count:], timeline, options, seed)
    if network.finals and network.finals[0].parts:
        call = call._replace(state=[leaf[0] for leaf in call.state])
    results = _launch(call) if is_kept else with_memories(_launch_in_lanes, call)
    finals = zip(results[len(network.outputs) :], network.finals)
    return [
        *results[: len(network.outputs)],
        *[x.view(state_shape(slot, rows)) for x, slot in finals],
    ]
