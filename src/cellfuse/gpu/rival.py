"""Estimate whether torch's own kernels, called from the plain loop, would beat a GPU kernel.

A program takes the terms of a contraction or a scatter tile by tile, while torch uses the whole device.
The constants are on paper, and have not been measured.
"""

import functools
import math

from cellfuse.gpu.layouts import TILE_ROWS
from cellfuse.ir import views
from cellfuse.ir.graph import Step
from cellfuse.ir.node import Op, Role, Shape, walk

_TERM, _TORCH_OP = 0.1, 8.0  # microseconds
_AT_ONCE = 2048 // TILE_ROWS  # terms of each row in a tile


@functools.lru_cache(256)
def slowdown(step: Step, is_training: bool) -> float:
    """The time of a kernel over that of the plain loop."""
    nodes, terms = [node for node in walk(step.roots) if node.args and node.op is not Op.VIEW], 0
    for node in nodes:
        if node.op is Op.CONTRACT:
            terms += _terms(node.shape, math.prod(node.attr.depth))
        elif node.op is Op.SCATTER:
            terms += _terms(node.shape, node.args[1].size // math.prod(node.shape[1:]))
        elif node.op is Op.GATHER and is_training and views.unwrap(node.args[0])[0].role is not Role.SHARED:
            source = node.args[0].shape  # its gradient is a scatter
            terms += _terms(source, node.size // math.prod(source[1:]))
    return terms * _TERM / (len(nodes) * _TORCH_OP) if terms else 0.0


def _terms(shape: Shape, depth: int) -> int:
    return -(-math.prod(shape) * depth // _AT_ONCE)
