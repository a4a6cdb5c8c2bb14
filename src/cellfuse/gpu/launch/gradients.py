"""Add up the gradients of shared inputs, such as weights and biases, over the blocks of a backward pass."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cellfuse.device import workspace
from cellfuse.gpu.design import Place
from cellfuse.gpu.emit.auxiliary import BLOCK, Copy, copying_kernel
from cellfuse.gpu.emit.kernels import Kernels
from cellfuse.gpu.emit.source import Parameter, Source
from cellfuse.gpu.launch.products import Products, strided
from cellfuse.ir import views
from cellfuse.ir.node import Node, Shape, Window
from cellfuse.schedule.stages import Total

Launch = Callable[[Source, int, Mapping[str, Any]], None]
Piece = tuple[Shape, Window]


class _Plan(NamedTuple):
    """A gradient that is a sum of no two pieces is written once, in its own dtype. Others are `added` to."""

    multiplied: list[Node]  # written by GEMMs
    copied: list[Node]  # written by the kernel of `copies`
    added: list[Node]
    copies: tuple[Source, int] | None  # and the number of its programs
    addends: list[tuple[Node, Piece, Place]]  # sums over tokens that the kernels have left


@functools.lru_cache(512)
def _plan(kernels: Kernels, is_one_block: bool) -> _Plan:
    design, precision = kernels.design, kernels.design.precision
    totals, products = defaultdict(list), defaultdict(list)
    for target, window, value in sorted(design.schedule.totals, key=lambda store: store.window.offset):
        totals[target.of].append(((value.shape, window), kernels.places.values[Total(value)]))  # type: ignore[union-attr]
    for weights, matrix, _, _ in design.gemms.weight_gradients:
        products[weights].append(((matrix.k, matrix.n), matrix.window))
    multiplied = [
        node
        for node, pieces in products.items()
        if is_one_block and node not in totals and precision.inputs[node.attr.number] is precision.products
        if _tile(pieces, node.size)
    ]
    copied, copies, addends = [], [], []
    for node, own in totals.items():
        pieces, number = [piece for piece, _ in own], node.attr.number
        if node in products or not (all(views.is_dense(*p) for p in pieces) and _tile(pieces, node.size)):
            addends += [(node, piece, place) for piece, place in own]
            continue
        copied.append(node)
        gradient = Parameter(f"gradient{number}", precision.inputs[number])
        copies += [
            Copy(Parameter(array, precision.compute), offset, gradient, window.offset, math.prod(shape))
            for (shape, window), (array, offset) in own
        ]
    added = [node for node in products | totals if node not in multiplied + copied]
    programs = -(-max((copy.size for copy in copies), default=0) // BLOCK)
    return _Plan(
        multiplied, copied, added, (copying_kernel(tuple(copies)), programs) if copies else None, addends
    )


def _tile(pieces: Sequence[Piece], size: int) -> bool:
    """Whether they are runs of elements that cover a tensor once."""
    spans = sorted(views.extent(*piece) for piece in pieces)
    is_solid = all(
        min(window.strides, default=1) > 0 and high - low == torch.Size(shape).numel()
        for (shape, window), (low, high) in ((piece, views.extent(*piece)) for piece in pieces)
    )
    return (
        is_solid
        and (spans[0][0], spans[-1][1]) == (0, size)
        and all(a[1] == b[0] for a, b in pairwise(spans))
    )


def _add(tensor: Tensor, window: Window, value: Tensor) -> None:
    shared = [axis for axis, stride in enumerate(window.strides) if not stride and value.shape[axis] > 1]
    value = value.sum(shared, keepdim=True) if shared else value
    view, flipped = strided(tensor, tuple(value.shape), window)
    view.add_(value.flip(flipped) if flipped else value)


class SharedGradients:
    def __init__(self, kernels: Kernels, products: Products, is_one_block: bool) -> None:
        self._kernels, self._products, self._plan = kernels, products, _plan(kernels, is_one_block)
        self._compute, self._arguments = kernels.design.precision.compute, products.arguments
        self._found: dict[Node, Tensor] = {}
        self._sums: dict[str, Tensor] = {}

    def _gradient(self, node: Node) -> Tensor:
        """It is made at its first use, when the device has the loop to be busy with."""
        if node not in self._found:
            like, is_added = self._arguments[f"input{node.attr.number}"], node in self._plan.added
            dtype = self._compute if is_added else like.dtype
            gradient = workspace.on_device(like.shape, dtype, like.device, "weight gradient")
            self._found[node] = gradient.zero_() if is_added else gradient
        return self._found[node]

    def add_block(self, tokens: int) -> None:
        for weights, matrix, operand, gradients in self._kernels.design.gemms.weight_gradients:
            a = self._products.panel(operand).reshape(-1, matrix.k).t()
            g, gradient = self._products.panel(gradients).reshape(-1, matrix.n), self._gradient(weights)
            if weights in self._plan.multiplied:
                torch.mm(a, g, out=strided(gradient, (matrix.k, matrix.n), matrix.window)[0])
            elif g.dtype is gradient.dtype and min(matrix.window.strides) > 0:
                strided(gradient, (matrix.k, matrix.n), matrix.window)[0].addmm_(a, g)
            elif g.dtype is torch.float16:  # a sum over many tokens could overflow it
                product = torch.mm(a, g, out_dtype=self._compute) if a.is_cuda else a.float() @ g.float()
                _add(gradient, matrix.window, product)
            else:
                _add(gradient, matrix.window, a @ g)
        if self._kernels.places.arrays["token_totals"].record:
            own = self._arguments["token_totals"][:tokens].sum(0)
            self._sums["token_totals"] = own.add_(self._sums["token_totals"]) if self._sums else own

    def finish(self, launch: Launch) -> dict[Node, Tensor]:
        if self._kernels.places.arrays["row_totals"].record:
            self._sums["row_totals"] = self._arguments["row_totals"].sum(0)
        for node, (shape, window), (array, offset) in self._plan.addends:
            _add(
                self._gradient(node),
                window,
                self._sums[array].narrow(0, offset, math.prod(shape)).view(shape),
            )
        if self._plan.copies:
            targets = {f"gradient{node.attr.number}": self._gradient(node) for node in self._plan.copied}
            launch(*self._plan.copies, self._sums | targets)
        return self._found
