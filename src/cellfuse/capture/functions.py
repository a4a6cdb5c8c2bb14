"""Add the backward of each custom `autograd.Function` to a trace.

The first steps of a sequence may need no gradient where later ones do, and then autograd keeps
nothing to call backward on. So the Function is applied once more, to stand-ins that do need one.
"""

from typing import Any

import torch
from torch import Tensor

from cellfuse.capture import trace as events
from cellfuse.capture.record import Application, Recorder
from cellfuse.capture.trace import Op, Slot, facts

_NOT_REPLAYABLE = ("BackwardHookFunction", "CheckpointFunction")  # their backward lies outside the class


def record_backwards(recorder: Recorder) -> None:
    trace = recorder.trace
    varying = {events.slot(i) for i in range(trace.inputs + trace.states)}
    for op in trace.ops if recorder.applications else ():
        if not varying.isdisjoint(op.operands()) or (
            not isinstance(op.func, str) and facts(op.func).is_random
        ):
            varying.update(filter(None, op.outs))
            if not isinstance(op.func, str) and facts(op.func).written:
                varying.update(_bases(trace.ops, op.outs[0]))
    applications, recorder.applications = recorder.applications, []
    for application in reversed(applications):  # from the end, so that positions stay valid
        forward = trace.ops[application.start : application.end]
        given = [recorder.slots.get(id(arg)) for arg in application.args]
        if varying.isdisjoint(given) and not any(out in varying for op in forward for out in op.outs):
            continue
        mark = len(trace.ops)
        try:
            with torch.random.fork_rng([trace.device] if trace.device.type == "cuda" else []):
                added = _record_backward(recorder, application, forward, varying)
        except Exception as error:  # the plain loop will raise it again if it matters
            reason = f"the backward of {application.function.__name__} cannot be recorded: {error}"
            added = [Op(events.UNSUPPORTED, (reason,), (), (), False)]
        del trace.ops[mark:], trace.places[mark:]
        trace.ops[application.end : application.end] = added
        trace.places[application.end : application.end] = [trace.places[application.start]] * len(added)
    recorder.applications = []


def _bases(ops: list[Op], view: Slot | None) -> list[Slot]:
    """The tensors that share memory with `view`, going back through the ops that made it."""
    found = []
    for op in reversed(ops):
        if view in op.outs and not isinstance(op.func, str) and facts(op.func).is_view:
            view = op.args[0]
            found.append(op.args[0])
    return found


def _record_backward(
    recorder: Recorder, application: Application, forward: list[Op], varying: set[Slot]
) -> list[Op]:
    trace, function = recorder.trace, application.function
    if function.__name__ in _NOT_REPLAYABLE:
        raise TypeError("it runs hooks or a nested backward pass")
    args = [_stand_in(recorder, arg, varying) for arg in application.args]
    mark = len(trace.ops)
    with recorder.watching():
        result = function.apply(*args, **application.kwargs)

    # Call the tensors of the second application by the names of the first.
    first = [op for op in forward if op.func is not torch.ops.aten.detach.default]
    second = [op for op in trace.ops[mark:] if op.func is not torch.ops.aten.detach.default]
    if [op.func for op in first] != [op.func for op in second]:
        raise ValueError("its forward did not repeat itself")
    renamed = {new: old for a, b in zip(first, second) for old, new in zip(a.outs, b.outs) if old and new}
    for op in trace.ops[mark:]:
        if op.func is torch.ops.aten.detach.default and op.outs[0]:
            renamed[op.outs[0]] = renamed.get(op.args[0], op.args[0])
    for new, old in renamed.items():
        recorder.slots[id(trace.tensors[new.index])] = old

    outputs = result if isinstance(result, tuple) else (result,)
    differentiable = [item for item in outputs if isinstance(item, Tensor) and item.requires_grad]
    if not differentiable:
        return []
    names = tuple(map(recorder.slot_of, differentiable))
    if not all(any(name in op.outs for op in first) for name in names):
        raise ValueError("it returns a detached tensor")
    given = [torch.zeros_like(item) if isinstance(item, Tensor) else None for item in outputs]
    gradients = [
        recorder.new_slot(g) for item, g in zip(outputs, given) if g is not None and item.requires_grad
    ]
    begin = Op(events.BACKWARD, names, (), tuple(gradients), False)
    mark = len(trace.ops)
    node: Any = differentiable[0].grad_fn
    with torch.no_grad(), recorder.watching():
        returned = node.apply(*given)
    pairs = tuple(
        (recorder.slot_of(arg), recorder.slot_of(g))
        for arg, g in zip(args, returned if isinstance(returned, tuple) else (returned,))
        if g is not None and isinstance(arg, Tensor) and arg.requires_grad
    )
    return [begin, *trace.ops[mark:], Op(events.GRADIENTS, (names, pairs), (), (), False)]


def _stand_in(recorder: Recorder, arg: Any, varying: set[Slot]) -> Any:
    if not isinstance(arg, Tensor):
        return arg
    name = recorder.slot_of(arg)
    copy = (
        arg.detach()
        .clone()
        .requires_grad_(arg.requires_grad or (name in varying and arg.is_floating_point()))
    )
    recorder.new_slot(copy)  # keeps it alive, so that its id stays its own
    recorder.slots[id(copy)] = name
    return copy
