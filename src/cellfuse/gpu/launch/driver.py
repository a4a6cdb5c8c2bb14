"""Take one pass, forward or backward, through its blocks of steps. Nothing here waits for the device."""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cellfuse.compile import Given, Programs
from cellfuse.device import workspace
from cellfuse.device.network import Tensors
from cellfuse.device.timeline import Timeline
from cellfuse.gpu import planner
from cellfuse.gpu.design import Design
from cellfuse.gpu.emit import auxiliary, loops
from cellfuse.gpu.emit.memory import ALIGNED
from cellfuse.gpu.emit.source import Source
from cellfuse.gpu.launch.faults import faults_of
from cellfuse.gpu.launch.gradients import Launch, SharedGradients
from cellfuse.gpu.launch.products import Products
from cellfuse.gpu.layouts import Gpu, Layout
from cellfuse.ir.graph import Gradient
from cellfuse.ir.node import Node, Role
from cellfuse.schedule.stages import Stage

BLOCK_BYTES = 512 << 20  # of the values that pass between the stages of one block
_RECOMPUTE_BLOCKS = 16  # at least, or one block's values would outweigh what `recompute` saves
_OF_TOKENS = ("block", "block_operands", "token_totals")


def _launch(source: Source, programs: int, arguments: Mapping[str, Any]) -> None:
    from cellfuse.gpu import toolchain

    toolchain.launch(source, programs, arguments)


@functools.lru_cache(512)
def _token_bytes(gpu: Gpu, programs: Programs, layout: Layout) -> int:
    arrays = [planner.kernels_of(gpu, programs, given, layout).places.arrays for given in programs.passes]
    return max(sum(own[name].record * own[name].dtype.itemsize for name in _OF_TOKENS) for own in arrays)


@functools.lru_cache(512)
def _gradient_targets(design: Design) -> list[Node]:
    """The inputs whose gradients the kernels or the GEMMs write, other than shared ones."""
    written = [into for _, phase in design.schedule.phases() for into, _ in phase.writes()]
    targets = [into.of for into in written if isinstance(into, Gradient)]
    return [*dict.fromkeys([*targets, *design.gemms.gradients.values()])]


