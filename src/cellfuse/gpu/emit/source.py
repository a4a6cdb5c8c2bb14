"""Writing the source of one Triton function, as statements that know which memory they touch."""

import re
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch

TYPES = {
    torch.float64: "float64",
    torch.float32: "float32",
    torch.float16: "float16",
    torch.bfloat16: "bfloat16",
    torch.int32: "int32",
    torch.int64: "int64",
}
NAME = re.compile(r"(?<![\w.])[a-z_]\w*")
_ASSIGNED = re.compile(r"^\s*(\w+) [-+*]?= ", re.MULTILINE)


class Parameter(NamedTuple):
    name: str
    points_to: torch.dtype | None  # None: an integer
    is_aligned: bool = False  # a buffer of our own


class Source(NamedTuple):
    text: str
    parameters: tuple[Parameter, ...]
    warps: int
    is_cooperative: bool = False  # its programs wait for each other, so all must run at once


class Access(NamedTuple):
    """A load or a store of some of each row's part of a buffer."""

    buffer: Hashable
    extent: tuple[int, int]
    owner: Hashable | None  # if two accesses have the same, each element is touched by one member in both
    is_store: bool
    shift: int  # 1 if it is the next step's record
    period: int | None  # after so many steps the same record is used again
    size: int  # in bytes, for one program


@dataclass(eq=False)
class Statement:
    """One line, or a block with all that is in it."""

    lines: list[str]
    accesses: list[Access] = field(default_factory=list)
    phase: Hashable = None

    @cached_property
    def defines(self) -> set[str]:
        return set(_ASSIGNED.findall("\n".join(self.lines)))

    @cached_property
    def uses(self) -> set[str]:
        return set(NAME.findall("\n".join(self.lines))) - self.defines

    @property
    def is_load(self) -> bool:
        return len(self.lines) == len(self.accesses) == 1 and not self.accesses[0].is_store


class Writer:
    def __init__(self) -> None:
        self.statements: list[Statement] = []
        self.parameters: dict[str, Parameter] = {}
        self.phase: Hashable = None  # of the statements to come
        self._depth, self._count, self._trips = 0, 0, 1
        self._known: dict[str, str] = {}

    def parameter(self, name: str, points_to: torch.dtype | None = None, is_aligned: bool = False) -> str:
        self.parameters.setdefault(name, Parameter(name, points_to, is_aligned))
        return name

    def line(self, text: str) -> None:
        if not self._depth:
            self.statements.append(Statement([], phase=self.phase))
        self.statements[-1].lines.append("    " * self._depth + text)

    def touched(self, access: Access) -> None:
        """By the last line."""
        self.statements[-1].accesses.append(access._replace(size=access.size * self._trips))

    def name(self, stem: str) -> str:
        self._count += 1
        return f"{stem}{self._count}"

    def let(self, expression: str, stem: str = "v") -> str:
        self.line(f"{(name := self.name(stem))} = {expression}")
        return name

    def once(self, expression: str, stem: str) -> str:
        """`let`, unless the same is still in scope. Its variables must not have changed since."""
        if expression not in self._known:
            self._known[expression] = self.let(expression, stem)
        return self._known[expression]

    @contextmanager
    def block(self, head: str) -> Iterator[None]:
        self.line(head + ":")
        self._depth += 1
        outer = dict(self._known)
        yield
        self._known = outer
        self._depth -= 1

    @contextmanager
    def loop(self, stop: int, step: int = 1) -> Iterator[str]:
        if stop <= step:
            yield "0"
            return
        index, trips = self.name("j"), self._trips
        self._trips *= -(-stop // step)
        with self.block(f"for {index} in range(0, {stop}, {step})"):
            yield index
        self._trips = trips

    @contextmanager
    def apart(self) -> Iterator[list[Statement]]:
        """Collect statements for the caller to place. They use none that came before."""
        outer = self.statements, self._known
        self.statements, self._known = [], {}
        yield self.statements
        self.statements, self._known = outer

    def extend(self, statements: Iterable[Statement]) -> None:
        for statement in statements:
            for line in statement.lines:
                self.line(line)

    def finish(self, warps: int, is_cooperative: bool = False) -> Source:
        parameters = tuple(self.parameters.values())
        head = ", ".join(p.name if p.points_to else f"{p.name}: tl.int64" for p in parameters)
        lines = ["    " + line for statement in self.statements for line in statement.lines]
        return Source("\n".join([f"def kernel({head}):", *lines, ""]), parameters, warps, is_cooperative)


def literal(number: float) -> str:
    return repr(number) if number - number == 0 else f'float("{number}")'


def plus(address: str, offset: int) -> str:
    return f"{address} + {offset}" if offset else address


def conjunction(*masks: str | None) -> str | None:
    """Of those that are given, if any are."""
    return " & ".join(filter(None, masks)) or None
