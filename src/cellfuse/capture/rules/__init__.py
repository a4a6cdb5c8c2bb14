"""What each ATen op means, in nodes. A rule takes the context, then the op's recorded arguments."""

from cellfuse.capture.rules import noise, pointwise, products, reductions, shapes
from cellfuse.capture.rules.registry import RULES
from cellfuse.capture.rules.shapes import VIEWS

# Ops that may give integers inside the loop, as they only pick, move or round what they are given.
EXACT = frozenset({"_to_copy", "clone", "cat", "stack", "argmax", "argmin", "zeros_like", "ones_like"})

__all__ = ["EXACT", "RULES", "VIEWS", "noise", "pointwise", "products", "reductions", "shapes"]
