"""Integers inside the loop, such as a step counter in the state.

The loop holds them as floats. That is exact while they stay small, so the graph checks them as it
goes; if one grows too large, the call runs again as the plain loop.
"""

import torch

from cellfuse.capture.context import Context
from cellfuse.capture.trace import Op, Slot
from cellfuse.ir import build
from cellfuse.ir.node import Node

# Ops that give the same on small integers as on the floats that stand for them.
_EXACT = frozenset(
    {
        *("add", "sub", "rsub", "mul", "neg", "abs", "sign", "remainder", "fmod", "floor_divide", "div"),
        *("maximum", "minimum", "clamp", "clamp_min", "clamp_max", "relu", "where", "masked_fill"),
        *("eq", "ne", "lt", "le", "gt", "ge", "logical_not", "any", "all"),
        *("sum", "cumsum", "amax", "amin", "max", "min", "argmax", "argmin"),
        *("_to_copy", "clone", "copy", "fill", "zero", "cat", "stack", "flip", "roll", "repeat"),
        *("gather", "scatter", "index", "index_select"),
        *("zeros_like", "ones_like", "empty_like", "full_like"),
    }
)
INTEGERS = (torch.int32, torch.int64)


class Integers:
    def __init__(self, cx: Context, dtype: torch.dtype) -> None:
        self.cx = cx
        self._limit = 1 / torch.finfo(dtype).eps

    def _is_integer(self, x: Slot | None) -> bool:
        return x is not None and not self.cx.dtype(x).is_floating_point and self.cx.dtype(x) is not torch.bool

    def are_involved(self, op: Op) -> bool:
        """Whether the op makes integers, or compares them."""
        compares = self.cx.result_dtype() is torch.bool and any(map(self._is_integer, op.operands()))
        return compares or self._is_integer(op.outs[0])

    def can_follow(self, op: Op, name: str) -> bool:
        """Whether a rule should lower such an op. What needs no state is left to torch, which is exact."""
        cx = self.cx
        is_recurrent = any(map(cx.is_recurrent, op.operands()))
        is_narrow = self._is_integer(op.outs[0]) and cx.result_dtype() not in INTEGERS
        return (
            not any(map(cx.varies, op.operands()))
            or name.endswith("_like")
            or (is_recurrent and name in _EXACT and not is_narrow)
        )

    def guard(self, node: Node, dtype: torch.dtype, terms: int = 1) -> None:
        """Raise the alarm unless a sum of `terms` values like `node` is safely small."""
        if dtype in INTEGERS and node.number is None:
            limit = min(self._limit, torch.iinfo(dtype).max) / terms
            self.cx.require(build.pointwise("abs", node) < limit)

    def guard_results(self, op: Op, name: str, result: Node) -> None:
        """Guard an op's result and operands: a large one can hide behind a small result, as in `n % 7`."""
        cx = self.cx
        self.guard(result, cx.result_dtype())
        if name in ("remainder", "fmod", "floor_divide", "div"):  # constants can hide there too
            shape = cx.result_shape()
            for x in op.args[:2]:
                self.guard(cx.aligned(x, shape, cx.common_batch(op.args[:2], len(shape))), torch.int64)
        for x in filter(cx.varies, op.operands()):
            node = cx.value(x).node
            self.guard(node, cx.dtype(x), node.size if name in ("sum", "cumsum") else 1)
