"""Emit a stage for one block of steps: its products, and the sweeps of their rows."""

from typing import Any

from cellfuse.backends import randomness
from cellfuse.backends.llvm import abi
from cellfuse.backends.llvm.builder import Int, Pointer, Value
from cellfuse.backends.llvm.frame import Frame, Moment
from cellfuse.backends.llvm.sweeps import SweepEmitter
from cellfuse.ir.graph import Gradient, Next
from cellfuse.ir.node import Node, Port, Role
from cellfuse.plan.buffers import Space
from cellfuse.plan.schedule import Phase, Product, Stage, Total
from cellfuse.plan.tiles import Span, has_bias

Range = tuple[Int, Int]


def emit_stage(frame: Frame, stage: Stage) -> None:
    fn = frame.fn
    frame.meet_team()
    if not stage.direction:
        for phase in stage.phases:
            _phase(frame, stage, phase, None)
        return
    _enter(frame, stage)
    frame.meet_team()
    with fn.loop(0, frame.length) as i:
        moment = frame.moment(i if stage.direction > 0 else frame.length - 1 - i)
        for phase in stage.phases:
            _phase(frame, stage, phase, moment)


def _enter(frame: Frame, stage: Stage) -> None:
    """Fetch the state of each row for its first step in the block."""
    fn, blueprint = frame.fn, frame.blueprint
    saved, record = {}, 0
    for node in blueprint.checkpointed:
        saved[node], record = record, record + node.size
    with fn.loop(0, frame.length) as i:
        moment = frame.moment(i)
        first = frame.neighbour(moment, -stage.direction).live
        low, high = frame.share((moment.live - first).at_least(0))
        with fn.loop(first + low, first + high) as row:
            index = frame.block * frame["rows"] + frame.first_row + row
            checkpoint, caller_row = frame.pointer("checkpoints") + index * record, frame.caller_row(row)
            for node in stage.carries:
                is_replay = node not in abi.carried(blueprint)
                source = checkpoint + saved[node] if is_replay else _row_of(frame, Next(node), caller_row)
                frame.fill(frame.buffer(node, moment, row)[0], 0, node.size, source)
                if node in saved and not is_replay:
                    frame.fill(checkpoint + saved[node], 0, node.size, source)


def _phase(frame: Frame, stage: Stage, phase: Phase, moment: Moment | None) -> None:
    """For the rows of one step or, without a moment, for all tokens of the block."""
    fn, count = frame.fn, frame.tokens if moment is None else moment.live
    if phase.barrier:
        frame.meet_team()
    # Every other step takes the weights backward, starting with those that are still in cache.
    is_odd = fn.value(0).ne(0) if moment is None else ((moment.time + frame["parity"]) & 1).ne(0)
    if phase.width is None:
        rows = frame.share(count)
        _pair_operands(frame, phase, moment, rows)
        for product in phase.products:
            _product(frame, product, moment, rows, (0, len(frame.blueprint.tiling.panels[product])), is_odd)
        _sweeps(frame, stage, phase, moment, rows, None)
        return
    blocks = frame.blueprint.tiling.blocks[phase]
    low, high = frame.share(len(blocks))
    if not phase.products:
        edges = fn.table([(start,) for start, _ in blocks] + [(phase.width,)])
        with fn.when(fn.value(low) < high):
            _sweeps(frame, stage, phase, moment, (0, count), (edges(low)[0], edges(high)[0]))
        return
    units = fn.table(blocks)
    _pair_operands(frame, phase, moment, (0, count))
    with fn.loop(low, high) as i:
        block = is_odd.select(low + high - 1 - i, i)
        for product in phase.products:
            first, last = fn.table(frame.blueprint.tiling.panels_of_blocks[product])(block)
            _product(frame, product, moment, (0, count), (first, last), is_odd)
        start, stop = units(block)
        _sweeps(frame, stage, phase, moment, (0, count), (start, stop))


def _pair_operands(frame: Frame, phase: Phase, moment: Moment | None, rows: Range) -> None:
    """For paired products, each worker rounds the left operands into its own space."""
    blueprint = frame.blueprint
    for product in phase.products if blueprint.precision.is_paired else ():
        with frame.fn.loop(0, product.repeats) as repeat:
            to = (
                frame.pairs
                + repeat * blueprint.tiling.pair_pitch(product)
                + blueprint.tiling.pair_offsets[product]
            )
            for operand in product.operands:
                depth, (address, stride) = (
                    operand.size // product.repeats,
                    frame.buffer(operand, moment, rows[0]),
                )
                source = address + repeat * depth, stride
                frame.library.pair_rows(frame.fn, (to, blueprint.pair_size), source, rows[1] - rows[0], depth)
                to += blueprint.precision.words(depth)


