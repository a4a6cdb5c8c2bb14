"""Emit a stage for one block of steps: its products, and the sweeps of their rows."""

from collections.abc import Sequence

from cellfuse.cpu.emit.frame import BlockStep, Frame
from cellfuse.cpu.emit.rows import Range, emit_sweeps
from cellfuse.cpu.llvm.builder import Int, Pointer, Value
from cellfuse.cpu.plan.narrow import HEADER_WORDS
from cellfuse.cpu.plan.tiles import Span, has_bias
from cellfuse.ir import build
from cellfuse.ir.graph import Next
from cellfuse.schedule.stages import Phase, Product, Stage

_TALL = 24  # rows that fill the tiles of a product well


def emit_stage(frame: Frame, stage: Stage) -> None:
    fn = frame.fn
    frame.team_barrier()
    if not stage.direction:
        for phase in stage.phases:
            _phase(frame, stage, phase, None)
        return
    _enter(frame, stage)
    frame.team_barrier()
    with fn.loop(0, frame.length) as i:
        moment = frame.moment(i if stage.direction > 0 else frame.length - 1 - i)
        for phase in stage.phases:
            _phase(frame, stage, phase, moment)


def _enter(frame: Frame, stage: Stage) -> None:
    """Fetch the state of each row for its first step in the block."""
    fn, plan = frame.fn, frame.plan
    saved, record = {}, 0
    for node in plan.checkpointed:
        saved[node], record = record, record + node.size
    with fn.loop(0, frame.length) as i:
        moment = frame.moment(i)
        first = frame.neighbour(moment, -stage.direction).live
        low, high = frame.share((moment.live - first).at_least(0))
        with fn.loop(first + low, first + high) as row:
            index = frame.block * frame["rows"] + frame.first_row + row
            checkpoint, caller_row = frame.pointer("checkpoints") + index * record, frame.indices(row)[0]
            for node in stage.carries:
                is_replay = node not in frame.carried
                source = checkpoint + saved[node] if is_replay else frame.row_of(Next(node), caller_row)
                frame.fill(frame.buffer(node, moment, row)[0], 0, node.size, source)
                if node in saved and not is_replay:
                    frame.fill(checkpoint + saved[node], 0, node.size, source)


def _phase(frame: Frame, stage: Stage, phase: Phase, moment: BlockStep | None) -> None:
    """For the rows of one step or, without a moment, for all tokens of the block."""
    fn, count = frame.fn, frame.tokens if moment is None else moment.live
    if phase.barrier:
        frame.team_barrier()
    # Every other step takes the weights backward, starting with those that are still in cache.
    is_odd = fn.value(0).ne(0) if moment is None else ((moment.time + frame["parity"]) & 1).ne(0)
    tiling = frame.plan.tiling
    if phase.slabs:
        emit_sweeps(frame, stage, phase, moment, (0, count), None)
        return
    if phase.width is None:
        rows = frame.share(count)
        _convert_operands(frame, phase, moment, rows)
        _unpacked_products(frame, phase, moment, rows, None, is_odd)
        for product in phase.products:
            _product(frame, phase, product, moment, rows, (0, len(tiling.panels[product])), is_odd)
        emit_sweeps(frame, stage, phase, moment, rows, None)
        return
    blocks = tiling.blocks[phase]
    low, high = frame.share(len(blocks))
    edges = fn.table([(start,) for start, _ in blocks] + [(phase.width,)])
    with fn.when(fn.value(low) < high):
        units = edges(low)[0], edges(high)[0]
        if not phase.products:
            emit_sweeps(frame, stage, phase, moment, (0, count), units)
            return
        if moment is not None:
            _prefetch_operands(frame, phase, moment)
        _convert_operands(frame, phase, moment, (0, count))
        _unpacked_products(frame, phase, moment, (0, count), units, is_odd)
        with fn.loop(low, high) as i:
            block = is_odd.select(low + high - 1 - i, i)
            for product in phase.products:
                first, last = fn.table(tiling.panels_of_blocks[product])(block)
                _product(frame, phase, product, moment, (0, count), (first, last), is_odd)
            emit_sweeps(frame, stage, phase, moment, (0, count), (edges(block)[0], edges(block + 1)[0]))


def _prefetch_operands(frame: Frame, phase: Phase, moment: BlockStep) -> None:
    """Ask at once for the cache lines that other members have written. A product would wait for each."""
    fn, line = frame.fn, 64 // frame.plan.precision.itemsize
    with fn.loop(0, moment.live) as row:
        for operand in dict.fromkeys(operand for product in phase.products for operand in product.operands):
            with fn.loop(0, operand.size, line) as i:
                (frame.buffer(operand, moment, row)[0] + i).prefetch(2)


