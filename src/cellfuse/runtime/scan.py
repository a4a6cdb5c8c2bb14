"""`scan`: the public entry."""

from typing import Any

from cellfuse import tree
from cellfuse.runtime.call import parse
from cellfuse.runtime.options import Options
from cellfuse.runtime.plain import PlainLoop


def scan(
    step: Any,
    xs: Any,
    init: Any,
    *,
    lengths: Any = None,
    reset: Any = None,
    reset_to: Any = None,
    reverse: bool = False,
    batch_first: bool = False,
    recompute: bool | str = False,
    algorithm: str = "auto",
    backend: str = "auto",
    strict: bool = False,
) -> tuple[Any, Any]:
    """Run `y, state = step(xs[t], state)` over a sequence."""
    Options(recompute, algorithm, backend, strict).checked()
    call = parse(step, xs, init, lengths, reset, reset_to, reverse, batch_first)
    ys, structure, state = PlainLoop(call).finish()
    ys = [y.transpose(0, 1) for y in ys] if batch_first else ys
    return tree.unflatten(structure, ys), tree.unflatten(call.state_structure, state)
