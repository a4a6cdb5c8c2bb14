"""Run the GEMMs outside the loops, for all tokens of a block at once."""

import functools
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from cellfuse.gpu.emit.kernels import Kernels
from cellfuse.gpu.gemms import Blocks, Gemm, Panel, Weights
from cellfuse.ir import views
from cellfuse.ir.node import Node, Shape, Window


def strided(tensor: Tensor, shape: Shape, window: Window) -> tuple[Tensor, list[int]]:
    """A window on a contiguous tensor, and the axes along which it comes out backward."""
    strides, start, flipped = _forward(shape, window)
    return tensor.as_strided(shape, strides, tensor.storage_offset() + start), flipped


@functools.lru_cache(4096)
def _forward(shape: Shape, window: Window) -> tuple[list[int], int, list[int]]:
    flipped = [axis for axis, stride in enumerate(window.strides) if stride < 0]
    return [*map(abs, window.strides)], views.extent(shape, window)[0], flipped


def _joined(blocks: Sequence[Tensor], axis: int) -> Tensor:
    return blocks[0] if len(blocks) == 1 else torch.cat(list(blocks), axis)


@functools.lru_cache(4096)
def _location(kernels: Kernels, panel: Panel) -> tuple[str, int, int, int]:
    """The argument that holds a panel, the size of its records, and the panel's offset and width in them."""
    gemms, places = kernels.design.gemms, kernels.places
    (base, window), width = views.unwrap(panel[0]), sum(node.size for node in panel)
    if base in gemms.gradients:
        return f"gradient{gemms.gradients[base].attr.number}", width, 0, width
    if base in gemms.inputs:
        token, part = views.unwrap(gemms.inputs[base])
        return f"input{token.attr.number}", token.size, part.offset + window.offset, width
    array, offset = places.panels[panel] if len(panel) > 1 else places.operands[base][0]
    return array, places.arrays[array].record, offset + window.offset, width


class Products:
    def __init__(
        self, kernels: Kernels, arguments: Mapping[str, Tensor], masked: Callable[[Tensor], Tensor] | None
    ) -> None:
        """`masked` gives a block of an input without whatever its padding holds, where that matters."""
        self._kernels, self.arguments = kernels, arguments
        self.dtype, self._masked = kernels.design.precision.products, masked
        self._cast: dict[Node, Tensor] = {}
        self.weights: dict[Blocks, Tensor] = {}  # of each term, as one matrix
        self.open_block(0, 0)

    def open_block(self, first: int, tokens: int) -> None:
        self._first, self._tokens, self._inputs = first, tokens, dict[str, Tensor]()

    def panel(self, panel: Panel) -> Tensor:
        """[tokens, the sizes of its values together]."""
        name, record, offset, width = _location(self._kernels, panel)
        tensor = self.arguments[name]
        if self._masked and name.startswith("input"):
            if name not in self._inputs:
                self._inputs[name] = self._masked(
                    tensor.view(-1, record).narrow(0, self._first, self._tokens)
                )
            tensor = self._inputs[name]
        elif name not in self._kernels.places.arrays:  # it has all blocks
            offset += self._first * record
        return tensor.as_strided((self._tokens, width), (record, 1), tensor.storage_offset() + offset)

    def _matrix(self, weights: Weights) -> Tensor:
        source, matrix = weights
        if source not in self._cast:
            self._cast[source] = self.arguments[f"input{source.attr.number}"].to(self.dtype)
        view, flipped = strided(self._cast[source], (matrix.k, matrix.n), matrix.window)
        return view.flip(flipped) if flipped else view

    def multiply(self, gemm: Gemm) -> None:
        result = self.panel(gemm.results)
        for i, term in enumerate(gemm.terms):
            if term.weights not in self.weights:
                self.weights[term.weights] = _joined(
                    [_joined([*map(self._matrix, row)], 1) for row in term.weights], 0
                )
            a, b = self.panel(term.operands), self.weights[term.weights]
            if gemm.repeats == 1:
                result.addmm_(a, b) if i else torch.mm(a, b, out=result)
            else:
                rows = result.unflatten(1, (gemm.repeats, -1))[..., : b.shape[1]]
                (rows.add_ if i else rows.copy_)(a.unflatten(1, (gemm.repeats, -1)) @ b)
