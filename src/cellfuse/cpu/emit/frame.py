"""What a thread knows while it runs a kernel: its arguments, its place in a team, and its buffers."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from cellfuse.cpu import abi
from cellfuse.cpu.llvm.builder import I64, PTR, Function, Int, Pointer, Type, Value
from cellfuse.cpu.plan.kernel import KernelPlan
from cellfuse.cpu.routines.library import TYPES, Library
from cellfuse.ir import views
from cellfuse.ir.graph import Target
from cellfuse.ir.node import Node
from cellfuse.schedule.buffers import LINE, Place, Space


class BlockStep(NamedTuple):
    """One step of the current block."""

    position: Value  # in the block, in the order of the forward pass
    time: Value
    live: Value  # how many rows of the group have this step; they are the first ones
    offset: Value  # the tokens of the block before it
    start: Value  # the tokens of the whole call before it
    batch: Value  # and at it


class Frame:
    def __init__(self, fn: Function, plan: KernelPlan, library: Library, arguments: Sequence[Any]) -> None:
        """The `arguments` are the words, this thread's number, and how many threads there are."""
        self.fn, self.plan, self.library, self.real = fn, plan, library, library.real
        self.words: Pointer = arguments[0]
        self.signature = abi.Signature.of(plan)
        self.word_of = functools.cache(self.signature.word_of)
        self.records = records = plan.buffers.records
        self.carried = dict.fromkeys(abi.carried(plan))

        # The runtime may give fewer threads than were asked for. Teams then shrink, and take turns.
        self.thread, self.threads = arguments[1:]
        self.is_shared = plan.variant.members > 1
        self.members: Int = self.threads.at_most(plan.variant.members) if self.is_shared else 1
        self.member: Int = self.thread % self.members if self.is_shared else 0
        self.team_slot, self.team_slots = self.thread // self.members, self.threads // self.members
        self.bounds = self.words + self.signature.bounds_at
        self._counters = self.bounds + (self["teams"] + abi.COUNTER_WORDS)
        self._goals = fn.variable(0), fn.variable(0)

        own = self.pointer("worker_space") + self.thread * self["worker_stride"]
        self.grand_totals = own
        self.bases = {Space.TOTAL: own + records[Space.TOTAL], Space.LOCAL: own + 2 * records[Space.TOTAL]}
        self.discard = self.bases[Space.LOCAL] + plan.variant.bundle * records[Space.LOCAL]
        self._notes = (own + self.signature.worker_size).pointing_to(I64)
        indices = own + (self["block_steps"] * LINE + self.signature.worker_size)
        self._indices, self.pairs = indices.pointing_to(I64), indices + self["group_rows"] * LINE

        # Set as the loops that they belong to are opened:
        self.weights = self._unless_kept(self.pointer("weights"))  # packed
        self.accumulators: Pointer
        self.first_row: Value  # of the group
        self.block: Value
        self.length: Value  # of the block
        self.tokens: Value

    def __getitem__(self, field: str) -> Value:
        return self._constant(abi.FIELDS[field], I64, field)

    def _constant(self, index: int, type: Type, name: str) -> Value:
        """An argument. It has its `name` in the IR too."""
        text = f"load {type}, {self.words + index}, align 8, !invariant.load !{{}}"
        return self.fn.compute(text, type, f"{name}.")

    def pointer(self, field: str, element: Type | None = None) -> Pointer:
        return self._constant(abi.FIELDS[field], PTR, field).pointing_to(element or self.real)

    def tensor(self, item: Node | Target) -> tuple[Pointer, Value, Value]:
        """Its address, and the strides of its steps and rows."""
        precision, (kind, number) = self.plan.precision, abi.key_of(item)
        formats = {"input": precision.inputs, "gradient": precision.inputs}.get(kind, precision.outputs)
        element = self.real if kind in ("init", "final") else TYPES[formats[number]]
        at = self.word_of((kind, number))
        address, step_stride, row_stride = (
            self._constant(at + i, I64 if i else PTR, f"{kind}{number}.{name}")
            for i, name in enumerate(abi.TENSOR_FIELDS)
        )
        return address.pointing_to(element), step_stride, row_stride

    def _unless_kept(self, own: Pointer) -> Pointer:
        kept = self.pointer("kept_weights")
        return kept.exists.select(kept, own)

    def join(self, team: Value) -> None:
        self.accumulators = self.pointer("team_space") + team * self["team_stride"]
        if self.plan.teams_own_weights:
            self.weights = self._unless_kept(self.accumulators + self.plan.sums.size)
        rows, records = self["group_rows"], self.records
        self.bases[Space.STEP] = self.accumulators + self.signature.team_size
        self.bases[Space.CARRY] = self.bases[Space.STEP] + rows * records[Space.STEP]
        self.bases[Space.BLOCK] = self.bases[Space.CARRY] + rows * (2 * records[Space.CARRY])

    def share(self, total: Int) -> tuple[Int, Int]:
        """This member's part of a range."""
        return total * self.member // self.members, total * (self.member + 1) // self.members

    def cut(self, rows: Value, part: Value, parts: Value) -> tuple[Value, Value]:
        """One of `parts` ranges of rows, which are as equal as whole bundles allow."""
        size = self.plan.variant.bundle
        bundles = (rows + (size - 1)) // size
        return part * bundles // parts * size, ((part + 1) * bundles // parts * size).at_most(rows)

    def share_among_all(self, total: Int) -> tuple[Value, Value]:
        return self.thread * total // self.threads, (self.thread + 1) * total // self.threads

    def team_barrier(self) -> None:
        if self.is_shared:
            self._goals[0].value += self.members
            self.library.barrier(
                self.fn, self._counters + (self.team_slot + 1) * abi.COUNTER_WORDS, self._goals[0].value
            )

    def full_barrier(self) -> None:
        self._goals[1].value += self.threads
        self.library.barrier(self.fn, self._counters, self._goals[1].value)

    def open_block(self, block: Value, rows: Value) -> None:
        """Note the steps of a block, for a group of `rows` rows."""
        fn, first = self.fn, block * self["block_steps"]
        self.block, self.length = block, (self["end"] - first).at_most(self["block_steps"])
        tokens, starts = fn.variable(0), self.pointer("token_starts", I64)
        with fn.loop(0, self.length) as i:
            time = self["reverse"].ne(0).select(self["steps"] - 1 - (first + i), first + i)
            batch, start = fn.variable(self["rows"]), fn.variable(time * self["rows"])
            with fn.when(starts.exists):
                start.value = starts[time]
                batch.value = starts[time + 1] - start.value
            count = (batch.value - self.first_row).at_least(0).at_most(rows)
            for column, note in enumerate((time, count, tokens.value, start.value, batch.value)):
                self._notes[i * abi.STEP_WORDS + column] = note
            tokens.value += count
        self.tokens = tokens.value
        order = self.pointer("row_order", I64)
        with fn.loop(0, rows) as row:
            rank = self.first_row + row
            caller = fn.variable(rank)
            with fn.when(order.exists):
                caller.value = order[rank]
            self._indices[row * 2] = caller.value
            self._indices[row * 2 + 1] = self["is_packed"].ne(0).select(rank, caller.value)

    def moment(self, index: Value) -> BlockStep:
        return BlockStep(
            index, *(self._notes[index * abi.STEP_WORDS + column] for column in range(abi.STEP_WORDS))
        )

    def neighbour(self, moment: BlockStep, direction: int) -> BlockStep:
        """The step before or after. Beyond the block it has no rows."""
        index = moment.position + direction
        inside = (index >= 0) & (index < self.length)
        found = self.moment(inside.select(index, moment.position))
        return found._replace(live=inside.select(found.live, 0))

    def indices(self, row: Value) -> tuple[Value, Value]:
        """Where a row of the group is in the caller's tensors of rows, and among the tokens of a step."""
        return self._indices[row * 2], self._indices[row * 2 + 1]

    def row_of(self, item: Node | Target, index: Value) -> Pointer:
        address, _, stride = self.tensor(item)
        return address + index * stride

    def place(self, node: Node) -> Place:
        """Of the first element of an inner value, or of a view of one."""
        base, window = views.unwrap(node)
        space, offset = self.plan.buffers.places[base]
        return Place(space, offset + window.offset)

    def buffer(self, node: Node, moment: BlockStep | None, row: Int) -> tuple[Pointer, int]:
        """Where a row of an inner value is, and the stride of rows. Without a moment, `row` counts tokens."""
        base, (space, offset) = views.unwrap(node)[0], self.place(node)
        if moment is not None and space is Space.BLOCK:
            row = moment.offset + row
        elif moment is not None and space is Space.CARRY and base not in self.plan.states.in_place:
            row = (moment.position & 1) * self["group_rows"] + row
        stride = 0 if space is Space.LOCAL else self.records[space]
        return self.bases[space] + row * stride + offset, stride

    def spans(self, operands: list[tuple[Pointer, Int, Int]]) -> tuple[Pointer, int]:
        """The left operand of a product, from the address, row stride and length of each part."""
        words = self.fn.stack(I64, 3 * len(operands))
        for i, (address, stride, length) in enumerate(operands):
            (words + 3 * i).store(address)
            words[3 * i + 1], words[3 * i + 2] = stride, length
        return words, len(operands)

    def fill(self, to: Pointer, start: Int, stop: Int, source: Pointer | None = None) -> None:
        """Copy a range of elements, or clear it."""
        fn, lanes = self.fn, self.library.lanes
        count = stop - start
        middle = stop - (count & (lanes - 1))
        for width, low, high in ((lanes, start, middle), (1, middle, stop)):
            if isinstance(count, int) and low == high:
                continue
            with fn.loop(low, high, width) as i:
                (to + i).store(
                    fn.value(0, to.number.times(width)) if source is None else (source + i).load(width)
                )
