"""Turn rounds of tasks into launches, and run those on the values of a call."""

import functools
import math
import struct
from array import array
from collections.abc import Callable, Sequence
from typing import NamedTuple

from cellfuse.cpu.launch.formulas import WORKSPACE, Formulas, Placement, Sizes
from cellfuse.cpu.launch.loops import CpuLoop
from cellfuse.cpu.plan.algorithm import Plan
from cellfuse.cpu.routines import rounds
from cellfuse.device import workspace
from cellfuse.device.timeline import Timeline

_CHUNK_WORK = 4e9  # multiply-adds for each thread between two chances to see Ctrl-C
_ALIGNMENT = 128
FIRST_VALUE = _HEAD_WORDS = len(rounds.Head._fields)
_THREADS = rounds.Head._fields.index("threads")
_NO_PATCHES = (0,) * rounds.PATCH_WORDS * rounds.PATCHES

Task = tuple[int, int, int]  # the number of a pass, and a range of its steps
Rounds = Sequence[Sequence[Task]]  # no task of a round depends on another


def aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


class Extent(NamedTuple):
    """All of a `Timeline` that preparing a call depends on."""

    steps: int
    rows: int
    is_packed: bool = False
    has_padding: bool = False


class Job(NamedTuple):
    """How one pass of a loop runs, and where."""

    loop: CpuLoop
    plan: Plan
    reverse: bool = False
    thread: int = 0  # the first of its threads
    lane: int = 0  # jobs that are never under way at once share a lane of the workspace
    remark: str = ""  # what runs at the same time, for people to read

    @property
    def threads(self) -> int:
        return self.plan.teams * self.plan.variant.members

    @property
    def placement(self) -> Placement:
        return Placement(self.plan.variant, self.plan.teams, self.thread, self.lane)

    def chunk_steps(self, extent: Extent, most: float = math.inf) -> int:
        """Whole blocks of about `most` steps, or all steps."""
        most = min(most, _CHUNK_WORK * self.threads / (extent.rows * self.loop.work))
        if most >= extent.steps:
            return extent.steps
        return min(extent.steps, max(1, int(most // self.plan.block_steps)) * self.plan.block_steps)

    def tasks(self, number: int, extent: Extent, size: int = 0) -> list[Task]:
        """In the order of the forward pass."""
        size, steps = size or self.chunk_steps(extent), extent.steps
        if size == steps:
            return [(number, 0, steps)]
        return [(number, begin, min(begin + size, steps)) for begin in range(0, steps, size)]


class Launches:
    """Launches that are ready but for the values of a call. Any number of threads may run one at once."""

    __slots__ = ("_later", "_launch", "_pack", "_sizes", "_skips", "_teams", "_template", "size")

    def __init__(
        self,
        formulas: Formulas,
        jobs: Sequence[Job],
        order: Rounds,
        extent: Extent,
        span: int = 0,
        buffers: int = 0,
        resumes: bool = False,
        are_packed: bool = False,
    ) -> None:
        """The workspace starts with that many `buffers` of `span` bytes, for the formulas to refer to.

        With `resumes`, earlier launches have packed the weights and set up the state. With `are_packed`,
        they have packed the weights that the kernels keep.
        """
        self._teams, self._sizes = (
            formulas.teams,
            self._lay_out(formulas, jobs, extent, buffers * span, are_packed),
        )
        # With packed input, a chunk's address is a value of the call: by its first step and bytes of a token.
        self._skips: dict[tuple[int, int], int] = {}
        values, rows, common = formulas.values + len(self._sizes), extent.rows, formulas.tasks
        done, last = dict.fromkeys(common, 0), {task[0]: task for tasks in order for task in tasks}
        words, spent = formulas.body[:], math.inf
        launches: list[tuple[int, int]] = []  # the threads of each, and where its first task is
        for tasks in order:
            width = max([common[number].first_thread + common[number].threads for number, _, _ in tasks])
            work = (
                sum([(end - begin) * jobs[number].loop.work for number, begin, end in tasks]) * rows / width
            )
            if (spent := spent + work) > _CHUNK_WORK:
                launches.append((width, len(words)))
                spent = work
            launches[-1] = max(launches[-1][0], width), launches[-1][1]
            for task in tasks:
                number, begin, end = task
                call, is_first = formulas.kernels[number], not (done[number] or resumes)
                words.extend(
                    common[number]._replace(
                        round_threads=width,
                        opens_round=task is tasks[0],
                        begin=begin,
                        end=end,
                        is_first=is_first,
                        is_last=task is last[number],
                    )
                )
                for key, spans, token_bytes in call.chunk_buffers:
                    chunk = rounds.Formula(
                        WORKSPACE, rows=-begin * token_bytes, spans=spans[done[number] & 1]
                    )
                    if formulas.is_packed:
                        value = self._skips.setdefault((begin, token_bytes), values + len(self._skips))
                        chunk = chunk._replace(value=value, rows=0)
                    words.extend((call.kernel.signature.word_of(key), *chunk))
                words.extend(_NO_PATCHES[rounds.PATCH_WORDS * len(call.chunk_buffers) :])
                done[number] += 1

        body_at, ends = _HEAD_WORDS + values + len(self._skips), [at for _, at in launches[1:]] + [len(words)]
        head, *self._later = [
            rounds.Head(count, body_at, first, end, rows, span) for (count, first), end in zip(launches, ends)
        ]
        self._template = (
            array("q", [*head, *[0] * formulas.values, *self._sizes, *[0] * len(self._skips)]) + words
        )
        self._pack = _packer(body_at - _HEAD_WORDS if self._skips else formulas.values)
        self._launch = call.kernel.launch

    def _lay_out(
        self, formulas: Formulas, jobs: Sequence[Job], extent: Extent, start: int, are_packed: bool
    ) -> list[int]:
        """Divide the workspace from `start` on. Returns the values of all kernels, as `Formulas` expects."""
        lanes: dict[int, int] = {}  # the size of each, and then where it starts
        found = []
        for number, call in formulas.kernels.items():
            (loop, plan, _, _, lane, _), signature = jobs[number], call.kernel.signature
            itemsize, sizes = loop.precision.itemsize, (plan.group_rows, plan.block_steps)
            team, worker = signature.team_stride(*sizes), signature.worker_stride(*sizes)
            teams_at = 0 if call.kept else signature.weight_size * itemsize
            workers_at = teams_at + plan.teams * team * itemsize
            lanes[lane] = max(lanes.get(lane, 0), workers_at + jobs[number].threads * worker * itemsize)
            found.append(
                (lane, plan, (*sizes, plan.in_place, team, worker, are_packed), teams_at, workers_at)
            )
        self.size = start
        for lane, size in lanes.items():
            lanes[lane] = aligned(self.size)
            self.size = lanes[lane] + size
        values: list[int] = []
        for lane, plan, own, teams_at, workers_at in found:
            values += Sizes(extent.steps, *own, at := lanes[lane], at + teams_at, at + workers_at)
            values += [extent.rows * i // plan.teams for i in range(plan.teams + 1)]
        return values

    def run(self, timeline: Timeline, seed: int, own: Sequence[int], name: str) -> None:
        """In a workspace of its own, with that `name`."""
        block = workspace.take(self.size, name)
        try:
            # In the order of `formulas.ZERO` to `formulas.PARITY`.
            values = [0, block.address, *timeline.tables, seed, 0, *own]
            for teams in self._teams:
                values += timeline.bounds(teams)
            if self._skips:
                values += self._sizes
                values += [block.address - timeline.tokens_before(at) * size for at, size in self._skips]
            self.run_on(self.words_for(values))
        finally:
            workspace.give_back(block)

    def words_for(self, values: Sequence[int]) -> "array[int]":
        """The values lie in them from `FIRST_VALUE` on."""
        words = self._template[:]
        self._pack(words, 8 * FIRST_VALUE, *values)
        return words

    def run_on(self, words: "array[int]") -> None:
        """A launch counts in its words, so they serve only once."""
        self.launch(words)
        for head in self._later:
            _packer(_HEAD_WORDS)(words, 0, *head)
            self.launch(words)

    def launch(self, words: "array[int]") -> None:
        self._launch(words.buffer_info()[0], words[_THREADS])


@functools.lru_cache(256)
def _packer(count: int) -> Callable[..., None]:
    return struct.Struct(f"{count}q").pack_into