def _left(
    frame: Frame, product: Product, spans: list[Span], moment: Moment | None, row: Int, repeat: Value
) -> Any:
    """The left operand of one pass."""
    blueprint, tiling = frame.blueprint, frame.blueprint.tiling
    if blueprint.precision.is_paired:
        first = (
            frame.pairs + repeat * tiling.pair_pitch(product) + (tiling.pair_offsets[product] + spans[0].row)
        )
        return frame.spans([(first, blueprint.pair_size, sum(span.length for span in spans))])
    parts: list[tuple[Pointer, Int, Int]] = []
    for operand, start, length, _ in spans:
        address, stride = frame.buffer(operand, moment, row)
        parts.append((address + repeat * (operand.size // product.repeats) + start, stride, length))
    return frame.spans(parts)


def _product(
    frame: Frame, product: Product, moment: Moment | None, rows: Range, panels: Range, is_odd: Value
) -> None:
    fn, tiling, lanes = frame.fn, frame.blueprint.tiling, frame.library.lanes
    table, part = fn.table(tiling.panels[product]), product.parts[0]
    result, stride = frame.buffer(part, moment, rows[0])
    with fn.loop(0, product.repeats) as repeat:
        for spans in tiling.passes[product]:
            left, done = _left(frame, product, spans, moment, rows[0], repeat), spans[0].row
            with fn.loop(*panels) as i:
                vectors, column, offset = table(is_odd.select(panels[0] + panels[1] - 1 - i, i))
                weights, pitch = frame.pointer("weights") + offset, vectors * lanes
                to = result + repeat * part.shape[-1] + column, stride
                addend = to if done else (weights if has_bias(product) else fn.null(frame.real), 0)
                right = weights + pitch * (1 + done), pitch
                frame.library.product(fn, vectors, rows[1] - rows[0], left, 1, right, to, addend)


def _sweeps(
    frame: Frame,
    stage: Stage,
    phase: Phase,
    moment: Moment | None,
    rows: Range,
    units: tuple[Value, Value] | None,
) -> None:
    fn = frame.fn
    if not phase.sweeps:
        return
    if moment is None:
        with fn.loop(0, frame.length) as i:
            step = frame.moment(i)
            own = (rows[0] - step.offset).at_least(0), (rows[1] - step.offset).at_most(step.live)
            _sweeps(frame, stage, phase, step, own, units)
        return
    following = frame.neighbour(moment, stage.direction)
    buffers = dict.fromkeys(
        buffer for buffer, _ in (*Phase([], phase.sweeps).reads(), *Phase([], phase.sweeps).writes())
    )
    draws = dict.fromkeys(node.attr for sweep in phase.sweeps for node in sweep.nodes if node.op == "random")
    with fn.loop(*rows) as row:
        caller_row = frame.caller_row(row)
        addresses = {
            buffer: _address(frame, buffer, moment, following, row, caller_row) for buffer in buffers
        }
        keys = {}
        for draw in draws:
            words = frame["seed"], frame["seed"] >> 32, moment.time, caller_row * int(draw.per_row)
            low, high, time, index = (word.cast("trunc", "i32") for word in words)
            keys[draw] = randomness.keys(low, high, draw.stream, time, index)
        for sweep in phase.sweeps:
            SweepEmitter(fn, sweep, frame.real.times(frame.library.lanes), addresses, keys).emit(units)


def _address(
    frame: Frame, buffer: Any, moment: Moment, following: Moment, row: Value, caller_row: Value
) -> Pointer:
    """This row's part of anything that a sweep reads or writes."""
    blueprint = frame.blueprint
    if isinstance(buffer, Total):
        return frame.bases[Space.TOTAL] + blueprint.buffers.places[buffer].offset
    if isinstance(buffer, Next):
        is_kept = buffer.of in abi.carried(blueprint)
        leaving = _row_of(frame, buffer, caller_row) if is_kept else frame.discard
        return (row < following.live).select(frame.buffer(buffer.of, following, row)[0], leaving)
    if isinstance(buffer, Node) and buffer in blueprint.buffers.places:
        return frame.buffer(buffer, moment, row)[0]
    source = buffer.of if isinstance(buffer, Gradient) else buffer
    port = source.attr if isinstance(source, Node) else source
    role = port.role if isinstance(port, Port) else Role.TOKEN
    if role is Role.TAPE:
        return (
            frame.pointer("tape") + (moment.start + frame.first_row + row) * blueprint.tape_size + port.number
        )
    if role is Role.SHARED:
        return frame.tensor(buffer)[0]
    if role is Role.ROW:
        return _row_of(frame, buffer, caller_row)
    address, step_stride, row_stride = frame.tensor(buffer)
    packed = (moment.start + frame.first_row + row) * row_stride
    return address + frame["is_packed"].ne(0).select(
        packed, moment.time * step_stride + caller_row * row_stride
    )


def _row_of(frame: Frame, item: Any, caller_row: Value) -> Pointer:
    address, _, stride = frame.tensor(item)
    return address + caller_row * stride