def _convert_operands(frame: Frame, phase: Phase, moment: BlockStep | None, rows: Range) -> None:
    """For products in pairs or in int8, each worker rounds the left operands into its own space."""
    plan = frame.plan
    for operand, offset in plan.tiling.quantised[phase].items():
        depth, (address, stride) = operand.shape[-1], frame.buffer(operand, moment, rows[0])
        with frame.fn.loop(0, operand.size // depth) as repeat:
            own = frame.pairs + (repeat * plan.tiling.rows(operand, depth) + offset), plan.pair_size
            frame.library.quantise_rows(
                frame.fn, own, (address + repeat * depth, stride), rows[1] - rows[0], depth
            )
    for product in phase.products if plan.precision.is_paired else ():
        with frame.fn.loop(0, product.repeats) as repeat:
            to = frame.pairs + repeat * plan.tiling.pair_pitch(product) + plan.tiling.pair_offsets[product]
            for operand in product.operands:
                depth, (address, stride) = (
                    operand.size // product.repeats,
                    frame.buffer(operand, moment, rows[0]),
                )
                source = address + repeat * depth, stride
                frame.library.pair_rows(frame.fn, (to, plan.pair_size), source, rows[1] - rows[0], depth)
                to += plan.precision.words(depth)


def _product(
    frame: Frame,
    phase: Phase,
    product: Product,
    moment: BlockStep | None,
    rows: Range,
    panels: Range,
    is_odd: Value,
) -> None:
    fn, plan, tiling, lanes = frame.fn, frame.plan, frame.plan.tiling, frame.library.lanes
    table, part, count = fn.table(tiling.panels[product]), product.parts[0], rows[1] - rows[0]
    widths = {panel.vectors for panel in tiling.panels[product]}
    # Where each row holds a matrix, tiles run down that, unless the rows are more.
    is_by_row = fn.value(count).at_most(_TALL) <= product.repeats if product.repeats > 1 else None

    def by_call(of_repeats: Int, of_rows: Int) -> tuple[Int, Int]:
        """The one of the two that belongs to the calls, and then the one that belongs to a call's tiles."""
        if is_by_row is None:
            return of_repeats, of_rows
        return is_by_row.select(of_rows, of_repeats), is_by_row.select(of_repeats, of_rows)

    def located(address: Pointer, row_stride: Int, pitch: int) -> tuple[Pointer, Int]:
        step, stride = by_call(pitch, row_stride)
        return address + call * step, stride

    def left(spans: list[Span]) -> Sequence[Int]:
        """The left operand, as the routine for its format takes it."""
        operand, _, length, row = spans[0]
        if (offset := tiling.quantised[phase].get(operand)) is not None:
            words = tiling.rows(operand, length)
            return *located(frame.pairs + offset, plan.pair_size, words), words - HEADER_WORDS
        if plan.precision.is_paired:
            first = frame.pairs + (tiling.pair_offsets[product] + row)
            length = sum(span.length for span in spans)
            return frame.spans([(*located(first, plan.pair_size, tiling.pair_pitch(product)), length)])
        found = [located(*frame.buffer(a, moment, rows[0]), a.size // product.repeats) for a, *_ in spans]
        return frame.spans([(at + s.start, stride, s.length) for (at, stride), s in zip(found, spans)])

    def number(turn: Int) -> Value:
        return is_odd.select(panels[0] + panels[1] - 1 - turn, turn)

    def following(turn: Value, done: int, later: list[Span] | None) -> Pointer:
        """The weights that come next: of the next panel, the `later` pass, or the next block of units."""
        is_last = (turn + 1).eq(panels[1])
        turn = is_last.select(panels[0], turn + 1) if later else turn + 1
        vectors, _, offset = table(number(turn).at_least(0).at_most(len(tiling.panels[product]) - 1))
        return frame.weights + (offset + vectors * lanes * is_last.select(later[0].row if later else 0, done))

    calls, height = by_call(product.repeats, count)
    with fn.loop(
        0, frame["weights_in_place"].eq(0).select(calls, 0) if tiling.may_stay(product) else calls
    ) as call:
        result, stride = located(*frame.buffer(part, moment, rows[0]), part.shape[-1])
        passes = tiling.passes[product]
        for spans, later in zip(passes, [*passes[1:], None]):
            operand, done, is_narrow = left(spans), spans[0].row, spans[0].operand in tiling.narrow
            with fn.loop(*panels) as i:
                vectors, column, offset = table(number(i))
                weights, pitch = frame.weights + offset, vectors * lanes
                to = result + column, stride
                addend = to if done else (weights if has_bias(product) else fn.null(frame.real), 0)
                right = weights + pitch * (1 + done), pitch
                ahead = None if plan.teams_own_weights or is_narrow else following(i, done, later)
                frame.library.product(
                    fn, vectors, widths, height, operand, right, to, addend, is_narrow, ahead
                )


def _unpacked_products(
    frame: Frame, phase: Phase, moment: BlockStep | None, rows: Range, units: Range | None, is_odd: Value
) -> None:
    """In a call that reads weights in place, those that `_product` leaves out."""
    for product in filter(frame.plan.tiling.may_stay, phase.products):
        with frame.fn.when(frame["weights_in_place"].ne(0)):
            _unpacked_product(frame, product, moment, rows, units, is_odd)


def _unpacked_product(
    frame: Frame, product: Product, moment: BlockStep | None, rows: Range, units: Range | None, is_odd: Value
) -> None:
    fn, count = frame.fn, rows[1] - rows[0]
    parts = product.parts
    with fn.loop(0, product.repeats) as repeat, fn.loop(0, len(parts)) as turn:
        for number in fn.switch(is_odd.select(fn.value(len(parts) - 1) - turn, turn), range(len(parts))):
            part = parts[number]
            low, high = units or (0, part.attr[0].n)
            result, stride = frame.buffer(part, moment, rows[0])
            result += repeat * part.shape[-1]
            with fn.loop(0, count) as row:
                bias = frame.weights + frame.plan.tiling.biases[part]
                frame.fill(result + row * stride, low, high, bias)
            for operand, source, matrix in build.terms(part):
                left, left_stride = frame.buffer(operand, moment, rows[0])
                frame.library.add_unpacked_product(
                    fn,
                    is_odd,
                    (count, matrix.k, high - low),
                    (left + repeat * matrix.k, left_stride),
                    frame.tensor(source)[0] + matrix.offset + low * matrix.n_stride,
                    matrix,
                    (result + low, stride),
                )
