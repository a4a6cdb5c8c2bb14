"""Emit a whole kernel: the function that every thread runs.

pack the weights, set up the state
for each group of the team's rows, for each block of steps:
    the stages; then the block's part of the weight gradients
write the weight gradients
"""

from cellfuse.cpu.emit import gradients, weights
from cellfuse.cpu.emit.frame import Frame
from cellfuse.cpu.emit.stages import emit_stage
from cellfuse.cpu.llvm import pieces
from cellfuse.cpu.llvm.builder import I64, Function, Module, Value
from cellfuse.cpu.llvm.float_mode import float_mode
from cellfuse.cpu.llvm.target import Target
from cellfuse.cpu.plan.kernel import KernelPlan
from cellfuse.cpu.routines.library import Library
from cellfuse.ir.graph import Next

ENTRY = "kernel"


def emit(plan: KernelPlan, target: Target) -> Module:
    module = Module(target.has_fma)
    fn = Function(module, ENTRY, (I64, None, None))  # the words, this thread's number, and how many there are
    fn.hides_counters = target.is_x86  # whose addresses scale an index for nothing
    with float_mode(fn, target):
        frame = Frame(fn, plan, Library(target, plan.precision), fn.arguments)
        with fn.when(frame["is_first"].ne(0)):
            if not plan.teams_own_weights:
                with fn.when(frame["are_packed"].eq(0)):
                    weights.pack(frame, frame.thread, frame.threads)
            _set_up_state(frame)
            if plan.is_backward:
                gradients.clear_totals(frame)
            frame.full_barrier()
        with (
            fn.when(frame.team_slot < frame.team_slots),
            fn.loop(frame.team_slot, frame["teams"], frame.team_slots) as team,
        ):
            frame.join(team)
            if plan.teams_own_weights:
                is_packer = frame["are_packed"].eq(0) & (frame["kept_weights"].eq(0) | team.eq(0))
                with fn.when(frame["is_first"].ne(0) & is_packer):
                    weights.pack(frame, frame.member, frame.members)
            first, rows = frame.bounds[team], frame.bounds[team + 1] - frame.bounds[team]
            groups = ((rows + frame["group_rows"] - 1) // frame["group_rows"]).at_least(1)
            with fn.loop(0, groups) as group:
                low, high = frame.cut(rows, group, groups)
                frame.first_row = first + low
                opens = frame["is_first"].ne(0) & group.eq(0)
                _run_group(frame, high - low, opens, frame["is_last"].ne(0) & group.eq(groups - 1))
        if plan.is_backward:
            with fn.when(frame["is_last"].ne(0)):
                frame.full_barrier()
                gradients.write(frame)
    pieces.divide(fn)
    return module


def _run_group(frame: Frame, rows: Value, opens: Value, closes: Value) -> None:
    """`opens` and `closes` say whether this is the first or the last that its team does in the call."""
    fn, size, is_backward = frame.fn, frame["block_steps"], frame.plan.is_backward
    first, last = frame["begin"] // size, (frame["end"] + size - 1) // size
    with fn.loop(first, last) as i:
        frame.open_block(first + last - 1 - i if is_backward else i, rows)
        with fn.when(frame.tokens > 0):
            for stage in frame.plan.schedule.stages:
                with fn.apart():
                    emit_stage(frame, stage)
        if is_backward:
            ends = opens & i.eq(first), closes & i.eq(last - 1)
            with fn.when((frame.tokens > 0) | ends[0] | ends[1]), fn.apart():
                gradients.accumulate(frame, *ends)


def _set_up_state(frame: Frame) -> None:
    """The final state starts as a copy of the first, or as zeros if that is null."""
    fn = frame.fn
    with fn.loop(*frame.share_among_all(frame["rows"])) as row:
        for node in frame.carried:
            (init, _, init_stride), (final, _, stride) = frame.tensor(node), frame.tensor(Next(node))
            with fn.when(init.exists):
                frame.fill(final + row * stride, 0, node.size, init + row * init_stride)
            with fn.when(init.exists ^ 1):
                frame.fill(final + row * stride, 0, node.size)
