"""Merge the products and biases of a sum into one `matmul`, and give products operands they can read.

    (matmul(x, W) + b) + (matmul(h, R) + c)   ==>   matmul(x, W, h, R, b, c)
                           or, with `hoist`:        matmul(x, W, b, c) + matmul(h, R)

Hoisting keeps the part that needs no state apart, so that it can run for many steps at once.
"""

from functools import reduce
from operator import add

from cellfuse.ir import build, views
from cellfuse.ir.contraction import Contraction, factors, sizes_of
from cellfuse.ir.graph import Program
from cellfuse.ir.node import NESTS, Node, Op, Pointwise, Role, Window, downstream, users, walk

_PITCH = 16  # elements: a whole number of vectors on every target
_CARRIED = (Role.STATE, Role.STATE_GRAD)


def fuse_products(program: Program, hoist: bool, with_biases: bool = True) -> Program:
    """Without `with_biases`, the biases of a sum are added up apart from its products."""
    nodes = walk(program.roots)
    used_by, roots = users(nodes), set(program.roots)
    # Only products that become ready in the same stage are merged.
    after = [downstream(nodes, lambda node, role=role: node.role is role) for role in _CARRIED]  # type: ignore[misc]
    new: dict[Node, Node] = {}

    def is_inner(node: Node) -> bool:
        """Whether its only use is in a larger sum."""
        return node not in roots and len(used_by[node]) == 1 and used_by[node][0].op is Pointwise.ADD

    def merged(total: Node) -> Node | None:
        addends, stack = [], list(total.args[::-1])
        while stack:
            node = stack.pop()
            if node.op is Pointwise.ADD and is_inner(node):
                stack += node.args[::-1]
            else:
                addends.append(node)
        groups: dict[int, list[Node]] = {}
        for node in addends:
            if node.op is Op.MATMUL and is_inner(node):
                stage = 2 if node in after[1] else int(hoist and node in after[0])
                groups.setdefault(stage, []).append(new[node])
        if not groups:
            return None
        biases = [node for node in addends if _is_shared(node)]
        rest = [new[n] for n in addends if not _is_shared(n) and not (n.op is Op.MATMUL and is_inner(n))]
        products = []
        if biases and not with_biases:
            rest, biases = [*rest, reduce(add, biases)], []
        for _, group in sorted(groups.items()):
            args = tuple(arg for product in group for arg in product.args) + tuple(biases)
            products.append(Node(Op.MATMUL, args, total.shape, tuple(product.attr[0] for product in group)))
            biases = []
        return reduce(add, products + rest)

    for node in nodes:
        is_sum = node.op is Pointwise.ADD and len(node.shape) == 1 and not is_inner(node)
        new[node] = (merged(node) if is_sum else None) or build.rebuild(node, [new[a] for a in node.args])
    return program.mapped(new)


def _is_shared(node: Node) -> bool:
    return views.unwrap(node)[0].role is Role.SHARED


def materialize_operands(program: Program) -> Program:
    """Copy operands and pad results, so that products touch only whole vectors of the kernel's buffers.

    The zeros around the operands of a contraction are written out, so that no index leaves its operand.
    """

    def rule(node: Node, args: list[Node]) -> Node | None:
        if node.op in NESTS:
            args = [views.stored(arg) if arg.op is Op.CONST else arg for arg in args]
        if node.op is Op.CONTRACT:
            a, b = (factor.padded(sizes_of(node)) for factor in factors(node, args))
            return Node(
                node.op, (a.node, b.node), node.shape, Contraction(node.attr.depth, a.indices, b.indices)
            )
        if node.op is not Op.MATMUL:
            return build.rebuild(node, args)
        for i in range(0, 2 * len(node.attr), 2):
            args[i] = _readable(args[i])
        if len(node.shape) == 1:
            return Node(Op.MATMUL, tuple(args), node.shape, node.attr)
        pitch = -(-node.shape[1] // _PITCH) * _PITCH
        padded = Node(Op.MATMUL, tuple(args), (node.shape[0], pitch), node.attr)
        return views.view(padded, node.shape, Window(0, (pitch, 1)))

    program = program.mapped(build.rewrite(program.roots, rule))
    outers = tuple(o._replace(a=_readable(o.a), g=_readable(o.g)) for o in program.outers)
    return program._replace(outers=outers)


def _readable(node: Node) -> Node:
    base, window = views.unwrap(node)
    is_internal = base.role in _CARRIED if base.op is Op.INPUT else base.op is not Op.CONST
    return node if is_internal and views.is_dense(node.shape, window) else views.stored(node)
