"""What each ATen op means, in nodes. A rule takes the context, then the op's recorded arguments."""

from cellfuse.capture.rules import fused, indexing, noise, pointwise, products, reductions, shapes
from cellfuse.capture.rules.registry import RULES
from cellfuse.capture.rules.shapes import VIEWS

__all__ = ["RULES", "VIEWS", "fused", "indexing", "noise", "pointwise", "products", "reductions", "shapes"]
