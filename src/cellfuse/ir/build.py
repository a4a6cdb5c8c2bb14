"""Constructors that compute. They broadcast, and apply only rewrites that keep NaN and infinity."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from cellfuse.ir import views
from cellfuse.ir.node import REDUCTIONS, Draw, Matrix, Node, Op, Pointwise, Port, Role, walk
from cellfuse.ir.views import expand, reshape, squeeze, squeezed, unwrap

Operand = Node | float
_IDENTITIES: dict[str, int] = {Pointwise.ADD: 0, Pointwise.SUB: 0, Pointwise.MUL: 1, Pointwise.DIV: 1}


def const(value: float, shape: Sequence[int] = ()) -> Node:
    return Node(Op.CONST, (), tuple(shape), float(value).hex())


def port(role: Role, number: int, shape: Sequence[int]) -> Node:
    return reshape(Node(Op.INPUT, (), squeezed(shape), Port(role, number)), shape)


def uniform(draw: Draw, shape: Sequence[int]) -> Node:
    return reshape(Node(Op.RANDOM, (), squeezed(shape), draw), shape)


def iota(size: int, axis: int = 0, rank: int = 1) -> Node:
    """0 to `size` - 1 along one of `rank` axes. The others have size 1."""
    shape = [size if i == axis % rank else 1 for i in range(rank)]
    return reshape(Node(Op.IOTA, (), (size,)), shape) if size > 1 else const(0, shape)


def pointwise(op: str, *operands: Operand) -> Node:
    nodes = [x if isinstance(x, Node) else const(x) for x in operands]
    shapes = {node.shape for node in nodes} - {()}
    shape = shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)
    nodes = [expand(node, shape) for node in nodes]
    if (simpler := _simplify(op, nodes)) is not None:
        return simpler
    # An axis along which no operand changes is computed once, then broadcast.
    for axis, size in enumerate(shape):
        if size > 1 and all(node.op is Op.CONST or unwrap(node)[1].strides[axis] == 0 for node in nodes):
            nodes = [views.narrow(node, axis, 0, 1) for node in nodes]
    small = nodes[0].shape
    return expand(reshape(Node(op, tuple(map(squeeze, nodes)), squeezed(small)), small), shape)


Node.pointwise = staticmethod(pointwise)


def _simplify(op: str, nodes: list[Node]) -> Node | None:
    first, last = nodes[0], nodes[-1]
    if last.number is not None and last.number == _IDENTITIES.get(op):
        return first
    if op in (Pointwise.ADD, Pointwise.MUL) and first.number == _IDENTITIES[op]:
        return last
    if op == Pointwise.NEG and first.number is not None:
        return const(-first.number, first.shape)
    if op == Pointwise.NEG and first.op is Pointwise.NEG:
        return first.args[0]
    if op == Pointwise.DETACH and first.op in (Op.CONST, Pointwise.DETACH):
        return first
    if op == Pointwise.WHERE and first.number is not None:
        return nodes[1] if first.number else last
    return None


def where(condition: Node, chosen: Operand, other: Operand) -> Node:
    return pointwise("where", condition, chosen, other)


def reduce(op: str, node: Node, axes: Iterable[int]) -> Node:
    """Sum or maximum. The reduced axes stay, with size 1."""
    for axis in sorted(axes):
        if node.shape[axis] > 1:
            shape = (*node.shape[:axis], 1, *node.shape[axis + 1 :])
            node = reshape(Node(op, (squeeze(node),), squeezed(shape), len(squeezed(shape[:axis]))), shape)
    return node


def cumsum(node: Node, axis: int) -> Node:
    if node.shape[axis] == 1:
        return node
    core = squeeze(node)
    return reshape(Node(Op.CUMSUM, (core,), core.shape, len(squeezed(node.shape[:axis]))), node.shape)


def matmul(a: Node, weights: Node, matrix: Matrix) -> Node:
    """[M, k] @ [k, n] -> [M, n], where the right side lies in the shared input `weights`."""
    rows = a.size // matrix.k
    if matrix.n == 1:  # a register tile would fill one lane
        column = views.view(weights, (matrix.k,), views.Window(matrix.offset, (matrix.k_stride,)))
        return reduce(Op.SUM, reshape(a, (rows, matrix.k)) * column, [1])
    operand, shape = reshape(a, squeezed((rows, matrix.k))), (rows, matrix.n)
    return reshape(Node(Op.MATMUL, (operand, weights), squeezed(shape), (matrix,)), shape)


def terms(product: Node) -> list[tuple[Node, Node, Matrix]]:
    """The (operand, weights, matrix) triples of a `matmul`."""
    return list(zip(product.args[::2], product.args[1::2], product.attr))


def biases(product: Node) -> tuple[Node, ...]:
    return product.args[2 * len(product.attr) :]


def surrogate(value: Node, cotangent: Node, gradients: Sequence[tuple[Node, Node]]) -> Node:
    """`value`, with the gradient of each (input, gradient) pair given as an expression of `cotangent`."""
    core = squeeze(value)
    pairs = tuple(squeeze(node) for pair in gradients for node in pair)
    return reshape(Node(Op.SURROGATE, (core, *pairs), core.shape, squeeze(cotangent)), value.shape)


def cotangent(number: int, shape: Sequence[int]) -> Node:
    return reshape(Node(Op.COTANGENT, (), squeezed(shape), number), shape)


def rebuild(node: Node, args: Sequence[Node]) -> Node:
    """`node` over other operands of the same shapes, in normal form again."""
    if tuple(args) == node.args:
        return node
    if node.op is Pointwise.COPY:
        return views.stored(args[0])
    if node.is_pointwise:
        return pointwise(node.op, *args)
    if node.op is Op.VIEW:
        return views.view(args[0], node.shape, node.attr)
    if node.op is Op.ASSEMBLE:
        return views.assemble(node.shape, list(zip(args, node.attr)))
    if node.op in REDUCTIONS:
        return squeeze(reduce(node.op, args[0], [node.attr]))
    return Node(node.op, tuple(args), node.shape, node.attr)


def rewrite(roots: Sequence[Node], rule: Callable[[Node, list[Node]], Node | None]) -> dict[Node, Node]:
    """Rebuild a graph from its leaves. `rule(old node, new operands)` may give a node's replacement."""
    new: dict[Node, Node] = {}
    for node in walk(roots):
        args = [new[arg] for arg in node.args]
        new[node] = rule(node, args) or rebuild(node, args)
    return new


def substitute(roots: Sequence[Node], replacements: Mapping[Node, Node]) -> list[Node]:
    new = rewrite(roots, lambda node, _: replacements.get(node))
    return [new[root] for root in roots]
