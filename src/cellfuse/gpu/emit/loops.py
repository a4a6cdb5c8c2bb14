"""Emit the kernels of a loop: taking the state in, the phases of each step, and handing the state on."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import torch

from cellfuse.gpu.emit.memory import Edge, Memory, Rows
from cellfuse.gpu.emit.order import ARRIVE, BLOCK_BARRIER, WAIT, order_loop, with_block_barriers
from cellfuse.gpu.emit.products import ProductEmitter
from cellfuse.gpu.emit.source import Source, Statement
from cellfuse.gpu.emit.sweeps import Carried, SweepEmitter, rounded
from cellfuse.gpu.emit.tiles import Registers, Share, Tile
from cellfuse.gpu.layouts import Keep, Layout, gate_groups, segments
from cellfuse.ir import views
from cellfuse.ir.graph import Next
from cellfuse.ir.node import Node, Role, Window
from cellfuse.schedule.stages import Phase, Total, Write

MAX_SPINS = 1 << 22  # seconds' worth; after that a program gives up waiting
_PREFETCH_BYTES = 96  # for each thread
COUNTER_PITCH = 16  # so that each team's has a cache line to itself


class LoopKernels(NamedTuple):
    """Either one kernel runs all steps, or `steps` are launched in turn for each, between the other two."""

    steps: list[Source]
    enter: Source | None = None
    leave: Source | None = None
    barriers: int = 0  # in a step; the end of a launch is one
    loaded: int = 0  # bytes, by one program in a step
    stored: int = 0

    @property
    def sources(self) -> list[Source]:
        return [source for source in (self.enter, *self.steps, self.leave) if source]


def edges(states: Sequence[Node], name: str) -> dict[Node, Edge]:
    """The states side by side, in a tensor of that name."""
    sizes = [state.size for state in states]
    return {state: Edge(name, sum(sizes), sum(sizes[:i])) for i, state in enumerate(states)}


def whole_loop(memory: Memory, layout: Layout) -> LoopKernels:
    emitter = _LoopEmitter(memory, layout)
    step = emitter.emit_loop()
    source = memory.out.finish(layout.warps, WAIT in step)
    return LoopKernels([source], None, None, step.count(WAIT), *_traffic(step))


def stepwise_loop(memory: Memory, layout: Layout) -> LoopKernels:
    """The end of a launch takes the place of each barrier."""
    sources, step = [], []
    for phases in segments(memory.stage, layout):
        step += (emitter := _LoopEmitter(memory.anew(), layout)).emit_segment(phases)
        sources.append(emitter.out.finish(layout.warps))
    enter, leave = _LoopEmitter(memory.anew(), layout), _LoopEmitter(memory.anew(), layout)
    enter.enter()
    leave.leave()
    ends = enter.out.finish(layout.warps), None if leave.is_replay else leave.out.finish(layout.warps)
    return LoopKernels(sources, *ends, len(sources), *_traffic(step))


def _traffic(step: list[Statement]) -> tuple[int, int]:
    accesses = [access for statement in step for access in statement.accesses]
    return sum(a.size for a in accesses if not a.is_store), sum(a.size for a in accesses if a.is_store)


class _LoopEmitter:
    def __init__(self, memory: Memory, layout: Layout) -> None:
        self.memory, self.out, self.stage, self.layout = memory, memory.out, memory.stage, layout
        self.is_replay = memory.design.is_backward and self.stage.direction > 0
        self.carried: Carried = {}
        out, members, own = self.out, layout.members, layout.own_rows
        count = out.parameter("rows")
        out.line(f"program = tl.program_id(0) + {out.parameter('first_program')}")
        out.line(f"member = (program % {members}).to(tl.int32)")
        out.line(f"team = program // {members}")
        out.line(f"row = team * {layout.rows} + tl.arange(0, {layout.rows})[:, None]")
        out.line(f"valid = row < {count}")
        if members > 1 and any(phase.width is None for phase in self.stage.phases):
            out.line(f"place = member * {own} + tl.arange(0, {own})[:, None]")
            out.line(f"own_row = team * {layout.rows} + place")
            out.line(f"own_valid = (place < {layout.rows}) & (own_row < {count})")

    def _share(self, phase: Phase, position: str) -> Share:
        layout = self.layout
        if phase.width is None and layout.members > 1:
            return Share(self.out, Rows(layout.own_rows, "own_row", position, "own_valid"), 1, layout.warps)
        rows = Rows(layout.rows, "row", position, "valid")
        return Share(self.out, rows, layout.members, layout.warps, layout.units(1), phase.width is not None)

    def _writes(self, position: str) -> Iterator[tuple[Write, Share]]:
        """Those of the state and of totals. Whoever makes one takes that part at the loop's ends too."""
        for phase in self.stage.phases:
            for write in (write for sweep in phase.sweeps for write in sweep.writes):
                if isinstance(write.into, (Next, Total)):
                    yield write, self._share(phase, position)

    def emit_loop(self) -> list[Statement]:
        """Returns the statements of a step."""
        out, registers, direction = self.out, Registers(), self.stage.direction
        first, last = map(out.parameter, ("first", "last"))
        has_room = self.layout.keeps >= Keep.SUMS
        for write, share in self._writes(first):
            shape, key = write.value.shape, write.into.of if isinstance(write.into, Next) else write.into
            is_all = isinstance(key, Total) or (key.shape, views.dense(shape)) == (shape, write.window)  # type: ignore[union-attr]
            if is_all and share.is_whole(shape) and (isinstance(key, Node) or has_room):
                self.carried[key] = out.name("total" if isinstance(key, Total) else "state")  # type: ignore[index]
                if isinstance(key, Node):
                    registers.set(key, share, self.carried[key])
        with out.apart() as entry:
            self.enter()
        following = dict(self.carried)
        with out.apart() as step:
            self._phases(self.stage.phases, "position", registers, following)
        before, step = order_loop(
            entry,
            step,
            self.carried.values(),
            self.layout.members,
            32 * self.layout.warps * _PREFETCH_BYTES * has_room,
        )

        if WAIT in step:
            out.line(f"counter = {out.parameter('counters', torch.int64)} + team * {COUNTER_PITCH}")
            out.line("goal = tl.full((), 0, tl.int64)")
            # After one time-out, the call's later launches do not wait.
            failed = out.parameter("failed", torch.int64)
            has_failed = out.let(f'tl.atomic_add({failed}, 0, sem="relaxed")')
            out.line(f"patience = tl.where({has_failed} == 0, {out.parameter('spins')}, 0)")
        self._write_out(before)
        out.line(f"position = {first}")
        with out.block(f"while position != {last}"):
            out.line(f"ahead = tl.where(position + {direction} == {last}, position, position + {direction})")
            self._write_out(step)
            updates = {name: out.let(following[key]) for key, name in self.carried.items()}
            for name, value in updates.items():
                out.line(f"{name} = {value}")
            out.line(f"position += {direction}")
        self._write_out([BLOCK_BARRIER])
        self.leave()
        return step

    def emit_segment(self, phases: Sequence[Phase]) -> list[Statement]:
        with self.out.apart() as step:
            self._phases(phases, self.out.parameter("position"), Registers(), {})
        self._write_out(with_block_barriers(step))
        return step

    def _tiles(self, position: str, with_states: bool = True) -> Iterator[tuple[Node | Total, Tile, Window]]:
        for write, share in self._writes(position):
            key = write.into.of if isinstance(write.into, Next) else write.into
            if with_states if isinstance(key, Node) else key in self.carried:
                shape = write.value.shape
                with share.outer_loops(shape) as slabs, share.inner_loop(shape, slabs) as tile:
                    yield key, tile, write.window  # type: ignore[misc]

    def enter(self) -> None:
        """The first block takes the caller's state, or zeros. A later one `resumes` from the block before."""
        out, memory = self.out, self.memory
        between = edges(self.stage.carries, "between")
        checkpoints = edges(memory.design.programs.checkpointed, "checkpoint")
        for key, tile, window in self._tiles(out.parameter("first")):
            span = tile.span(window)
            resumes, is_first = (memory.flag("resumes", span.rows, is_set) for is_set in (True, False))
            if isinstance(key, Total):
                value = memory.load(memory.row_total(key), span.only(resumes))
            elif self.is_replay:
                value = memory.load(checkpoints[key], span)
            else:
                is_given = memory.flag(f"has_start{key.attr.number}", span.rows)
                start = Edge(f"start{key.attr.number}", key.size, is_callers=True)
                given = memory.load(start, span.only(f"{is_given} & {is_first}"))
                value = out.let(
                    f"tl.where({resumes}, {memory.load(between[key], span.only(resumes))}, {given})"
                )
                if key.role is Role.STATE and key in checkpoints:
                    memory.store(checkpoints[key], span, value)
            if key in self.carried:
                out.line(f"{self.carried[key]} = {value}")
            if isinstance(key, Node):
                memory.store(key, span, value)

    def leave(self) -> None:
        memory, between = self.memory, edges(self.stage.carries, "between")
        for key, tile, window in self._tiles(self.out.parameter("last"), with_states=not self.is_replay):
            span = tile.span(window)
            if isinstance(key, Total):
                memory.store(memory.row_total(key), span, self.carried[key])
            else:
                value = self.carried.get(key) or memory.load(key, span)
                memory.store(between[key], span, value)
                memory.store(Edge(f"end{key.attr.number}", key.size, is_callers=True), span, value)

    def _phases(self, phases: Sequence[Phase], position: str, registers: Registers, carried: Carried) -> None:
        for phase in phases:
            self.out.phase, share = phase, self._share(phase, position)
            for product in chain(*map(gate_groups, phase.products)):
                tile = share.whole((product.parts[0].attr[0].n,))
                emitter = ProductEmitter(self.memory, product, self.layout, tile)
                with self.out.loop(product.repeats) as repeat:
                    for part, result in zip(product.parts, emitter.emit(registers, repeat)):
                        value, span = rounded(self.memory, part, result), tile.span(views.dense(tile.shape))
                        if product.repeats == 1:
                            registers.set(part, share, value)
                        else:
                            index = f"{span.elements} + {repeat} * {part.shape[-1]}"
                            span = span._replace(
                                elements=index, extent=(0, part.size), owner=(part.shape, tile.shape)
                            )
                        self.memory.store(part, span, value)
            for sweep in phase.sweeps:
                SweepEmitter(self.memory, sweep, share, registers, carried).emit()

    def _write_out(self, statements: Sequence[Statement]) -> None:
        out = self.out
        for statement in statements:
            if statement is ARRIVE:
                out.line(
                    "tl.debug_barrier()"
                )  # the stores of all threads come before the one thread's release
                out.line('tl.atomic_add(counter, 1, sem="release", scope="gpu")')
            elif statement is WAIT:
                self._wait()
            else:
                out.extend([statement])

    def _wait(self) -> None:
        """After a time-out a program waits no more, and the call's last kernel spoils the results."""
        out, poll = self.out, 'tl.atomic_add(counter, 0, sem="acquire", scope="gpu")'
        out.line(f"goal += {self.layout.members}")
        arrived, spins = out.let(poll, "arrived"), out.let("patience", "spins")
        with out.block(f"while ({arrived} < goal) & ({spins} > 0)"):
            out.line(f"{arrived} = {poll}")
            out.line(f"{spins} -= 1")
        with out.block(f"if {arrived} < goal"):
            out.line("tl.atomic_xchg(failed, 1)")
            out.line("patience *= 0")
        out.line("tl.debug_barrier()")
