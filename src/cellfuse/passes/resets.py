"""Episode resets, as part of the graph, so that no back end needs to know of them.

forward in time:   next = step(x, where(reset, reset_to, state))
reverse:           next = where(reset, reset_to, step(x, state))
"""

from cellfuse.ir import build
from cellfuse.ir.graph import Step
from cellfuse.ir.node import Role


def with_resets(step: Step, reverse: bool, has_targets: bool) -> Step:
    """Appends inputs: the flag of each token, then, if `has_targets`, each state's value after a reset."""
    first = len(step.inputs)
    flag = build.port(Role.TOKEN, first, ())
    rows = [build.port(Role.ROW, first + 1 + i, state.shape) for i, state in enumerate(step.state)]
    targets = rows if has_targets else [build.const(0)] * len(rows)
    step = step._replace(inputs=(*step.inputs, flag, *(rows if has_targets else ())))
    if reverse:
        return step._replace(next=tuple(build.where(flag, to, new) for to, new in zip(targets, step.next)))
    restarted = {state: build.where(flag, to, state) for to, state in zip(targets, step.state)}
    return step.mapped(build.rewrite(step.roots, lambda node, _: restarted.get(node)))
