"""Calls on the CPU for which all that follows from sizes and settings has been worked out."""

import functools
from itertools import compress
from typing import NamedTuple

from torch import Tensor

from cellfuse.compile import Given, Programs
from cellfuse.cpu.emit import kernel
from cellfuse.cpu.launch.arguments import BackwardArguments, LaunchKind, arguments_of
from cellfuse.cpu.launch.binding import Binder
from cellfuse.cpu.launch.driver import Extent, Job, Launches, aligned
from cellfuse.cpu.launch.tasks import Request, order_tasks
from cellfuse.cpu.llvm.target import Target
from cellfuse.device import workspace
from cellfuse.device.backend import LoopPlan
from cellfuse.device.frozen import PackedWeights
from cellfuse.device.network import Network, Slot, Tensors, state_shape
from cellfuse.device.timeline import Timeline
from cellfuse.ir.node import Role
from cellfuse.schedule.stages import Schedule

_LEASE_BYTES = 1 << 16  # torch's allocator reuses smaller buffers by itself, and is quicker


class _Backward(NamedTuple):
    """For one choice of the results that have a gradient."""

    arguments: BackwardArguments
    launches: Launches | None
    binder: Binder


class CpuPrepared:
    def __init__(
        self,
        target: Target,
        network: Network,
        extent: tuple[int, int, bool, bool],
        threads: int,
        algorithm: str,
        recompute: bool | str,
        wanted: tuple[bool, ...] | None,
        is_frozen: bool = False,
    ) -> None:
        """`wanted` says which tensors need a gradient, if any does."""
        steps, rows, is_packed, has_padding = self._extent = Extent(*extent)
        self._arguments = arguments = arguments_of(target, network, wanted, bool(recompute))
        self.network, self.constants, self._dtype = network, arguments.constants, network.passes[0].loop.dtype
        request = Request(self._extent, threads, wanted is not None, algorithm, recompute, is_frozen)
        self.jobs, self._rounds, chunk_steps, is_wavefront = order_tasks(network, arguments.loops, request)
        placements = tuple([job.placement for job in self.jobs])
        self._kind = LaunchKind(placements, is_packed, has_padding, chunk_steps > 0, is_wavefront, is_frozen)
        formulas, buffers = arguments.forward(self._kind)
        span = (chunk_steps or steps) * rows * arguments.inner_bytes
        sizes = self._extent, aligned(span), buffers
        self._launches = Launches(formulas, self.jobs, self._rounds, *sizes, are_packed=is_frozen)
        self._formulas, self._binder = formulas, Binder()
        self._outputs = [(slot.size, slot.dtype) for slot in network.outputs]
        self._finals = [(state_shape(slot, rows), slot.dtype) for slot in network.finals]
        self._backwards: dict[tuple[bool, ...], _Backward] = {}
        self._pieces: list[tuple[int, int]] = []  # of what is saved: bytes for each token, and other bytes
        if wanted:
            itemsize = self._dtype.itemsize
            for job, programs in zip(self.jobs, arguments.programs):
                checkpoints = -(-steps // job.plan.block_steps) * rows * programs.checkpoint_size
                self._pieces.append((programs.tape_size * itemsize, checkpoints * itemsize))
            self._pieces += [(0, span)] * (network.depth - 1)
            self._full = self._lay_out(steps * rows)

    def _lay_out(self, tokens: int) -> tuple[list[int], int]:
        """The offsets of both halves of each piece, and the elements of all."""
        offsets: list[int] = []
        size = 0
        for token_bytes, other_bytes in self._pieces:
            start = aligned(size)
            offsets += start, start + tokens * token_bytes
            size = offsets[-1] + other_bytes
        return offsets, -(-size // self._dtype.itemsize)

    def forward(
        self, tensors: Tensors, timeline: Timeline, seed: Tensor | None, packed: PackedWeights | None = None
    ) -> tuple[list[Tensor], Tensors]:
        (values, _copies), results, saved = self._binder.bind(self.network.slots, tensors, timeline), [], None
        for width, dtype in self._outputs:
            results.append(
                y := workspace.result((*timeline.leading, width), dtype, self._extent[3], "output")
            )
            values.append(y.data_ptr())
        for shape, dtype in self._finals:
            results.append(final := workspace.result(shape, dtype, False, "final state"))
            values.append(final.data_ptr())
        if self._pieces:
            offsets, count = self._full if timeline.starts is None else self._lay_out(timeline.tokens)
            if count * (dtype := self._dtype).itemsize > _LEASE_BYTES:
                saved = workspace.lease(count, dtype, "saved for backward")
            elif count:
                saved = workspace.result((count,), dtype, False, "saved for backward")
            address = 0 if saved is None else saved.data_ptr()
            values += [address + offset for offset in offsets]
        if packed is not None:
            blocks = [
                self._packed(packed, number, tensors, timeline, values) for number in range(len(self.jobs))
            ]
            values += [block.address for block in blocks]
        self._launches.run(timeline, 0 if seed is None else int(seed), values, "forward workspace")
        return results, (saved,)

    def _packed(
        self, packed: PackedWeights, number: int, tensors: Tensors, timeline: Timeline, values: list[int]
    ) -> workspace.Block:
        """Those of one pass. A launch with no steps makes them, the first time."""
        layout, size, inputs = self._formulas.kernels[number].kernel.packed

        def pack() -> workspace.Block:
            block = workspace.take(size, "packed weights")
            launches = Launches(self._formulas, self.jobs, [[(number, 0, 0)]], self._extent)
            launches.run(timeline, 0, values + [block.address] * len(self.jobs), "forward workspace")
            return block

        sources = self.network.passes[number].sources
        return packed.get(layout, [tensors[sources[i]] for i in inputs], pack)  # type: ignore[misc]

    def _prepare_backward(self, given: tuple[bool, ...]) -> _Backward:
        arguments, extent, launches = self._arguments, self._extent, None
        backward = arguments.backward(self._kind, given)
        if parts := backward.formulas.kernels:
            rounds = [own for tasks in self._rounds[::-1] if (own := [t for t in tasks if t[0] in parts])]
            span = aligned(extent.rows * max(extent.steps * arguments.inner_bytes, arguments.state_bytes))
            launches = Launches(backward.formulas, self.jobs, rounds, extent, span, backward.buffers)
        self._backwards[given] = found = _Backward(backward, launches, Binder())
        return found

    def backward(
        self, tensors: Tensors, saved: Tensors, grads: Tensors, timeline: Timeline, seed: Tensor | None
    ) -> Tensors:
        given = tuple([grad is not None for grad in grads])
        backward, launches, binder = self._backwards.get(given) or self._prepare_backward(given)
        gradients: list[Tensor | None] = [None] * len(tensors)
        if launches is None:
            return gradients
        offsets, count = self._full if timeline.starts is None else self._lay_out(timeline.tokens)
        slots = [*backward.slots, Slot(Role.SHARED, self._dtype, count)]
        values, _copies = binder.bind(slots, (*tensors, *compress(grads, given), *saved), timeline)
        address = values.pop()
        values += [address + offset for offset in offsets]
        for source, dtype, is_zeroed, name in backward.gradients:
            gradient = workspace.result(tensors[source].shape, dtype, is_zeroed, name)  # type: ignore[union-attr]
            values.append(gradient.data_ptr())
            gradients[source] = gradient
        launches.run(timeline, 0 if seed is None else int(seed), values, "backward workspace")
        return gradients

    def plans(self, timeline: Timeline) -> list[LoopPlan]:
        return [
            _loop_plan(job, programs, timeline) for job, programs in zip(self.jobs, self._arguments.programs)
        ]


class FrozenPrepared(NamedTuple):
    """The same for a frozen model, whose calls only go forward."""

    prepared: CpuPrepared
    packed: PackedWeights

    def forward(
        self, tensors: Tensors, timeline: Timeline, seed: Tensor | None
    ) -> tuple[list[Tensor], Tensors]:
        return self.prepared.forward(tensors, timeline, seed, self.packed)

    def plans(self, timeline: Timeline) -> list[LoopPlan]:
        return self.prepared.plans(timeline)


def _loop_plan(job: Job, programs: Programs, timeline: Timeline) -> LoopPlan:
    loop, plan = job.loop, job.plan

    def emit(given: Given | None) -> tuple[Schedule, str]:
        planned = loop.kernel_plan(programs, plan.variant, given)
        return planned.schedule, str(kernel.emit(planned, loop.target))

    summary = [
        f"Algorithm: {plan.algorithm}; {plan.teams} team(s) of {plan.variant.members} thread(s), "
        f"blocks of {plan.block_steps} steps × {plan.group_rows} rows, "
        f"vectors of {loop.target.machine.lanes(loop.precision.itemsize)} on {loop.target.cpu}",
        *(f"  {reason}" for reason in plan.reasons),
        *["  large weights are read in place: there are too few tokens to pay for packing"] * plan.in_place,
        *[f"Weights: {loop.narrowed:,} of {loop.weights:,} in {loop.precision.narrow}"]
        * bool(loop.precision.narrow),
        *[f"Runs {job.remark}"] * bool(job.remark),
    ]
    return LoopPlan(job, programs, timeline, job.reverse, plan.block_steps, summary, emit)


prepare = functools.lru_cache(1024)(CpuPrepared)
