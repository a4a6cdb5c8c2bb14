"""A thin layer over LLVM's text format: values with operators, and `with` blocks for control flow.

It writes text directly, as building `llvmlite.ir` objects would take longer than compiling them.
No fast-math flag is ever set, so one formula gives the same bits wherever it is emitted. Backward
relies on that: its replay must take the side of every threshold that forward took.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, zip_longest
from typing import Any, NamedTuple

import numpy as np

from cellfuse.cpu.llvm.statements import Allocation, Arm, Block, Control, lines


class Type(NamedTuple):
    scalar: str
    lanes: int = 0  # 0: not a vector

    @functools.cache  # noqa: B019
    def __str__(self) -> str:
        return f"<{self.lanes} x {self.scalar}>" if self.lanes else self.scalar

    @property
    def is_real(self) -> bool:
        return self.scalar in ("float", "double")

    @property
    def bits(self) -> int:
        return {"half": 16, "bfloat": 16, "float": 32, "double": 64, "ptr": 64}.get(self.scalar) or int(
            self.scalar[1:]
        )

    @property
    def alignment(self) -> int:
        """In bytes. A pointer's holds for processors of either width."""
        return 4 if self.scalar == "ptr" else self.bits // 8

    @property
    def size(self) -> int:
        """The bytes that it takes on the stack: a power of two."""
        return 1 << (max(1, self.bits * max(1, self.lanes) // 8) - 1).bit_length()

    @property
    def suffix(self) -> str:
        """As in the names of intrinsics."""
        return (f"v{self.lanes}" if self.lanes else "") + ("f" if self.is_real else "i") + str(self.bits)

    def times(self, lanes: int) -> Type:
        return Type(self.scalar, lanes)

    def of(self, scalar: str) -> Type:
        return Type(scalar, self.lanes)


I1, I8, I16, I32, I64, F32, F64, PTR, VOID = map(
    Type, ("i1", "i8", "i16", "i32", "i64", "float", "double", "ptr", "void")
)


F16, BF16 = Type("half"), Type("bfloat")  # only in memory: loads give float32, and stores round


def _binary(
    integer: str, real: str = "", flipped: bool = False, neutral: int | None = None
) -> Callable[..., Any]:
    def apply(self: Value, other: Value | float) -> Value:
        if isinstance(other, int) and other == neutral and not self.type.is_real:
            return self
        a, b = self, self.fn.value(other, self.type)
        a, b = (b, a) if flipped else (a, b)
        op = real if self.type.is_real else integer
        if op in ("udiv", "urem") and self.type == I64 and self.fn.module.is_32_bit:  # these count elements
            return apply(self.cast("trunc", "i32"), self.fn.value(other).cast("trunc", "i32")).cast(
                "zext", "i64"
            )
        return self.fn.compute(f"{op} {a}, {b.name}", self.type.of("i1") if "cmp" in op else self.type)

    return apply


class Value:
    def __init__(self, fn: Function, type: Type, name: str) -> None:
        self.fn, self.type, self.name = fn, type, name

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    __add__ = __radd__ = _binary("add", "fadd", neutral=0)
    __sub__, __rsub__ = _binary("sub", "fsub", neutral=0), _binary("sub", "fsub", True)
    __mul__ = __rmul__ = _binary("mul", "fmul", neutral=1)
    __truediv__, __rtruediv__ = _binary("", "fdiv"), _binary("", "fdiv", True)
    # Integer division and right shifts are unsigned.
    __floordiv__, __rfloordiv__, __mod__ = (
        _binary("udiv", neutral=1),
        _binary("udiv", "", True),
        _binary("urem"),
    )
    __and__, __or__, __xor__ = _binary("and"), _binary("or"), _binary("xor")
    __lshift__, __rshift__ = _binary("shl"), _binary("lshr")
    signed_shift = _binary("ashr")
    __lt__, __le__ = _binary("icmp slt", "fcmp olt"), _binary("icmp sle", "fcmp ole")
    __gt__, __ge__ = _binary("icmp sgt", "fcmp ogt"), _binary("icmp sge", "fcmp oge")
    eq, ne = _binary("icmp eq", "fcmp oeq"), _binary("icmp ne", "fcmp une")

    def __neg__(self) -> Value:
        return self.fn.emit(f"fneg {self}", self.type) if self.type.is_real else 0 - self

    def __bool__(self) -> bool:
        raise TypeError("a generated value has no truth in Python; use `Function.when` or `select`")

    def select(self, chosen: Any, other: Any) -> Any:
        like = chosen if isinstance(chosen, Value) else other if isinstance(other, Value) else None
        type = I64 if like is None else like.type
        result = self.fn.compute(
            f"select {self}, {self.fn.value(chosen, type)}, {self.fn.value(other, type)}", type
        )
        return result.pointing_to(like.element) if isinstance(like, Pointer) else result

    def at_most(self, bound: Value | float) -> Value:
        """Keeps a NaN."""
        return (self > bound).select(bound, self)

    def at_least(self, bound: Value | float) -> Value:
        return (self < bound).select(bound, self)

    def cast(self, op: str, scalar: str) -> Value:
        if self.fn.module.is_32_bit and op == "sitofp" and self.type.scalar == "i64":
            low = self.cast("trunc", "i32")
            high = ((self - low.cast("sext", "i64")) >> 32).cast("trunc", "i32")
            return high.cast(op, scalar).fma(2.0**32, low.cast(op, scalar))
        if self.fn.module.is_32_bit and op == "fptosi" and scalar == "i64":  # of an index or a small integer
            return self.at_most(2.0**31 - 128).cast(op, "i32").cast("sext", "i64")
        return self.fn.compute(f"{op} {self} to {self.type.of(scalar)}", self.type.of(scalar))

    def reinterpret(self, type: Type) -> Value:
        return self.fn.emit(f"bitcast {self} to {type}", type)

    def intrinsic(self, name: str, *others: Value | float) -> Value:
        operands = [self.fn.value(other, self.type) for other in others]
        return self.fn.call(f"llvm.{name}.{self.type.suffix}", self.type, self, *operands)

    def fma(self, factor: Value | float, addend: Value | float) -> Value:
        return self.intrinsic("fmuladd", factor, addend)

    def splat(self, lanes: int) -> Value:
        return self.fn.undefined(self.type.times(1)).with_lane(0, self).shuffle([0] * lanes)

    def shuffle(self, picks: Sequence[int], other: Value | None = None) -> Value:
        second = self.fn.undefined(self.type) if other is None else other
        return self.fn.emit(
            f"shufflevector {self}, {second}, {self.fn.vector(picks, I32)}", self.type.times(len(picks))
        )

    def lane(self, i: int | Value) -> Value:
        return self.fn.emit(f"extractelement {self}, {self.fn.value(i)}", self.type.times(0))

    def with_lane(self, i: int | Value, scalar: Value) -> Value:
        return self.fn.emit(f"insertelement {self}, {scalar}, {self.fn.value(i)}", self.type)

    def pointing_to(self, element: Type) -> Pointer:
        return Pointer(self.fn, self.name, element)


Int = Value | int


class Pointer(Value):
    def __init__(self, fn: Function, name: str, element: Type) -> None:
        super().__init__(fn, PTR, name)
        self.element = element

    def __add__(self, offset: Int) -> Pointer:  # type: ignore[override]
        if isinstance(offset, int) and offset == 0:
            return self
        return self.fn.compute(
            f"getelementptr {self.element}, {self}, {self.fn.value(offset)}", PTR
        ).pointing_to(self.element)

    def __getitem__(self, offset: Int) -> Value:
        return (self + offset).load()

    def __setitem__(self, offset: Int, value: Value | float) -> None:
        (self + offset).store(self.fn.value(value, self.number))

    @property
    def number(self) -> Type:
        """The type of what is loaded and stored."""
        return F32 if self.element in (F16, BF16) else self.element

    @property
    def exists(self) -> Value:
        return self.fn.compute(f"icmp ne {self}, null", I1)

    def load(self, lanes: int = 0, count: Int | None = None) -> Value:
        """A scalar, or a vector of which only the first `count` lanes touch memory; the rest are zero."""
        if self.element in (F16, BF16):
            bits = self.pointing_to(I16).load(lanes, count)
            if self.element == F16:
                return bits.cast("bitcast", "half").cast("fpext", "float")
            return (bits.cast("zext", "i32") << 16).cast("bitcast", "float")
        type, align = self.element.times(lanes), self.element.alignment
        if count is None or (isinstance(count, int) and count == lanes):
            return self.fn.emit(f"load {type}, {self}, align {align}", type)
        arguments = self, self.fn.value(align, I32), self.fn.first(count, lanes), self.fn.value(0, type)
        return self.fn.call(f"llvm.masked.load.{type.suffix}.p0", type, *arguments)

    def store(self, value: Value, count: Int | None = None) -> None:
        if self.element == F16:
            value = value.cast("fptrunc", "half").cast("bitcast", "i16")
        elif self.element == BF16:
            value = (round_to_bfloat(value) >> 16).cast("trunc", "i16")
        lanes, align = value.type.lanes, self.element.alignment
        if count is None or (isinstance(count, int) and count == lanes):
            self.fn.do(f"store {value}, {self}, align {align}")
        else:
            arguments = value, self, self.fn.value(align, I32), self.fn.first(count, lanes)
            self.fn.call(f"llvm.masked.store.{value.type.suffix}.p0", VOID, *arguments)

    def prefetch(self, locality: int = 3) -> None:
        """Never faults, whatever the address."""
        self.fn.call("llvm.prefetch.p0", VOID, self, *(self.fn.value(n, I32) for n in (0, locality, 1)))


def round_to_bfloat(value: Value) -> Value:
    """An integer whose upper half is the nearest bfloat16, ties to even."""
    bits = value.cast("bitcast", "i32")
    return value.ne(value).select(0x7FC00000, bits + ((bits >> 16) & 1) + 0x7FFF)


class Variable:
    def __init__(self, initial: Value) -> None:
        self._like, self._slot = initial, initial.fn.stack(initial.type, is_variable=True)
        self.value = initial

    @property
    def value(self) -> Any:
        loaded = self._like.fn.emit(f"load {self._like.type}, {self._slot}", self._like.type)
        return loaded.pointing_to(self._like.element) if isinstance(self._like, Pointer) else loaded

    @value.setter
    def value(self, new: Value) -> None:
        new.fn.do(f"store {new}, {self._slot}")


class Module:
    def __init__(
        self, has_fma: bool, has_doubles: bool = True, has_rounding: bool = True, is_32_bit: bool = False
    ) -> None:
        """LLVM would call a library for what the processor lacks, so the code does without it."""
        self.has_fma, self.has_doubles, self.has_rounding = has_fma, has_doubles, has_rounding
        self.is_32_bit = is_32_bit
        self.functions: list[Function] = []
        self.declarations: dict[str, str] = {}
        self.tables: list[str] = []

    def __str__(self) -> str:
        own = {function.name for function in self.functions}
        declared = [text for name, text in self.declarations.items() if name not in own]
        return "\n".join([*self.tables, *declared, *map(str, self.functions), ""])


class ByValue(NamedTuple):
    """A parameter that is no pointer."""

    type: Type


class Function:
    """Its `arguments` are pointers to the given types, and i64 for None. It returns its `result`, if any."""

    def __init__(self, module: Module, name: str, parameters: Sequence[Type | ByValue | None]) -> None:
        self.module, self.name = module, name
        self.arguments: list[Any] = [
            Pointer(self, f"%a{i}", own)
            if isinstance(own, Type)
            else Value(self, own.type if own else I64, f"%a{i}")
            for i, own in enumerate(parameters)
        ]
        self.result: Value | None = None
        self.body: Block = []  # while an inner block is being written, that one
        self.types: dict[str, Type] = {}  # of each value, and of what each allocation holds
        self.hides_counters = False  # see `loop`
        self._count = 0
        self._computed: dict[str, Value] = {}  # by its text, in this block and those around it
        module.functions.append(self)

    def __str__(self) -> str:
        # `jit` defines the group #0, as it depends on the system.
        attributes = '#0 alignstack(64) "prefer-vector-width"="512" "min-legal-vector-width"="512"'
        type, result = (VOID, VOID) if self.result is None else (self.result.type, self.result)
        head = f"define {type} @{self.name}({', '.join(map(str, self.arguments))}) {attributes} {{"
        return "\n".join([head, *lines(self.body), f"  ret {result}", "}"])

    def _fresh(self) -> str:
        self._count += 1
        return f"v{self._count}"

    def do(self, text: str) -> None:
        self.body.append("  " + text)

    def emit(self, text: str, type: Type, label: str = "") -> Value:
        name = f"%{label}{self._fresh()}"
        self.body.append(f"  {name} = {text}")
        self.types[name] = type
        return Value(self, type, name)

    def compute(self, text: str, type: Type, label: str = "") -> Value:
        """As `emit`, for what depends only on its operands. A scalar that is at hand is used again."""
        if type.lanes:
            return self.emit(text, type, label)
        if (known := self._computed.get(text)) is None:
            known = self._computed[text] = self.emit(text, type, label)
        return known

    def value(self, item: Value | float, type: Type = I64) -> Value:
        """`item` itself, or a constant of `type`."""
        if isinstance(item, Value):
            return item
        text = _literal(item, type)
        return Value(self, type, f"splat ({type.scalar} {text})" if type.lanes else text)

    def vector(self, items: Sequence[float], scalar: Type) -> Value:
        text = ", ".join([f"{scalar.scalar} {_literal(item, scalar)}" for item in items])
        return Value(self, scalar.times(len(items)), f"<{text}>")

    def first(self, count: Int, lanes: int) -> Value:
        """A mask of the first `count` lanes."""
        if isinstance(count, Value):
            return self.vector(range(lanes), I32) < count.at_most(lanes).cast("trunc", "i32").splat(lanes)
        return self.vector([i < count for i in range(lanes)], I1)

    def undefined(self, type: Type) -> Value:
        return Value(self, type, "poison")

    def null(self, element: Type) -> Pointer:
        return Pointer(self, "null", element)

    def variable(self, initial: Value | int) -> Variable:
        return Variable(self.value(initial))

    def stack(self, element: Type, count: int = 1, is_variable: bool = False) -> Pointer:
        name = "%" + self._fresh()
        text = f"  {name} = alloca {element}, i32 {count}"
        self.body.append(Allocation(name, text, element.size * count, is_variable))
        self.types[name] = element
        return Pointer(self, name, element)

    def table(self, rows: Sequence[Sequence[int]]) -> Callable[[Int], list[Value]]:
        """Constant rows of integers, and a way to load one."""
        name, width = f"@table{len(self.module.tables)}", len(rows[0])
        items = ", ".join(f"i64 {item}" for row in rows for item in row)
        self.module.tables.append(f"{name} = private constant [{len(rows) * width} x i64] [{items}]")
        return lambda i: [(Pointer(self, name, I64) + i * width)[column] for column in range(width)]

    def constant(self, data: bytes, element: Type) -> Pointer:
        """Read-only bytes, aligned to a cache line."""
        name, text = f"@table{len(self.module.tables)}", "\\" * bool(data) + data.hex("\\")
        self.module.tables.append(f'{name} = private constant [{len(data)} x i8] c"{text}", align 64')
        return Pointer(self, name, element)

    def call(self, name: str, result: Type, *arguments: Int) -> Value:
        values = [self.value(argument) for argument in arguments]
        self.module.declarations[name] = f"declare {result} @{name}({', '.join(str(v.type) for v in values)})"
        text = f"call {result} @{name}({', '.join(map(str, values))})"
        if result != VOID:
            return self.emit(text, result)
        self.do(text)
        return self.undefined(VOID)

    def interleave(self, writers: Sequence[Callable[[], Value]]) -> list[Value]:
        """Run independent `writers`, and let their instructions take turns unless they branch."""
        streams, results = [], []
        for write in writers:
            with self._block() as stream:
                results.append(write())
            streams.append(stream)
        takes_turns = len(streams) > 1 and not any(isinstance(own, Control) for own in chain(*streams))
        self.body += filter(None, chain(*(zip_longest(*streams) if takes_turns else streams)))
        return results

    @contextmanager
    def _block(self) -> Iterator[Block]:
        outer, self.body, count = self.body, [], len(self._computed)
        yield self.body
        self.body = outer
        while len(self._computed) > count:
            self._computed.popitem()

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        then, after = self._fresh(), self._fresh()
        with self._block() as body:
            yield
        start = f"  br {condition}, label %{then}, label %{after}"
        self.body.append(Control(start, [Arm(then, body, f"  br label %{after}")], after))

    @contextmanager
    def apart(self) -> Iterator[None]:
        """A block that `pieces.divide` makes a function of."""
        label, after = self._fresh(), self._fresh()
        with self._block() as body:
            yield
        arm = Arm(label, body, f"  br label %{after}")
        self.body.append(Control(f"  br label %{label}", [arm], after, is_apart=True))

    @contextmanager
    def repeat(self, condition: Callable[[], Value]) -> Iterator[None]:
        """The test is written both before the loop and at its end, so that a turn takes only one branch."""
        again, after = self._fresh(), self._fresh()
        start = f"  br {condition()}, label %{again}, label %{after}"
        with self._block() as body:
            yield
            end = f"  br {condition()}, label %{again}, label %{after}"
        self.body.append(Control(start, [Arm(again, body, end)], after))

    @contextmanager
    def loop(self, start: Int, stop: Int, step: Int = 1, is_tight: bool = False) -> Iterator[Value]:
        """If the function `hides_counters`, LLVM sees how the index grows only in a loop that `is_tight`.

        It then spends no time on strength reduction, which would otherwise be its slowest pass.
        """
        if (
            isinstance(start, int)
            and isinstance(stop, int)
            and isinstance(step, int)
            and 0 < stop - start <= step
        ):
            yield self.value(start)
            return
        counter = self.variable(start)
        with self.repeat(lambda: counter.value < stop):
            index = counter.value
            # `expect` returns its first operand and leaves no instruction, but hides it from the loop passes.
            yield index.intrinsic("expect", 0) if self.hides_counters and not is_tight else index
            counter.value = self.emit(f"add nsw {index}, {self.value(step).name}", I64)

    def keep_order(self) -> None:
        """LLVM moves no load or store across this. It takes no instruction."""
        self.do('fence syncscope("singlethread") seq_cst')

    def switch(self, key: Value, cases: Sequence[int]) -> Iterator[int]:
        """Yields each case while its branch is being written."""
        arms, after = [], self._fresh()
        for case in cases:
            with self._block() as body:
                yield case
            arms.append(Arm(self._fresh(), body, f"  br label %{after}"))
        targets = " ".join(f"i64 {case}, label %{arm.label}" for case, arm in zip(cases, arms))
        self.body.append(Control(f"  switch {key}, label %{after} [{targets}]", arms, after))


def _literal(number: float, type: Type) -> str:
    if not type.is_real:
        return _integer(number, type.scalar)
    if type.scalar == "float":
        with np.errstate(over="ignore"):
            number = float(np.float32(number))
    return "0x" + struct.pack(">d", number).hex().upper()


@functools.lru_cache(4096)
def _integer(number: float, scalar: str) -> str:
    half = 1 << (Type(scalar).bits - 1)
    return str((int(number) + half) % (2 * half) - half)
