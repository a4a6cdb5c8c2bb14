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
from cellfuse.ir.node import POINTWISE, Node, Role, Shape, Window, walk
from cellfuse.passes.derivatives import RULES


def _carriers(node: Node) -> tuple[Node, ...]:
    """The operands through which `node` passes a gradient."""
    if node.op == "surrogate":
        return node.args[1::2]
    if node.op == "where":
        return node.args[1:]
    return () if node.op in POINTWISE and node.op not in RULES else node.args


def active(step: Step, wanted: Iterable[Node]) -> set[Node]:
    """The nodes that, at some step, depend differentiably on the inputs and states in `wanted`."""
    nodes, found = walk(step.roots), set(wanted)
    while True:
        for node in nodes:
            if any(arg in found for arg in _carriers(node)):
                found.add(node)
        reached = {state for state, new in zip(step.state, step.next) if new in found} - found
        if not reached:
            return found
        found |= reached


def live_states(
    step: Step, moving: set[Node], outputs: Iterable[int], states: Iterable[int]
) -> tuple[int, ...]:
    """The states that have a gradient at some step, given the outputs and final states that have one."""
    nodes = walk(step.roots)
    live = set(states)
    found = {step.outputs[i] for i in outputs}
    while True:
        found |= {step.next[i] for i in live}
        for node in reversed(nodes):
            if node in found and node in moving:
                found.update(_carriers(node))
        reached = {i for i, state in enumerate(step.state) if state in found and state in moving} - live
        if not reached:
            return tuple(sorted(live))
        live |= reached


def differentiate(
    step: Step, moving: set[Node], outputs: Collection[int], states: Collection[int]
) -> Program:
    """The gradients of the `moving` inputs, from those of `outputs` and of the `live_states`."""
    sweep = _Sweep(moving)
    for i in outputs:
        sweep.send(step.outputs[i], build.port(Role.OUTPUT_GRAD, i, step.outputs[i].shape))
    carried = {step.state[i]: build.port(Role.STATE_GRAD, i, step.state[i].shape) for i in states}
    for i in states:
        sweep.send(step.next[i], carried[step.state[i]])
    for node in reversed(walk(step.roots)):
        if node.op != "input" and (g := sweep.total(node)) is not None:
            sweep.propagate(node, g)

    stores = []
    for state, carry in carried.items():
        value = sweep.total(state) or build.const(0, state.shape)
        stores.append(Store(Next(carry), views.dense(state.shape), value))
    for node in step.inputs:
        if node.role is not Role.TOKEN:
            stores += [Store(Gradient(node), window, g) for g, window in sweep.pieces(node)]
        elif (g := sweep.total(node)) is not None:
            stores.append(Store(Gradient(node), views.dense(node.shape), g))
    return Program(tuple(stores), tuple(sweep.outers))


class _Sweep:
    """Gradients on their way back. Each node collects them by the window of it that they belong to."""

    def __init__(self, moving: set[Node]) -> None:
        self.moving = moving
        self.received: dict[Node, dict[tuple[Shape, Window], list[Node]]] = defaultdict(dict)
        self.outers: list[Outer] = []

    def send(self, node: Node, g: Node | None, window: Window | None = None) -> None:
        if g is not None and node in self.moving:
            self.received[node].setdefault((g.shape, window or views.dense(g.shape)), []).append(g)

    def pieces(self, node: Node) -> list[views.Piece]:
        return [(reduce(add, parts), window) for (_, window), parts in self.received[node].items()]

    def total(self, node: Node) -> Node | None:
        layers: list[tuple[np.ndarray, list[views.Piece]]] = []  # the pieces of a layer don't overlap
        for g, window in self.pieces(node):
            places = views.positions(g.shape, window)
            layer = next((layer for layer in layers if not layer[0][places].any()), None)
            if layer is None:
                layers.append(layer := (np.zeros(node.size, bool), []))
            layer[0][places] = True
            layer[1].append((g, window))
        return reduce(add, (views.assemble(node.shape, pieces) for _, pieces in layers)) if layers else None

    def propagate(self, node: Node, g: Node) -> None:
        x = node.args[0]
        if node.op in POINTWISE:
            for arg, gradient in zip(node.args, RULES[node.op](g, node, *node.args)):
                self.send(arg, gradient)
        elif node.op == "view":
            strides = node.attr.strides
            summed = build.reduce("sum", g, [axis for axis, stride in enumerate(strides) if stride == 0])
            self.send(x, views.squeeze(summed), Window(node.attr.offset, tuple(filter(None, strides))))
        elif node.op == "assemble":
            for piece, window in zip(node.args, node.attr):
                self.send(piece, views.view(g, piece.shape, window))
        elif node.op in ("sum", "max"):
            self.send(x, _through_reduction(node, g))
        elif node.op == "cumsum":
            self.send(x, views.flip(build.cumsum(views.flip(g, node.attr), node.attr), node.attr))
        elif node.op == "matmul":
            ((a, weights, matrix),) = build.terms(node)
            self.send(a, views.reshape(build.matmul(g, weights, matrix.transposed()), a.shape))
            if weights in self.moving:
                self.outers.append(Outer(weights, matrix, a, g))
        else:
            for arg, gradient in zip(node.args[1::2], build.substitute(node.args[2::2], {node.attr: g})):
                self.send(arg, gradient)


def _through_reduction(node: Node, g: Node) -> Node:
    x, axis = node.args[0], node.attr
    kept = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    g = views.reshape(g, kept)
    if node.op == "sum":
        return views.expand(g, x.shape)
    winners = build.pointwise("eq", x, views.reshape(node, kept))
    return g / build.reduce("sum", winners, [axis]) * winners


def erase(program: Program) -> Program:
    """Drop the nodes that only steer gradients."""
    marks = ("detach", "recomputed", "surrogate")
    return program.mapped(build.rewrite(program.roots, lambda n, args: args[0] if n.op in marks else None))