class Job(NamedTuple):
    gpu: Gpu
    programs: Programs
    layout: Layout
    steps: int
    rows: int
    block_steps: int
    lengths: Tensor | None  # [B], on the device, where the call's last kernel checks them
    reverse: bool
    device: torch.device
    seed: Tensor | None = None
    state_formats: Sequence[torch.dtype] = ()  # of the final state, if there is no first one to go by
    launch: Launch = _launch

    @staticmethod
    def of(
        gpu: Gpu,
        programs: Programs,
        layout: Layout,
        timeline: Timeline,
        recompute: bool | str,
        reverse: bool,
        device: torch.device,
    ) -> "Job":
        steps, rows = timeline.steps, timeline.rows
        most = math.isqrt(steps - 1) + 1 if recompute == "sqrt" else steps
        if recompute is True:
            most = max(-(-steps // _RECOMPUTE_BLOCKS), 4)
        size = max(1, min(steps, most, BLOCK_BYTES // max(_token_bytes(gpu, programs, layout) * rows, 1)))
        lengths = timeline.lengths_on(device) if timeline.has_padding else None
        return Job(gpu, programs, layout, steps, rows, size, lengths, reverse, device)

    def blocks(self) -> range:
        return range(0, self.steps, self.block_steps)


def forward(job: Job, tensors: Tensors) -> tuple[list[Tensor], list[Tensor]]:
    """From inputs and initial states, all contiguous, to the results and what backward needs."""
    programs, step, run = job.programs, job.programs.loop.step, Pass(job, None, tensors)
    outputs = [
        run.new(f"output{i}", (job.steps, job.rows, y.size), "output", format)
        for i, (y, format) in enumerate(zip(step.outputs, programs.loop.precision.outputs))
    ]
    saved = [
        run.new(name, (job.steps * job.rows * record,), "saved for backward", dtype)
        for name, (dtype, record) in run.design.tapes.items()
    ]
    checkpoints = (len(job.blocks()), job.rows, programs.checkpoint_size)
    saved.append(run.new("checkpoints", checkpoints, "saved for backward"))
    finals = []
    for node, init, dtype in itertools.zip_longest(
        step.state, tensors[len(step.inputs) :], job.state_formats
    ):
        dtype = dtype if init is None else init.dtype
        finals.append(run.new(f"end{node.attr.number}", (job.rows, node.size), "final state", dtype))
        run.start(node, init)
    run.all_blocks([*outputs, *finals])
    return [*outputs, *finals], saved


def backward(
    job: Job, given: Given, tensors: Tensors, saved: Sequence[Tensor], grads: Tensors
) -> list[Tensor | None]:
    """`grads` are those of the outputs, then of the final states."""
    loop, run = job.programs.loop, Pass(job, given, tensors)
    step, design = loop.step, run.design
    run.arguments |= dict(zip((*design.tapes, "checkpoints"), saved))
    run.arguments |= {f"output_grad{i}": grads[i] for i in given.outputs}
    gradients: dict[Node, Tensor] = {}
    for node in _gradient_targets(design):
        like = run.arguments[f"input{node.attr.number}"]
        gradient = run.new(f"gradient{node.attr.number}", like.shape, "input gradient", like.dtype)
        gradients[node] = gradient if node.role is Role.TOKEN else gradient.zero_()
    inits = dict(enumerate(tensors[len(step.inputs) :]))
    for node in (node for stage in design.schedule.stages if stage.direction < 0 for node in stage.carries):
        number, like = node.attr.number, inits.get(node.attr.number)
        shape, dtype = (job.rows, node.size), None if like is None else like.dtype
        gradients[step.state[number]] = run.new(f"end{number}", shape, "state gradient", dtype)
        run.start(node, grads[len(step.outputs) + number])

    shared = SharedGradients(run.kernels, run.products, len(job.blocks()) == 1)
    for block in reversed(range(len(job.blocks()))):
        shared.add_block(run.block(block, resumes=block < len(job.blocks()) - 1))
    gradients |= shared.finish(job.launch)
    run.close(list(gradients.values()))
    return [
        None if like is None or node not in gradients else gradients[node].view(like.shape).to(like.dtype)
        for node, like in zip(step.inputs + step.state, tensors)
    ]


class Pass:
    """The kernels of one pass, with their arguments by name."""

    def __init__(self, job: Job, given: Given | None, tensors: Tensors) -> None:
        self.job, self.kernels = job, planner.kernels_of(job.gpu, job.programs, given, job.layout)
        self.design, self.faults, rows = self.kernels.design, faults_of(job.device), job.rows
        self.faults.check()
        unread = self.faults.unread
        self.arguments: dict[str, Any] = {
            **{f"input{i}": tensor for i, tensor in enumerate(tensors[: len(job.programs.loop.step.inputs)])},
            **{"steps": job.steps, "rows": rows, "reverse": int(job.reverse), "seed": job.seed},
            "lengths": unread if job.lengths is None else job.lengths,
            "is_ragged": int(job.lengths is not None),
            **{"failed": unread, "spins": loops.MAX_SPINS, "report": self.faults.report},
        }
        masks = given is not None and job.lengths is not None  # padding would reach the weights' gradients
        self.products = Products(self.kernels, self.arguments, self._masked if masks else None)

        # Torch's allocator keeps freed memory for the next call, so these need no pool of their own.
        self._name = name = f"{'backward' if given else 'forward'} workspace"
        for key, (dtype, record) in self.kernels.places.arrays.items():
            if not record:
                continue
            if key in _OF_TOKENS:
                # A recurrence leaves its last value one step beyond the block, at either end.
                array = self.new(key, ((job.block_steps + 2) * rows, record), name, dtype)
                self.arguments[key] = array[rows:]
            else:
                self.new(key, (rows * (2 if key.startswith("ring") else 1), record), name, dtype)
            self.arguments[key + ALIGNED] = self.arguments[key]
        carrying = [stage for stage in self.kernels.loops if not (given and stage.direction > 0)]
        self.new("between", (rows, sum(node.size for stage in carrying for node in stage.carries)), name)
        self._teams = -(-rows // job.layout.rows)
        self._meeting = [stage for stage, own in self.kernels.loops.items() if own.steps[0].is_cooperative]
        if self._meeting:
            # The first word tells of a time-out. It is cleared with the rest, so each call has its own.
            shape = (1 + len(job.blocks()) * len(self._meeting) * self._teams, loops.COUNTER_PITCH)
            self.new("failed", shape, "barrier counters", torch.int64)
        self._counters = 0  # how many are used up

    def new(self, key: str, shape: Sequence[int], name: str, dtype: torch.dtype | None = None) -> Tensor:
        self.arguments[key] = workspace.on_device(
            shape, dtype or self.job.programs.loop.dtype, self.job.device, name
        )
        return self.arguments[key]

    def start(self, state: Node, first: Tensor | None) -> None:
        """None stands for zeros. The state's end must be there already."""
        number = state.attr.number
        self.arguments[f"start{number}"] = self.arguments[f"end{number}"] if first is None else first
        self.arguments[f"has_start{number}"] = int(first is not None)

    def all_blocks(self, results: Sequence[Tensor]) -> None:
        for block in range(len(self.job.blocks())):
            self.block(block, resumes=block > 0)
        self.products.open_block(0, 0)
        self.close(results)

    def block(self, number: int, resumes: bool) -> int:
        """Run all stages for one block. Returns the number of its tokens."""
        job, begin = self.job, self.job.blocks()[number]
        if self._meeting and not resumes:
            self._counters = 0
            self.arguments["failed"].zero_()
        length = min(job.block_steps, job.steps - begin)
        earliest = job.steps - begin - length if job.reverse else begin
        self.arguments.update(begin=begin, length=length, earliest=earliest, resumes=int(resumes))
        if job.programs.checkpointed:
            self.arguments["checkpoint"] = self.arguments["checkpoints"][number]
        self.products.open_block(earliest * job.rows, length * job.rows)
        for stage in self.design.schedule.stages:
            if stage.direction:
                self._loop(stage, *((0, length) if stage.direction > 0 else (length - 1, -1)))
                continue
            for phase in stage.phases:
                for gemm in self.design.gemms.products[phase]:
                    self.products.multiply(gemm)
                if phase.sweeps:
                    source, tokens = self.kernels.sweeps[phase]
                    job.launch(source, -(-length * job.rows // tokens), self.arguments)
        return length * job.rows

    def _loop(self, stage: Stage, first: int, last: int) -> None:
        job, kernels, members = self.job, self.kernels.loops[stage], self.job.layout.members
        self.arguments.update(first=first, last=last, first_program=0)
        if kernels.enter:
            job.launch(kernels.enter, self._teams * members, self.arguments)
            for position, source in itertools.product(range(first, last, stage.direction), kernels.steps):
                self.arguments["position"] = position
                job.launch(source, self._teams * members, self.arguments)
            if kernels.leave:
                job.launch(kernels.leave, self._teams * members, self.arguments)
            return
        wave = self._teams
        if stage in self._meeting:
            # Every multiprocessor can take one program, whatever it needs. More teams than that take turns.
            wave = job.gpu.multiprocessors // members
            self.arguments["counters"] = self.arguments["failed"][1 + self._counters :]
            self._counters += self._teams
        for team in range(0, self._teams, wave):
            self.arguments["first_program"] = team * members
            job.launch(kernels.steps[0], min(wave, self._teams - team) * members, self.arguments)

    def _masked(self, tokens: Tensor) -> Tensor:
        target = workspace.on_device(tokens.shape, tokens.dtype, tokens.device, self._name)
        own = {"source": tokens, "target": target, "width": tokens.shape[1], "size": tokens.numel()}
        self.job.launch(
            auxiliary.masking_kernel(tokens.dtype),
            -(-tokens.numel() // auxiliary.BLOCK),
            self.arguments | own,
        )
        return target

    def close(self, results: Sequence[Tensor]) -> None:
        """Queue the kernel that spoils `results`, and tells the host, if the call has had a fault."""
        if self._meeting or self.job.lengths is not None:
            own: dict[str, Any] = {"meets": int(bool(self._meeting))}
            for number, result in enumerate(results):
                own |= {f"result{number}": result, f"size{number}": result.numel()}
            self.job.launch(
                auxiliary.closing_kernel(tuple(t.dtype for t in results)), 1, self.arguments | own
            )
