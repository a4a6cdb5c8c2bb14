"""Reverse-mode differentiation of a step.

    next(h) = y = tanh(matmul(h, W))    ==>    dz = (dy + dstate) * (1 - y * y)
                                               next(dstate) = matmul(dz, W')
                                               d(W) += h' @ dz

The result still refers to forward values such as `y`; `cellfuse.passes.tape` decides how it gets them.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import reduce
from operator import add

import numpy as np

from cellfuse.ir import build, views
from cellfuse.ir.graph import Gradient, Next, Outer, Program, Step, Store
from cellfuse.ir.node import Node, Role, Shape, Window, reachable, walk
from cellfuse.ir.ops import OPS


def _differentiable_operands(node: Node) -> tuple[Node, ...]:
    definition = OPS[node.op]
    return node.args[definition.differentiable] if definition.derivative else ()


def active(step: Step, wanted: Iterable[Node]) -> set[Node]:
    """The varied nodes: at some step they depend differentiably on the inputs and states in `wanted`."""
    dependents: dict[Node, list[Node]] = defaultdict(list)
    for node in walk(step.roots):
        for operand in _differentiable_operands(node):
            dependents[operand].append(node)
    for state, new in zip(step.state, step.next):
        dependents[new].append(state)
    return reachable(wanted, dependents.__getitem__)


def live_states(
    step: Step, varied: set[Node], outputs: Iterable[int], states: Iterable[int]
) -> tuple[int, ...]:
    """The states that have a gradient at some step, given the outputs and final states that have one."""
    updates, given = dict(zip(step.state, step.next)), set(states)

    def sources(node: Node) -> tuple[Node, ...]:
        if node not in varied:
            return ()
        return (updates[node],) if node in updates else _differentiable_operands(node)

    found = reachable([*(step.outputs[i] for i in outputs), *(step.next[i] for i in given)], sources) & varied
    return tuple(i for i, state in enumerate(step.state) if i in given or state in found)


def differentiate(
    step: Step, varied: set[Node], outputs: Collection[int], states: Collection[int]
) -> Program:
    """The gradients of the `varied` inputs, from those of `outputs` and of the `live_states`."""
    adjoints = _Adjoints(varied)
    for i in outputs:
        adjoints.add(step.outputs[i], build.port(Role.OUTPUT_GRAD, i, step.outputs[i].shape))
    carried = {step.state[i]: build.port(Role.STATE_GRAD, i, step.state[i].shape) for i in states}
    for i in states:
        adjoints.add(step.next[i], carried[step.state[i]])
    for node in reversed(walk(step.roots)):
        if (derivative := OPS[node.op].derivative) and (g := adjoints.total(node)) is not None:
            for operand, gradient in zip(_differentiable_operands(node), derivative(g, node, *node.args)):
                adjoints.add(operand, gradient)

    stores = []
    for state, carry in carried.items():
        value = adjoints.total(state) or build.const(0, state.shape)
        stores.append(Store(Next(carry), views.dense(state.shape), value))
    for node in step.inputs:
        if node.role is not Role.TOKEN:
            stores += [Store(Gradient(node), window, g) for g, window in adjoints.pieces(node)]
        elif (g := adjoints.total(node)) is not None:
            stores.append(Store(Gradient(node), views.dense(node.shape), g))
    return Program(tuple(stores), tuple(adjoints.outers))


class _Adjoints:
    """The gradients that each node has received so far, by the window of it that they belong to."""

    def __init__(self, varied: set[Node]) -> None:
        self.varied = varied
        self.received: dict[Node, dict[tuple[Shape, Window], list[Node]]] = defaultdict(dict)
        self.outers: list[Outer] = []

    def add(self, node: Node, gradient: Node | views.Piece | Outer) -> None:
        if node not in self.varied:
            return
        if isinstance(gradient, Outer):
            self.outers.append(gradient)
        else:
            g, window = (gradient, views.dense(gradient.shape)) if isinstance(gradient, Node) else gradient
            self.received[node].setdefault((g.shape, window), []).append(g)

    def pieces(self, node: Node) -> list[views.Piece]:
        return [(reduce(add, parts), window) for (_, window), parts in self.received[node].items()]

    def total(self, node: Node) -> Node | None:
        received = self.pieces(node)
        if len(received) <= 1:
            return views.assemble(node.shape, received) if received else None
        layers: list[tuple[np.ndarray, list[views.Piece]]] = []  # the pieces of a layer don't overlap
        for g, window in received:
            places = views.positions(g.shape, window)
            layer = next((layer for layer in layers if not layer[0][places].any()), None)
            if layer is None:
                layers.append(layer := (np.zeros(node.size, bool), []))
            layer[0][places] = True
            layer[1].append((g, window))
        return reduce(add, (views.assemble(node.shape, pieces) for _, pieces in layers))
