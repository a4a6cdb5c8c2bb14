"""The checker. Generated code trusts these facts instead of testing its addresses."""

from collections.abc import Sequence

from cellfuse.ir import views
from cellfuse.ir.build import biases, terms
from cellfuse.ir.node import POINTWISE, REDUCTIONS, Node, Role, Shape, Window, walk


def check(roots: Sequence[Node]) -> None:
    """Raise if a pass has built a graph that breaks the grammar in `cellfuse.ir.node`."""
    for node in walk(roots):
        if not _is_well_formed(node):
            raise AssertionError(f"cellfuse built a malformed node: {node} of {node.args}, {node.attr}")


def _fits(shape: Shape, window: Window, size: int) -> bool:
    low, high = views.extent(shape, window)
    return len(window.strides) == len(shape) and low >= 0 and high <= size


def _is_well_formed(node: Node) -> bool:
    op, args, shape = node.op, node.args, node.shape
    if node.size == 0 or (1 in shape and op not in ("view", "const")):
        return False
    if op in POINTWISE:
        return len(args) == POINTWISE[op] and all(arg.shape == shape for arg in args)
    if op == "view":
        return args[0].op not in ("view", "const") and _fits(shape, node.attr, args[0].size)
    if op == "assemble":
        return all(
            _fits(piece.shape, window, node.size) for piece, window in zip(args, node.attr, strict=True)
        )
    if op in REDUCTIONS:
        return args[0].shape[: node.attr] + args[0].shape[node.attr + 1 :] == shape
    if op == "cumsum":
        return args[0].shape == shape and 0 <= node.attr < len(shape)
    if op == "matmul":
        return all(bias.shape == (node.attr[0].n,) for bias in biases(node)) and all(
            weights.role is Role.SHARED
            and _fits((m.k, m.n), Window(m.offset, (m.k_stride, m.n_stride)), weights.size)
            and a.size * shape[-1] == node.size * m.k
            and m.n == node.attr[0].n <= shape[-1]
            for a, weights, m in terms(node)
        )
    if op == "surrogate":
        return args[0].shape == shape and all(x.shape == g.shape for x, g in zip(args[1::2], args[2::2]))
    return op in ("input", "const", "random", "cotangent", "foreign")
