"""Move torch ops that have no rule out of the loop, to run once for the whole sequence.

e = foreign(x);  h = tanh(e + h);  y = foreign(h)

before: e = foreign(x)      loop: h = tanh(e + h)      after: y = foreign(h)
"""

from collections.abc import Collection
from typing import NamedTuple

from cellfuse.errors import Refusal
from cellfuse.ir import build
from cellfuse.ir.graph import Step
from cellfuse.ir.node import Node, Op, Role, downstream, walk


class Split(NamedTuple):
    loop: Step
    before: tuple[Node, ...]  # for each input of the loop, the node of the whole step that it stands for
    handed: tuple[Node, ...]  # likewise for each output of the loop


def split(step: Step, exact: Collection[Node]) -> Split:
    """`exact` names outputs, such as integers, that the loop's dtype might not hold."""
    nodes = walk(step.roots)
    recurrent = downstream(nodes, lambda node: node.role is Role.STATE)
    late = downstream(nodes, lambda node: node.op is Op.FOREIGN and node in recurrent)
    # A surrogate's value does not depend on its cotangent, though its gradients do.
    values = [node for node in nodes if node.op is not Op.SURROGATE]
    for node in downstream(values, lambda node: node.op is Op.COTANGENT):
        if node.op is Op.FOREIGN:
            raise Refusal(f"{node.attr.problem}, and a custom backward uses it", where=node.attr.where)
    for node in walk(step.next):
        if node in late:
            raise Refusal(
                f"{node.attr.problem}, and the state depends on its result",
                "Rewrite it with supported operations, or apply it to the inputs or outputs only.",
                node.attr.where,
            )
    handed = [node for node in step.outputs if node not in late and (node in recurrent or node not in exact)]
    handed += [
        arg for node in nodes if node in late for arg in node.args if arg in recurrent and arg not in late
    ]
    handed = list(dict.fromkeys(handed))

    roots = [*step.next, *handed]
    leaves = walk(roots, lambda node: node.op is Op.FOREIGN)
    before = [n for n in leaves if n.op is Op.FOREIGN or n.role not in (None, Role.STATE)]
    inputs = [build.port(node.role or Role.TOKEN, i, node.shape) for i, node in enumerate(before)]
    new = build.substitute(roots, dict(zip(before, inputs)))
    loop = Step(tuple(inputs), step.state, tuple(new[: len(step.next)]), tuple(new[len(step.next) :]))
    return Split(loop, tuple(before), tuple(handed))
