"""All the generated kernels of one pass under one layout, and the arrays that they share."""

from dataclasses import dataclass
from typing import NamedTuple

from cellfuse.gpu.design import Design
from cellfuse.gpu.emit.loops import LoopKernels, stepwise_loop, whole_loop
from cellfuse.gpu.emit.memory import Memory, Rows
from cellfuse.gpu.emit.order import with_block_barriers
from cellfuse.gpu.emit.source import Source
from cellfuse.gpu.emit.sweeps import SweepEmitter
from cellfuse.gpu.emit.tiles import BLOCK, Registers, Share
from cellfuse.gpu.layouts import Layout, power_of_two
from cellfuse.gpu.places import Needs, Places
from cellfuse.schedule.stages import Phase, Stage

_TOKEN_ROWS, _TOKEN_WARPS = 4, 4  # of a program outside the loops, at most


class TokenKernel(NamedTuple):
    source: Source
    tokens: int  # of each program


@dataclass(eq=False)
class Kernels:
    design: Design
    places: Places
    loops: dict[Stage, LoopKernels]
    sweeps: dict[Phase, TokenKernel]  # of the stages outside the loops

    @property
    def loop_sources(self) -> list[Source]:
        return [source for loop in self.loops.values() for source in loop.steps]

    @property
    def sources(self) -> list[Source]:
        in_loops = [source for loop in self.loops.values() for source in loop.sources]
        return in_loops + [kernel.source for kernel in self.sweeps.values()]


def emit_kernels(design: Design, layout: Layout) -> Kernels:
    kernels = _emit(design, layout, set())
    waiting = {stage for stage, loop in kernels.loops.items() if loop.barriers and not layout.is_resident}
    return _emit(design, layout, waiting) if waiting else kernels


def _emit(design: Design, layout: Layout, stepwise: set[Stage]) -> Kernels:
    """A first draft shows what is read from memory, so that nothing else has to be stored."""
    needs = Needs()

    def emit(places: Places | None) -> tuple[dict[Stage, LoopKernels], dict[Phase, TokenKernel]]:
        loops, sweeps = {}, dict[Phase, TokenKernel]()
        for stage in design.schedule.stages:
            memory = Memory(design, stage, needs, places)
            if stage.direction:
                loops[stage] = (stepwise_loop if stage in stepwise else whole_loop)(memory, layout)
            else:
                sweeps |= {
                    phase: _token_kernel(memory.anew(), phase) for phase in stage.phases if phase.sweeps
                }
        return loops, sweeps

    emit(None)
    places = Places(design, needs)
    return Kernels(design, places, *emit(places))


def _token_kernel(memory: Memory, phase: Phase) -> TokenKernel:
    out, count = memory.out, memory.out.parameter("rows")
    widest = max(sweep.shape[-1] if sweep.shape else 1 for sweep in phase.sweeps)
    height = max(1, min(_TOKEN_ROWS, BLOCK // power_of_two(widest)))
    out.line(f"token = tl.program_id(0).to(tl.int64) * {height} + tl.arange(0, {height})[:, None]")
    out.line(f"valid = token < {out.parameter('length')} * {count}")
    out.line(f"row = token % {count}")
    out.line(f"position = token // {count}")
    share, registers = Share(out, Rows(height, "row", "position", "valid"), 1, _TOKEN_WARPS), Registers()
    for sweep in phase.sweeps:
        SweepEmitter(memory, sweep, share, registers, {}).emit()
    out.statements = with_block_barriers(out.statements)
    return TokenKernel(out.finish(_TOKEN_WARPS), height)
