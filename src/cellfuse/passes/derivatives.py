"""The derivative of each pointwise op, with autograd's conventions at ties and kinks.

A rule takes the gradient `g` of the result `y` and the operands, and gives each operand's gradient.
Ops that have no rule (comparisons, roundings, `detach`) pass no gradient.
"""

import math
from collections.abc import Callable

from cellfuse.ir.build import pointwise as op
from cellfuse.ir.build import where
from cellfuse.ir.node import Node

_ERF_SLOPE = 2 / math.sqrt(math.pi)


def _extreme(g: Node, a: Node, b: Node, a_loses: Node, b_loses: Node) -> tuple[Node, Node]:
    shared = where(op("eq", a, b), g * 0.5, g)
    return where(a_loses, 0, shared), where(b_loses, 0, shared)


def _pow(g: Node, y: Node, a: Node, b: Node) -> tuple[Node, Node]:
    by_base = where(op("eq", b, 0), 0, g * (b * op("pow", a, b - 1)))
    return by_base, g * where(op("eq", a, 0) * (b >= 0), 0, y * op("log", a))


RULES: dict[str, Callable[..., tuple[Node | None, ...]]] = {
    "add": lambda g, y, a, b: (g, g),
    "sub": lambda g, y, a, b: (g, -g),
    "mul": lambda g, y, a, b: (g * b, g * a),
    "div": lambda g, y, a, b: (g / b, -g * (y / b)),
    "maximum": lambda g, y, a, b: _extreme(g, a, b, a < b, b < a),
    "minimum": lambda g, y, a, b: _extreme(g, a, b, b < a, a < b),
    "pow": _pow,
    "atan2": lambda g, y, a, b: tuple(
        where(op("eq", a * a + b * b, 0), 0, g * t / (a * a + b * b)) for t in (b, -a)
    ),
    "hypot": lambda g, y, a, b: (g * (a / y), g * (b / y)),
    "fmod": lambda g, y, a, b: (g, -g * op("trunc", a / b)),
    "where": lambda g, y, c, a, b: (None, where(c, g, 0), where(c, 0, g)),
    "neg": lambda g, y, x: (-g,),
    "abs": lambda g, y, x: (g * ((x > 0) - (x < 0)),),
    "copy": lambda g, y, x: (g,),
    "recomputed": lambda g, y, x: (g,),
    "single": lambda g, y, x: (op("single", g),),
    "exp": lambda g, y, x: (g * y,),
    "expm1": lambda g, y, x: (g * (y + 1),),
    "log": lambda g, y, x: (g / x,),
    "log1p": lambda g, y, x: (g / (x + 1),),
    "tanh": lambda g, y, x: (g * (1 - y * y),),
    "sigmoid": lambda g, y, x: (g * ((1 - y) * y),),
    "erf": lambda g, y, x: (g * (_ERF_SLOPE * op("exp", -(x * x))),),
    "erfc": lambda g, y, x: (g * (-_ERF_SLOPE * op("exp", -(x * x))),),
    "sqrt": lambda g, y, x: (g / (y + y),),
    "sin": lambda g, y, x: (g * op("cos", x),),
    "cos": lambda g, y, x: (-g * op("sin", x),),
    "tan": lambda g, y, x: (g * (1 + y * y),),
    "asin": lambda g, y, x: (g / op("sqrt", 1 - x * x),),
    "acos": lambda g, y, x: (-g / op("sqrt", 1 - x * x),),
    "atan": lambda g, y, x: (g / (1 + x * x),),
    "sinh": lambda g, y, x: (g * op("cosh", x),),
    "cosh": lambda g, y, x: (g * op("sinh", x),),
    "asinh": lambda g, y, x: (g / op("sqrt", x * x + 1),),
    "acosh": lambda g, y, x: (g / op("sqrt", x * x - 1),),
    "atanh": lambda g, y, x: (g / (1 - x * x),),
}
