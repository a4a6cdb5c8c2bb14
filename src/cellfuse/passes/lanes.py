"""Take several narrow rows as one, with a row in each lane of the vectors.

    h[4] = tanh(x[4] + sum(m[4, 4] * h))    ==>    h[4, 16] = tanh(x[4, 16] + sum(m[4, 4, 16] * h))

Every value of a row gets a last axis. Tokens lie in memory row after row, so the graph transposes them. The
caller transposes the state and the inputs of rows.
"""

import math

from cellfuse.ir import build, contraction, views
from cellfuse.ir.contraction import Factor
from cellfuse.ir.graph import Step
from cellfuse.ir.node import REDUCTIONS, Node, Op, Role, Window, walk

_WIDE = 16  # elements


def occupancy(step: Step, lanes: int) -> float:
    """The share of the lanes that is in use while vectors run along the last axis of each value.

    A wide token counts as a full vector for each element, as that is what transposing it would cost.
    """
    tokens = [node for node in step.inputs if node.role is Role.TOKEN]
    used = room = sum(node.size * lanes for node in (*tokens, *step.outputs) if node.size > _WIDE)
    for node in walk(step.roots):
        if node.args and node.op is not Op.VIEW:
            shape = (node.args[0].shape if node.op in REDUCTIONS else node.shape) or (1,)
            depth = (
                node.attr.depth
                if node.op is Op.CONTRACT
                else [node.attr[0].k]
                if node.op is Op.MATMUL
                else []
            )
            lines = math.prod(shape[:-1]) * math.prod(depth)
            used, room = used + lines * shape[-1], room + lines * -(-shape[-1] // lanes) * lanes
    return used / room if room else 1.0


def rows_in_lanes(step: Step, count: int, is_masked: bool) -> Step:
    """A step for `count` rows at once.

    If it `is_masked`, a new last input says which of them have the step. The others stand still, give zeros,
    and add to no gradient, whatever they compute.
    """
    live = build.port(Role.TOKEN, len(step.inputs), (count,))
    wide: dict[Node, Node] = {}  # the values that differ between rows

    def masked(node: Node) -> Node:
        return build.where(live, node, 0) if is_masked else node

    def lifted(node: Node) -> Node:
        if node in wide:
            return wide[node]
        spread = views.expand(views.reshape(node, (*node.shape, 1)), (*node.shape, count))
        return spread if node.op is Op.CONST else masked(spread)

    def with_lanes(factor: Factor, rank: int, loops: int, is_shielded: bool) -> Factor:
        node, indices = factor.renumbered({loop: loop + (loop >= rank) for loop in range(loops)})
        if node not in wide:
            return Factor(node, indices)
        return Factor.of(masked(wide[node]) if is_shielded else wide[node], *indices, rank)

    def widened(node: Node) -> Node:
        shape = (*node.shape, count)
        if node.op is Op.INPUT:
            return masked(_entered(node, count))
        if node.op in (Op.RANDOM, Op.COTANGENT):
            return Node(node.op, (), shape, node.attr)
        if node.op is Op.VIEW:
            return views.view(lifted(node.args[0]), shape, _spread(node.attr, count))
        if node.op is Op.ASSEMBLE:
            return views.assemble(shape, [(lifted(p), _spread(w, count)) for p, w in views.pieces(node)])
        if node.op is Op.MATMUL:
            (operand, _), (matrix,) = node.args, node.attr
            lines = views.reshape(masked(lifted(operand)), (operand.size // matrix.k, matrix.k, count))
            weights = Factor.of(views.view(node.args[1], (matrix.k, matrix.n), matrix.window), 3, 1)
            sizes = (lines.shape[0], matrix.n, count)
            return masked(
                views.reshape(
                    contraction.contract(weights, Factor.of(lines, 0, 3, 2), sizes, (matrix.k,)), shape
                )
            )
        if node.op is Op.CONTRACT:
            # The gradient of a shared operand sums over the lanes.
            is_shared, loops = not all(arg in wide for arg in node.args), len(contraction.sizes_of(node))
            a, b = (
                with_lanes(factor, len(node.shape), loops, is_shared) for factor in contraction.factors(node)
            )
            total = contraction.contract(a, b, shape, node.attr.depth)
            return masked(total) if is_shared else total
        if node.op is Op.GATHER:
            source, index = node.args
            if source not in wide:
                return masked(Node(node.op, (source, lifted(index)), shape, node.attr))
            return Node(node.op, (wide[source], lifted(index)), shape, (*node.attr, len(node.shape)))
        args = [*map(lifted, node.args)]
        if node.op is Op.SCATTER:
            return Node(node.op, tuple(args), shape, (*node.attr, len(node.args[0].shape)))
        if node.op is Op.SURROGATE:
            return Node(node.op, tuple(args), shape, widened(node.attr))
        return (
            build.pointwise(node.op, *args)
            if node.is_pointwise
            else Node(node.op, tuple(args), shape, node.attr)
        )

    for node in walk((*step.inputs, *step.state, *step.roots)):
        is_source = node.role not in (None, Role.SHARED) or (node.op is Op.RANDOM and node.attr.per_row)
        if (
            is_source
            or node.op is Op.COTANGENT
            or node.op is Op.SURROGATE
            or not wide.keys().isdisjoint(node.args)
        ):
            wide[node] = widened(node)
    state, following = [_entered(node, count) for node in step.state], [*map(lifted, step.next)]
    if is_masked:
        following = [build.where(live, new, old) for new, old in zip(following, state)]
    outputs = [views.permute(masked(lifted(y)), (len(y.shape), *range(len(y.shape)))) for y in step.outputs]
    inputs = [views.unwrap(_port(node, count))[0] if node in wide else node for node in step.inputs]
    return Step((*inputs, *[live] * is_masked), tuple(state), tuple(following), tuple(outputs))


def _port(node: Node, count: int) -> Node:
    return build.port(*node.attr, (count, *node.shape) if node.role is Role.TOKEN else (*node.shape, count))  # type: ignore[call-arg]


def _entered(node: Node, count: int) -> Node:
    if node.role is not Role.TOKEN or not node.shape:
        return _port(node, count)
    return views.stored(views.permute(_port(node, count), (*range(1, 1 + len(node.shape)), 0)))


def _spread(window: Window, count: int) -> Window:
    return Window(window.offset * count, (*(stride * count for stride in window.strides), 1))
