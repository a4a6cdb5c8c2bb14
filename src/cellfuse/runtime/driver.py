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
_CHUNK_WORK = 1e9  # multiply-adds for each thread between two chances to see Ctrl-C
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
        sizes = timeline.steps, timeline.rows, threads.available()
        plan = loop.plan(Problem(*sizes, loop.precision, training, options.algorithm, options.recompute))
        return Job(loop, timeline, plan, reverse, seed)

    def chunks(self, most: float = math.inf) -> list[tuple[int, int]]:
        """Ranges of steps, of whole blocks and about `most` steps, in the order of the forward pass."""
        plan, steps, work = self.plan, self.timeline.steps, self.timeline.rows * self.loop.work
        most = min(most, _CHUNK_WORK * plan.teams * plan.variant.members / work)
        if most >= steps:
            return [(0, steps)]
        size = max(1, int(most // plan.block_steps)) * plan.block_steps
        return [(begin, min(begin + size, steps)) for begin in range(0, steps, size)]


class Binder:
    """Gives the words for a tensor, after checking all that the kernel takes for granted about it."""

    def __init__(self, timeline: Timeline) -> None:
        self._leading = {Role.SHARED: (), Role.TOKEN: timeline.leading}
        self._rows = (timeline.rows,)
        self.copies: list[Tensor] = []  # must outlive the kernel's run

    def input(self, node: Node, tensor: Tensor | None, dtype: torch.dtype) -> Words:
        if tensor is None:
            return NULL
        return self.words(tensor, dtype, self._leading.get(node.attr.role, self._rows), node.size)

    def words(self, tensor: Tensor, dtype: torch.dtype, leading: tuple[int, ...], size: int) -> Words:
        rank = len(leading)
        is_sized = tensor.numel() == size * math.prod(leading) and (
            not rank or tensor.shape[:rank] == leading
        )
        if not (is_sized and tensor.dtype is dtype and is_plain(tensor)):
            raise RuntimeError(
                f"cellfuse expected a {dtype} CPU tensor with leading axes {list(leading)} and {size} "
                f"elements beyond them; got {tensor.dtype} {list(tensor.shape)} on {tensor.device}"
            )
        if not tensor.is_contiguous() or tensor.is_neg():
            tensor = self._with_dense_rows(tensor.resolve_neg(), rank)
        address = tensor.data_ptr()
        if address <= tensor.storage_offset() * dtype.itemsize:
            raise RuntimeError("cellfuse got a tensor whose storage has been freed")
        if not rank:
            return address, 0, 0
        strides = tensor.stride()
        return address, strides[0] if rank == 2 else 0, strides[rank - 1]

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
        self,
        job: Job,
        kernel: Kernel,
        tensors: Mapping[abi.Key, Words],
        name: str,
        saved: tuple[int, int] = (0, 0),
    ) -> None:
        plan, timeline, signature = job.plan, job.timeline, kernel.signature
        self.signature, self.launch, self.threads = (
            signature,
            kernel.launch,
            plan.teams * plan.variant.members,
        )
        itemsize = job.loop.dtype.itemsize
        team_stride = signature.team_stride(plan.group_rows, plan.block_steps)
        worker_stride = signature.worker_stride(plan.group_rows, plan.block_steps)
        teams_at = signature.weight_size * itemsize
        workers_at = teams_at + plan.teams * team_stride * itemsize
        self.block = workspace.take(workers_at + self.threads * worker_stride * itemsize, name)
        words = [
            *abi.Header(
                threads=self.threads,
                teams=plan.teams,
                group_rows=plan.group_rows,
                block_steps=plan.block_steps,
                steps=timeline.steps,
                rows=timeline.rows,
                reverse=job.reverse,
                is_packed=timeline.is_packed,
                team_stride=team_stride,
                worker_stride=worker_stride,
                seed=job.seed,
                starts=0 if timeline.starts is None else timeline.starts.ctypes.data,
                order=0 if timeline.order is None else timeline.order.ctypes.data,
                weights=self.block.address,
                team_space=self.block.address + teams_at,
                worker_space=self.block.address + workers_at,
                tape=saved[0],
                checkpoints=saved[1],
            )
        ]
        for key in signature.tensors:
            words += tensors[key]
        words += timeline.bounds(plan.teams)
        self._counters = slice(len(words), None), array("q", bytes(8 * abi.COUNTER_WORDS * (plan.teams + 2)))
        self.words = array("q", words) + self._counters[1]
        self._address = self.words.buffer_info()[0]

    def rebind(self, key: abi.Key, words: Words) -> None:
        at = self.signature.word_of(key)
        self.words[at], self.words[at + 1], self.words[at + 2] = words

    def advance(self, begin: int, end: int, is_first: bool, is_last: bool = False) -> None:
        self.words[_BEGIN : _BEGIN + 5] = array("q", (begin, end, is_first, is_first, is_last))
        self.go()

    def go(self) -> None:
        """Run the kernel on its words as they stand."""
        if self.threads > 1:
            self.words[self._counters[0]] = self._counters[1]
        self.launch(self._address, self.threads)

    def close(self) -> None:
        workspace.give_back(self.block)

    def complete(self, chunks: list[tuple[int, int]]) -> None:
        try:
            for i, (begin, end) in enumerate(chunks):
                self.advance(begin, end, i == 0, i == len(chunks) - 1)
        finally:
            self.close()
