"""A network that stays set up between calls: weights packed, arguments bound, state in place."""

import functools
from collections.abc import Sequence

from torch import Tensor

from cellfuse.cpu.launch.arguments import bound, first_values
from cellfuse.cpu.launch.binding import bind
from cellfuse.cpu.launch.driver import FIRST_VALUE, Extent, Job, Launches
from cellfuse.cpu.launch.formulas import (
    FIRST_OWN,
    PARITY,
    WORKSPACE,
    ZERO,
    Formulas,
    KernelCall,
    TensorFormulas,
    in_steps,
)
from cellfuse.cpu.launch.loops import cpu_loop
from cellfuse.cpu.llvm import threads
from cellfuse.cpu.llvm.target import Target
from cellfuse.cpu.plan.cost import Problem
from cellfuse.cpu.routines.rounds import Formula
from cellfuse.device import workspace
from cellfuse.device.network import BELOW, Network, Tensors
from cellfuse.device.timeline import Timeline

_PARITY, _FIRST_CHUNK = FIRST_VALUE + PARITY, FIRST_VALUE + FIRST_OWN


class CpuResident:
    """Not safe for several threads at once. A call does nothing that could have been done earlier.

    Its own values are the addresses of a chunk's tensors, of its outputs, and of those of the lower layers.
    The span is the chunk's length.
    """

    def __init__(
        self,
        target: Target,
        network: Network,
        tensors: Tensors,
        timeline: Timeline,
        algorithm: str,
        batch_first: bool,
    ) -> None:
        self._block: workspace.Block | None = None
        self._network, self._threads, (steps, rows, _, _) = network, threads.available(), timeline.extent
        words, copies = bind(network.slots, tensors, timeline)
        self._rows, self._kept, starts = rows, (tensors, copies), first_values(network.slots, 0)

        def chunk(number: int, width: int) -> TensorFormulas:
            address = Formula(FIRST_OWN + number)
            return (
                (address, Formula(ZERO, width), Formula(ZERO, spans=width))
                if batch_first
                else in_steps(address, width)
            )

        def fixed(source: int, number: int) -> TensorFormulas:
            """Its address and strides as constants, so that no call has to write them."""
            address, *strides = bound(network.slots[source], FIRST_OWN + starts[source], number)
            own = [
                w._replace(value=ZERO, constant=words[w.value - FIRST_OWN]) if w.value else w
                for w in (address, *strides)
            ]
            return own[0], own[1], own[2]

        given = [i for i, tensor in enumerate(tensors) if tensor is None]
        between = len(given) + len(network.outputs)
        jobs, parts, self._between_at = [], {}, FIRST_OWN + between
        for number, (one, programs) in enumerate(zip(network.passes, network.programs(None, False))):
            loop = cpu_loop(one.loop, target)
            problem = Problem(
                steps, rows, self._threads, loop.precision, False, algorithm, False, is_packed=True
            )
            jobs.append(job := Job(loop, loop.plan(problem), lane=number))
            first = len(given) if number + 1 == network.depth else between + number
            places = {("output", i): chunk(first + i, slot.size) for i, slot in enumerate(network.outputs)}
            for i, (source, node) in enumerate(zip(one.sources, loop.step.inputs)):
                if source == BELOW or source in given:
                    at = between + number - 1 if source == BELOW else given.index(source)
                    places["input", i] = chunk(at, node.size)
                else:
                    places["input", i] = fixed(source, number)
            for i, source in enumerate(network.inits):
                places["init", i] = places["final", i] = fixed(source, number)
            parts[number] = KernelCall(loop.kernel(programs, job.plan.variant), job.placement, False, places)
        formulas = Formulas(parts, self._between_at + network.depth - 1)
        packing = Launches(formulas, jobs, [[(i, 0, 0)] for i in parts], Extent(steps, rows))
        self._block = workspace.take(packing.size, "stream workspace")
        self._values = [0] * formulas.values
        self._values[WORKSPACE] = self._block.address
        packing.run_on(packing.words_for(self._values))
        self._for_length = functools.lru_cache(16)(functools.partial(_resuming, formulas, jobs, rows))
        self._between: list[Tensor] = []
        self._parity = 0

    def __del__(self) -> None:
        if self._block is not None:
            workspace.give_back(self._block)

    def is_current(self) -> bool:
        return self._threads == threads.available()

    def expect(self, steps: int) -> None:
        between = [
            workspace.result((steps * self._rows * slot.size,), slot.dtype, name="chunks between layers")
            for slot in self._network.outputs * (self._network.depth - 1)
        ]
        self._launches, self._flip, self._between = self._for_length(steps), steps & 1, between
        self._values[self._between_at :] = [tensor.data_ptr() for tensor in between]
        self._words = self._launches.words_for(self._values)

    def run(self, *chunks: Tensor) -> None:
        words, at = self._words[:], _FIRST_CHUNK
        words[_PARITY] = self._parity
        for chunk in chunks:
            words[at] = chunk.data_ptr()
            at += 1
        self._launches.run_on(words)
        self._parity ^= self._flip


def _resuming(formulas: Formulas, jobs: Sequence[Job], rows: int, steps: int) -> Launches:
    extent = Extent(steps, rows)
    rounds = [[task] for i, job in enumerate(jobs) for task in job.tasks(i, extent)]
    return Launches(formulas, jobs, rounds, extent, span=steps, resumes=True)
