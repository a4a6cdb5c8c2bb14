"""Divide a long function into short ones, so that the time to compile it is linear in its length.

LLVM's schedulers, register allocator and loop passes all take more than linear time in the length of a
function. So a long block is cut between its statements, and each run of them becomes a *piece*: a function
that is called in its place.

    a = load p; b = f(a); c = g(a, b)    ==>    piece1(shared); piece2(shared)
                                                piece1: a = load p; shared[0] = a; b = f(a); shared[1] = b
                                                piece2: a = shared[0]; b = shared[1]; c = g(a, b)

What several functions use lies in one array on the stack, much as LLVM would have spilled it. Only addresses
are computed again instead. The arithmetic on numbers stays as it is, and so do the bits of every result.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from cellfuse.cpu.llvm.builder import PTR, Function, Value
from cellfuse.cpu.llvm.statements import Allocation, Arm, Block, Control, Statement, lines

LONGEST = 3000  # lines of a block that stays whole
PIECE = 750  # lines; beside so many, a call takes next to no time
_ALIGNMENT = 64  # of the shared array
_SHARED = "%shared"
_NAME = re.compile(r"%[\w.]+")
_DEFINITION = re.compile(r"^  (%[\w.]+) = ", re.M)
_ADDRESSING = re.compile(r"^  (%[\w.]+) = ((?:getelementptr|add i64|mul i64) .*)", re.M)


def divide(fn: Function) -> None:
    """Move the long blocks of a finished function, and those that are marked as apart, into new functions."""
    cutter = _Cutter(fn)
    fn.body = cutter.cut(fn.body)[0]
    shared = _SharedArray(fn, cutter.pieces)
    _Rewriter(fn, shared).rewrite()
    text = f"  {_SHARED} = alloca i8, i32 {shared.size}, align {_ALIGNMENT}"
    fn.body.insert(0, Allocation(_SHARED, text, shared.size, is_variable=False))


class _Cutter:
    def __init__(self, fn: Function) -> None:
        self._fn = fn
        self.pieces: dict[str, Function] = {}  # by the line that calls each; callees come before callers

    def cut(self, block: Block, is_apart: bool = False) -> tuple[Block, int]:
        """The block with calls in the place of what leaves it, and the number of lines that it then has."""
        shortened = [self._shortened(own) if isinstance(own, Control) else (own, 1) for own in block]
        total = sum(length for _, length in shortened)
        if total <= LONGEST:
            block = [statement for statement, _ in shortened]
            return ([self._call(block)], 1) if is_apart else (block, total)
        runs: list[Block] = []
        room = 0
        for statement, length in shortened:
            if length > room:
                runs.append([])
                room = PIECE
            runs[-1].append(statement)
            room -= length
        return [self._call(run) for run in runs], len(runs)

    def _shortened(self, control: Control) -> tuple[Statement, int]:
        bodies = [self.cut(arm.body, control.is_apart) for arm in control.arms]
        arms = [arm._replace(body=body) for arm, (body, _) in zip(control.arms, bodies)]
        return control._replace(arms=arms), 2 + sum(2 + length for _, length in bodies)

    def _call(self, body: Block) -> str:
        piece = Function(self._fn.module, f"{self._fn.name}.{len(self.pieces) + 1}", ())
        piece.arguments, piece.body = [*self._fn.arguments, Value(piece, PTR, _SHARED)], body
        line = f"  call void @{piece.name}({', '.join(map(str, piece.arguments))})"
        self.pieces[line] = piece
        return line


class _SharedArray:
    """Which names each function takes from others, and where those lie."""

    def __init__(self, fn: Function, pieces: dict[str, Function]) -> None:
        self.pieces, self.types = pieces, fn.types
        self.ranks = {name: i for i, name in enumerate(fn.types)}  # an operand is before its users
        codes = {own: lines(own.body) for own in (*pieces.values(), fn)}
        texts = {own: "\n".join(code) for own, code in codes.items()}
        self.addresses = dict(found for text in texts.values() for found in _ADDRESSING.findall(text))
        self.taken: dict[Function, set[str]] = {}
        self.taken_below: dict[Function, set[str]] = {}  # by its callees, and theirs
        for own, text in texts.items():
            self.taken[own] = self.with_operands(
                set(_NAME.findall(text)).difference(_DEFINITION.findall(text))
            )
            callees = [pieces[line] for line in codes[own] if line in pieces]
            self.taken_below[own] = set().union(*(self.taken[c] | self.taken_below[c] for c in callees))
        self.unplaced = set().union(*self.taken.values()) - self.addresses.keys()
        self.offsets: dict[str, int] = {}
        self.allocations: dict[str, Allocation] = {}  # those that lie in the array
        self._top = self.size = 0  # in bytes: of what is in use now, and at most

    def with_operands(self, names: Iterable[str]) -> set[str]:
        """The values among `names`, and all that the addresses among them are computed from."""
        found, stack = set(), list(names)
        while stack:
            if (name := stack.pop()) in self.types and name not in found:
                found.add(name)
                stack += _NAME.findall(self.addresses.get(name, ""))
        return found

    def place(self, name: str, size: int) -> None:
        alignment = min(_ALIGNMENT, size & -size)
        self.unplaced.discard(name)
        self.offsets[name] = -(-self._top // alignment) * alignment
        self._top = self.offsets[name] + size
        self.size = max(self.size, self._top)

    @contextmanager
    def scope(self) -> Iterator[None]:
        """For a block. No later one can use its values, so their room is free again."""
        top, count = self._top, len(self.offsets)
        yield
        self._top = top
        while len(self.offsets) > count:
            self.offsets.popitem()


class _Rewriter:
    """Makes one function fetch what it takes from others, and store what they take from it."""

    def __init__(self, fn: Function, shared: _SharedArray) -> None:
        self._fn, self._shared = fn, shared
        self._missing = shared.taken[fn]
        self._start: Block = []
        self._end: Block = []

    def rewrite(self) -> None:
        body: Block = []
        for statement in self._fn.body:
            names = _NAME.findall(statement if isinstance(statement, str) else "\n".join(lines([statement])))
            self._fetch(names, body)  # before the whole statement, so that its loops need not
            if isinstance(statement, Allocation) and not statement.is_variable:
                self._share(statement)  # the next piece may take an address in it
            elif _SHARED in names or not self._shared.unplaced.isdisjoint(names):
                self._add(statement, body)
            else:
                body.append(statement)
        self._fn.body = self._start + body + self._end

    def _fetch(self, names: list[str], into: Block) -> None:
        shared = self._shared
        if self._missing.isdisjoint(names):
            return
        wanted = shared.with_operands(self._missing.intersection(names)) & self._missing
        # A callee has yet to compute what has no place.
        for name in sorted(wanted - shared.unplaced, key=shared.ranks.__getitem__):
            self._missing.remove(name)
            if name in shared.addresses:
                into.append(f"  {name} = {shared.addresses[name]}")
            elif name in shared.allocations:
                self._reach(shared.allocations[name], is_new=False)
            else:
                into.append(f"  {name} = load {shared.types[name]}, ptr {self._locate(name, f'{name}.at')}")

    def _add(self, statement: Statement, into: Block) -> None:
        shared = self._shared
        if isinstance(statement, Control):
            into.append(statement._replace(arms=[self._arm(arm) for arm in statement.arms]))
        elif isinstance(statement, Allocation) and statement.name in shared.unplaced:
            self._share(statement)
        elif isinstance(statement, Allocation):
            into.append(statement)
        elif statement in shared.pieces:
            into.append(statement)
            _Rewriter(shared.pieces[statement], shared).rewrite()
        elif (name := statement[2 : statement.find(" = ")]) in shared.unplaced:
            shared.place(name, shared.types[name].size)
            into += statement, f"  store {shared.types[name]} {name}, ptr {self._locate(name, f'{name}.at')}"
        else:
            into.append(statement)

    def _arm(self, arm: Arm) -> Arm:
        body: Block = []
        with self._shared.scope():
            for statement in arm.body:
                self._add(statement, body)
            self._fetch(_NAME.findall(arm.end), body)  # a piece may have computed the condition
        return arm._replace(body=body)

    def _locate(self, name: str, address: str) -> str:
        self._start.append(f"  {address} = getelementptr i8, ptr {_SHARED}, i64 {self._shared.offsets[name]}")
        return address

    def _share(self, allocation: Allocation) -> None:
        self._shared.place(allocation.name, allocation.size)
        self._shared.allocations[allocation.name] = allocation
        self._reach(allocation, is_new=True)

    def _reach(self, allocation: Allocation, is_new: bool) -> None:
        """A variable gets a copy that can live in a register, unless a callee would miss its changes."""
        name = allocation.name
        if not allocation.is_variable or name in self._shared.taken_below[self._fn]:
            self._locate(name, name)
            return
        home, type = self._locate(name, f"{name}.at"), self._shared.types[name]
        self._start.append(allocation)
        if not is_new:
            self._start += f"  {name}.old = load {type}, ptr {home}", f"  store {type} {name}.old, ptr {name}"
        self._end += f"  {name}.new = load {type}, ptr {name}", f"  store {type} {name}.new, ptr {home}"
