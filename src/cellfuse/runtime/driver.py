"""The chunk driver: it checks every tensor, binds them to a kernel, and runs it over ranges of steps."""

import math
from array import array
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from cellfuse.backends.llvm import abi, threads
from cellfuse.capture.private import is_plain
from cellfuse.ir.node import Node, Role
from cellfuse.plan.algorithm import Plan, Problem
from cellfuse.runtime import workspace
from cellfuse.runtime.kernels import Kernel
from cellfuse.runtime.options import Options
from cellfuse.runtime.pipeline import Loop
from cellfuse.runtime.timeline import Timeline

Words = tuple[int, int, int]  # an address, and the strides of steps and of rows
NULL: Words = (0, 0, 0)
_CHUNK_WORK = 4e9  # multiply-adds for each thread between two chances to see Ctrl-C
_BEGIN = abi.FIELDS["begin"]


class Job(NamedTuple):
    """One pass of a loop over one batch, apart from its tensors."""

    loop: Loop
    timeline: Timeline
    plan: Plan
    reverse: bool
    seed: int

    @staticmethod
    def of(
        loop: Loop, timeline: Timeline, options: Options, training: bool, reverse: bool = False, seed: int = 0
    ) -> "Job":
        sizes = timeline.steps, timeline.rows, threads.available(), loop.dtype.itemsize
        return Job(
            loop,
            timeline,
            loop.plan(Problem(*sizes, training, options.algorithm, options.recompute)),
            reverse,
            seed,
        )

    def chunks(self, most: float = math.inf) -> list[tuple[int, int]]:
        """Ranges of steps, of whole blocks and about `most` steps, in the order of the forward pass."""
        plan, load, steps = self.plan, self.loop.load, self.timeline.steps
        work = self.timeline.rows * (
            load.loop_macs + load.other_weights + 32 * (load.unitwise_ops + load.rowwise_ops) + 1
        )
        most = min(most, _CHUNK_WORK * plan.teams * plan.variant.members / work)
        if most >= steps:
            return [(0, steps)]
        size = max(1, int(most // plan.block_steps)) * plan.block_steps
        return [(begin, min(begin + size, steps)) for begin in range(0, steps, size)]


class Binder:
    """Gives the words for a tensor, after checking all that the kernel takes for granted about it."""

    def __init__(self, job: Job) -> None:
        self.dtype, self.timeline = job.loop.dtype, job.timeline
        self.copies: list[Tensor] = []  # must outlive the kernel's run

    def leading(self, role: Role | None) -> tuple[int, ...]:
        return (
            ()
            if role is Role.SHARED
            else self.timeline.leading
            if role is Role.TOKEN
            else (self.timeline.rows,)
        )

    def input(self, node: Node, tensor: Tensor | None) -> Words:
        return NULL if tensor is None else self.words(tensor, self.leading(node.role), node.size)

    def words(self, tensor: Tensor, leading: tuple[int, ...], size: int) -> Words:
        rank, shape = len(leading), tensor.shape
        if (
            tensor.dtype is not self.dtype
            or not is_plain(tensor)
            or shape[:rank] != leading
            or tensor.numel() != size * math.prod(leading)
        ):
            raise RuntimeError(
                f"cellfuse expected a {self.dtype} CPU tensor with leading axes {list(leading)} and {size} "
                f"elements beyond them; got {tensor.dtype} {list(shape)} on {tensor.device}"
            )
        if not tensor.is_contiguous() or tensor.is_neg():
            tensor = self._with_dense_rows(tensor.resolve_neg(), rank)
        address = tensor.data_ptr()
        if address <= tensor.storage_offset() * self.dtype.itemsize:
            raise RuntimeError("cellfuse got a tensor whose storage has been freed")
        strides = tensor.stride()
        return address, strides[0] if rank == 2 else 0, strides[rank - 1] if rank else 0

    def _with_dense_rows(self, tensor: Tensor, rank: int) -> Tensor:
        """Steps and rows may have any strides. A broadcast over them, as from `sum`, stays one."""
        if not tensor[(0,) * rank].is_contiguous():
            distinct = tuple(slice(None) if stride else slice(1) for stride in tensor.stride()[:rank])
            tensor = tensor[distinct].contiguous().expand(tensor.shape)
        self.copies.append(tensor)
        return tensor


class Run:
    """A kernel with its arguments and workspace."""

    def __init__(
        self, job: Job, kernel: Kernel, tensors: Mapping[abi.Key, Words], saved: tuple[int, int] = (0, 0)
    ) -> None:
        plan, timeline, signature, itemsize = (
            job.plan,
            job.timeline,
            kernel.signature,
            job.loop.dtype.itemsize,
        )
        self.kernel, self.threads = kernel, plan.teams * plan.variant.members
        team_stride = signature.team_stride(plan.group_rows, plan.block_steps)
        worker_stride = signature.worker_stride(plan.block_steps)
        teams_at = signature.weight_size * itemsize
        workers_at = teams_at + plan.teams * team_stride * itemsize
        self.block = workspace.take(workers_at + self.threads * worker_stride * itemsize)
        base = self.block.address
        starts, order = (
            0 if table is None else table.ctypes.data for table in (timeline.starts, timeline.order)
        )
        words = [
            *abi.Header(
                self.threads, plan.teams, plan.group_rows, plan.block_steps, timeline.steps, timeline.rows,
                job.reverse, timeline.is_packed, team_stride, worker_stride, 0, 0, 0, 0, job.seed,
                starts, order, base, base + teams_at, base + workers_at, *saved,
            )
        ]  # fmt: skip
        for key in signature.tensors:
            words += tensors[key]
        words += timeline.bounds(plan.teams)
        self.words = array("q", words)
        self.counters = bytes(8 * abi.COUNTER_WORDS * (plan.teams + 2))

    def rebind(self, key: abi.Key, words: Words) -> None:
        at = len(abi.FIELDS) + abi.TENSOR_WORDS * self.kernel.signature.tensors.index(key)
        self.words[at : at + abi.TENSOR_WORDS] = array("q", words)

    def advance(self, begin: int, end: int, is_first: bool, is_last: bool) -> None:
        words = self.words[:]
        words[_BEGIN : _BEGIN + 4] = array("q", (begin, end, is_first, is_last))
        words.frombytes(self.counters)
        self.kernel.launch(words.buffer_info()[0], self.threads)

    def close(self) -> None:
        workspace.give_back(self.block)

    def complete(self, chunks: list[tuple[int, int]]) -> None:
        last = len(chunks) - 1
        for i, (begin, end) in enumerate(chunks):
            self.advance(begin, end, i == 0, i == last)
        self.close()


def draw_seed() -> int:
    return int(torch.randint(2**63 - 1, (), device="cpu"))
