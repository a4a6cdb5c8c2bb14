"""Nodes: the values of one row at one step.

The batch axis and time are not part of a node; `shape` is what a single row holds. Every value is
a real number in the step's one dtype, and a truth value is 0 or 1. Only views and constants have
axes of size 1. Equal nodes are one object, so common subexpressions are shared from the start.
"""

from __future__ import annotations

import enum
import math
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any, ClassVar, NamedTuple

Shape = tuple[int, ...]


class Op(enum.StrEnum):
    """The structural ops, with what their nodes hold. `cellfuse.ir.ops` defines every op."""

    INPUT = "input"  # attr = Port
    CONST = "const"  # attr = the number, as `float.hex`
    RANDOM = "random"  # attr = Draw; uniform in [0, 1)
    IOTA = "iota"  # 0, 1, 2, ... along its one axis
    VIEW = "view"  # args = (base,), attr = Window on the base; the base is never a view; it may not overlap
    ASSEMBLE = "assemble"  # args = pieces, attr = their disjoint Windows on the result; zero elsewhere
    SUM = "sum"  # args = (x,), attr = the axis that goes
    MAX = "max"  # likewise
    CUMSUM = "cumsum"  # args = (x,), attr = axis
    # The sum of all a @ w and all biases.
    MATMUL = "matmul"  # args = (a1, w1, a2, w2, ..., biases...), attr = one Matrix for each w
    CONTRACT = "contract"  # args = (a, b), attr = Contraction; any other product, and convolutions
    GATHER = "gather"  # args = (source, index), attr = the result's axes that the source's later ones are
    SCATTER = "scatter"  # args = (values, index), attr likewise; it adds to where a gather would read
    # It equals `value`, but x's gradient is g, an expression of the cotangent.
    SURROGATE = "surrogate"  # args = (value, x1, g1, x2, g2, ...), attr = a COTANGENT node
    COTANGENT = "cotangent"  # attr = a number that tells it from others; -1 unless a user's Function has it
    FOREIGN = "foreign"  # attr = a torch op with no rule; it must end up outside the loop


class Pointwise(enum.StrEnum):
    """The pointwise ops that some pass looks for. Any other is just its name in the table of ops."""

    ADD, SUB, MUL, DIV, NEG, WHERE, DETACH = "add", "sub", "mul", "div", "neg", "where", "detach"
    COPY = "copy"  # gives a view storage of its own
    RECOMPUTED = "recomputed"  # marks a value that is never saved
    SINGLE = "single"  # rounds to float32


REDUCTIONS = (Op.SUM, Op.MAX)
NESTS = (Op.CONTRACT, Op.GATHER, Op.SCATTER)  # each is a loop nest of its own, from memory to memory
_MEMBERS: dict[str, str] = {op: op for op in (*Op, *Pointwise)}  # so that `is` holds for an op given by name


class Role(enum.Enum):
    """What an input varies with."""

    TOKEN = "x"  # step and row
    ROW = "row"
    SHARED = "shared"
    STATE = "state"
    # Only in backward graphs:
    TAPE = "tape"  # saved by forward; the index is its offset in a token's record
    OUTPUT_GRAD = "dy"
    STATE_GRAD = "dstate"

    __hash__ = object.__hash__  # an enum's own is written in Python, and every call looks roles up


class Port(NamedTuple):
    role: Role
    number: int

    def __repr__(self) -> str:
        return f"{self.role.value}{self.number}"


class Window(NamedTuple):
    """Strided positions in a contiguous value."""

    offset: int
    strides: Shape


class Matrix(NamedTuple):
    """A [k, n] window on a shared input, used as the right side of a product."""

    offset: int
    k: int
    n: int
    k_stride: int
    n_stride: int

    @property
    def window(self) -> Window:
        return Window(self.offset, (self.k_stride, self.n_stride))

    def transposed(self) -> Matrix:
        return Matrix(self.offset, self.n, self.k, self.n_stride, self.k_stride)


class Draw(NamedTuple):
    """Which random op of the step this is, and whether each row gets values of its own."""

    stream: int
    per_row: bool


def _operator(op: str, flipped: bool = False) -> Callable[[Node, Node | float], Node]:
    return lambda a, b: Node.pointwise(op, b, a) if flipped else Node.pointwise(op, a, b)


class Node:
    """Build nodes through `cellfuse.ir.build` and `cellfuse.ir.views`, which keep them in normal form."""

    __slots__ = ("__weakref__", "args", "attr", "op", "shape", "size")
    _known: ClassVar[weakref.WeakValueDictionary[Hashable, Node]] = weakref.WeakValueDictionary()
    _lock = threading.Lock()
    pointwise: ClassVar[Callable[..., Node]]  # behind the operators; `cellfuse.ir.build` supplies it

    op: str
    args: tuple[Node, ...]
    shape: Shape
    attr: Any
    size: int

    def __new__(cls, op: str, args: tuple[Node, ...], shape: Shape, attr: Hashable = None) -> Node:
        key = (_MEMBERS.get(op, op), args, shape, attr)
        with cls._lock:
            node = cls._known.get(key)
            if node is None:
                node = cls._known[key] = super().__new__(cls)
                for name, value in zip(("op", "args", "shape", "attr", "size"), (*key, math.prod(shape))):
                    object.__setattr__(node, name, value)
        return node

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("nodes are immutable")

    def __repr__(self) -> str:
        return f"<{self.attr if self.role else self.op} {list(self.shape)}>"

    @property
    def is_pointwise(self) -> bool:
        return not isinstance(self.op, Op)

    @property
    def role(self) -> Role | None:
        return self.attr.role if self.op is Op.INPUT else None

    @property
    def number(self) -> float | None:
        """The value of a constant."""
        return float.fromhex(self.attr) if self.op is Op.CONST else None

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", True)
    __le__, __ge__ = _operator("le"), _operator("le", True)

    def __neg__(self) -> Node:
        return Node.pointwise("neg", self)


def walk(roots: Iterable[Node], stop: Callable[[Node], bool] | None = None) -> list[Node]:
    """Everything that `roots` depend on, operands first. Nodes that meet `stop` are taken as leaves."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            if stop is None or not stop(node):
                stack += [(arg, False) for arg in reversed(node.args)]
    return order


def reachable(starts: Iterable[Node], neighbours: Callable[[Node], Iterable[Node]]) -> set[Node]:
    """`starts`, their neighbours, and so on. Unlike the operands of nodes, neighbours may form circles."""
    found, stack = set(), list(starts)
    while stack:
        if (node := stack.pop()) not in found:
            found.add(node)
            stack += neighbours(node)
    return found


def downstream(nodes: list[Node], is_source: Callable[[Node], bool]) -> set[Node]:
    """The sources among `nodes`, which are in `walk` order, and all that depend on one."""
    found: set[Node] = set()
    for node in nodes:
        if is_source(node) or not found.isdisjoint(node.args):
            found.add(node)
    return found


def users(nodes: list[Node]) -> dict[Node, list[Node]]:
    """For each node, those that take it as an operand, once for each use."""
    result: dict[Node, list[Node]] = {node: [] for node in nodes}
    for node in nodes:
        for arg in node.args:
            if arg in result:
                result[arg].append(node)
    return result
