"""Take rows through the sweeps of a phase: in bundles while there are enough, then one by one."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from cellfuse.cpu.emit.frame import BlockStep, Frame
from cellfuse.cpu.emit.nests import emit_nest
from cellfuse.cpu.emit.sweeps import SweepEmitter
from cellfuse.cpu.llvm.builder import Int, Pointer, Value
from cellfuse.ir import randomness
from cellfuse.ir.graph import Gradient, Next
from cellfuse.ir.node import Draw, Node, Op, Port, Role
from cellfuse.schedule.buffers import Space
from cellfuse.schedule.stages import Phase, Stage, Total

Range = tuple[Int, Int]


class _Row(NamedTuple):
    first: Value  # of its bundle, in the group
    place: int  # in the bundle
    caller: Value  # its index in the caller's tensors of rows
    token: Value  # and among one step's tokens


def emit_sweeps(
    frame: Frame,
    stage: Stage,
    phase: Phase,
    moment: BlockStep | None,
    rows: Range,
    units: tuple[Value, Value] | None,
) -> None:
    """For some rows of one step or, without a moment, for some tokens of the block."""
    fn = frame.fn
    if not phase.sweeps:
        return
    if moment is None:
        with fn.loop(0, frame.length) as i:
            step = frame.moment(i)
            own = (rows[0] - step.offset).at_least(0), (rows[1] - step.offset).at_most(step.live)
            emit_sweeps(frame, stage, phase, step, own, units)
        return
    following, alone = frame.neighbour(moment, stage.direction), Phase([], phase.sweeps)
    buffers = dict.fromkeys(buffer for buffer, _ in (*alone.reads(), *alone.writes()))
    homes: dict[Any, Any] = frame.plan.states.homes
    finders = {buffer: _finder(frame, homes.get(buffer, buffer), moment, following) for buffer in buffers}
    draws = dict.fromkeys(node.attr for sweep in phase.sweeps for node in sweep.nodes if node.op is Op.RANDOM)
    leads = _leads(frame, stage, buffers, moment)
    slabs = frame.share(phase.slabs) if phase.slabs else None
    start, stop = fn.value(rows[0]), fn.value(rows[1])
    sizes = dict.fromkeys((frame.plan.bundle(phase), 1))
    for size in sizes:
        end = start + ((stop - start).at_least(0) & -size)
        with fn.loop(start, end, size) as first:
            bundle = [_Row(first, i, *frame.indices(first + i)) for i in range(size)]
            addresses = [{buffer: find(row) for buffer, find in finders.items()} for row in bundle]
            keys = [{draw: _keys(frame, draw, moment, row) for draw in draws} for row in bundle]
            for sweep in phase.sweeps:
                if sweep.nest:
                    emit_nest(frame, sweep.nest, addresses, slabs)
                else:
                    SweepEmitter(frame, sweep, addresses, keys, leads).emit(units, slabs, size == max(sizes))
        start = end


def _keys(frame: Frame, draw: Draw, moment: BlockStep, row: _Row) -> tuple[Value, Value]:
    words = frame["seed"], frame["seed"] >> 32, moment.time, row.caller * int(draw.per_row)
    low, high, time, index = (word.cast("trunc", "i32") for word in words)
    return randomness.keys(low, high, draw.stream, time, index)


def _port(buffer: Any) -> Port:
    """Of something outside the kernel. An output varies as a token does."""
    source = buffer.of if isinstance(buffer, Gradient) else buffer
    port = source.attr if isinstance(source, Node) else source
    return port if isinstance(port, Port) else Port(Role.TOKEN, port.number)


def _leads(frame: Frame, stage: Stage, buffers: Iterable[Any], moment: BlockStep) -> dict[Any, Value]:
    """For tensors of tokens: how far ahead to prefetch, so that memory works while the products run.

    Forward looks one step on. Backward reads a whole block in its replay, so it looks one block back.
    """
    plan, leads = frame.plan, {}
    if stage.direction != (-1 if plan.is_backward else 1):
        return {}
    steps = -frame["block_steps"] if plan.is_backward else frame.fn.value(1)
    steps = frame["reverse"].ne(0).select(-steps, steps)
    for buffer in buffers:
        if isinstance(buffer, (Total, Next)) or buffer in plan.buffers.places or buffer in plan.states.homes:
            continue
        if (role := _port(buffer).role) is Role.TAPE:
            leads[buffer] = steps * moment.batch * plan.tape_size
        elif role not in (Role.ROW, Role.SHARED):
            _, step_stride, row_stride = frame.tensor(buffer)
            leads[buffer] = steps * frame["is_packed"].ne(0).select(moment.batch * row_stride, step_stride)
    return leads


def _finder(frame: Frame, buffer: Any, moment: BlockStep, following: BlockStep) -> Callable[[_Row], Pointer]:
    """A row's part of anything that a sweep reads or writes. What all rows share is worked out here."""
    plan = frame.plan

    def consecutive(base: Pointer, stride: int) -> Callable[[_Row], Pointer]:
        return lambda row: base + row.first * stride + row.place * stride

    if isinstance(buffer, Total):
        total = frame.bases[Space.TOTAL] + plan.buffers.places[buffer].offset
        return lambda _: total
    if isinstance(buffer, Next):
        staying, is_kept = (
            consecutive(*frame.buffer(buffer.of, following, 0)),
            buffer.of in frame.carried,
        )
        return lambda row: (row.first + row.place < following.live).select(
            staying(row), frame.row_of(buffer, row.caller) if is_kept else frame.discard
        )
    if isinstance(buffer, Node) and buffer in plan.buffers.places:
        base, stride = frame.buffer(buffer, moment, 0)
        if plan.buffers.places[buffer].space is Space.LOCAL:
            return lambda row: base + row.place * frame.records[Space.LOCAL]
        return consecutive(base, stride)
    role, number = _port(buffer)
    if role is Role.TAPE:
        size = plan.tape_size
        return consecutive(frame.pointer("tape") + (moment.start + frame.first_row) * size + number, size)
    if role is Role.ROW:
        return lambda row: frame.row_of(buffer, row.caller)
    address, step_stride, row_stride = frame.tensor(buffer)
    if role is Role.SHARED:
        return lambda _: address
    address += frame["is_packed"].ne(0).select(moment.start * row_stride, moment.time * step_stride)
    return lambda row: address + row.token * row_stride
