"""Find the custom `autograd.Function`s that a step applies, and add their backwards to its trace.

They are found as autograd finds them, by the `grad_fn` of their results. The first steps of a sequence may
need no gradient where later ones do, so the step is recorded once more, on inputs that all need one.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cellfuse.capture import trace as events
from cellfuse.capture.guards.script import Writer
from cellfuse.capture.recording.aliases import Memory
from cellfuse.capture.recording.recorder import Recorder
from cellfuse.capture.trace import DETACH, Op, Slot, Trace, slot
from cellfuse.compat import operators

Edge = tuple[Any, int]  # a node of autograd, and the number of one of its outputs


class AutogradRecorder(Recorder):
    """Also notes the edge of each tensor before each op, since an edit in place replaces it."""

    def __init__(self, x: Sequence[Tensor], state: Sequence[Tensor], rows: int) -> None:
        self.edges: dict[Edge, Slot] = {}
        self.first_uses: dict[Any, int] = {}  # of each node's outputs, as positions among the ops
        self.applied: dict[Any, dict[int, Slot]] = {}  # the nodes of Functions, with their outputs by number
        super().__init__(x, state, rows)

    def _record(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if func is not DETACH:  # as autograd does to each output that a Function saves
            for arg in (*args, *kwargs.values()):
                for item in arg if isinstance(arg, (list, tuple)) else (arg,):
                    if isinstance(item, Tensor):
                        self._note_edge(item)
        return super()._record(func, args, kwargs)

    def finish(self, ys: Sequence[Tensor], state: Sequence[Tensor]) -> None:
        super().finish(ys, state)
        for tensor in self.trace.tensors:
            self._note_edge(tensor)

    def _note_edge(self, tensor: Tensor) -> None:
        if (node := grad_fn_of(tensor)) is not None:
            self.edges.setdefault((node, tensor.output_nr), self.slot_of(tensor))
            self.first_uses.setdefault(node, len(self.trace.ops))


def grad_fn_of(tensor: Tensor) -> Any:
    try:
        return tensor.grad_fn
    except RuntimeError:  # a view whose base has since been edited in a way that autograd forbids it to use
        return None


def needing_gradients(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Copies. Zeros, as of a first state, become small numbers, so that they hide no term of a backward."""
    return [
        t.detach().masked_fill(t == 0, 2**-7).requires_grad_().clone()
        if t.is_floating_point() or t.is_complex()
        else t.clone()
        for t in tensors
    ]


def unexplained(trace: Trace, memory: Memory, functions: Sequence[Slot] = ()) -> bool:
    """Whether autograd has a node that comes neither from an op of the trace nor from one of `functions`."""
    given = [*map(slot, range(trace.inputs + trace.states)), *trace.outside]
    moving = {x for x in given if trace.tensors[x.index].requires_grad}.union(functions)
    made: set[Slot] = set()
    edited: set[Slot] = set()  # with values that need a gradient, which all their views then do

    def is_moving(x: Slot) -> bool:
        return x in moving or memory.root(x) in edited

    for op in trace.ops:
        made.update(filter(None, op.outs))
        if op.grad and op.func is not DETACH and any(map(is_moving, op.operands())):
            moving.update(filter(None, op.outs))
            edited.update(map(memory.root, op.targets()))
    nodes = {x: grad_fn_of(trace.tensors[x.index]) for x in made.difference(functions, given)}
    return any(operators.is_function_node(node) or (node and not is_moving(x)) for x, node in nodes.items())


def add_backwards(recorder: AutogradRecorder) -> None:
    """Put each Function's backward into the trace, right after its forward."""
    forward = recorder.script
    recorder.script = Writer(recorder.trace.tensors)  # a backward may run several times here
    try:
        _add_backwards(recorder)
    finally:
        forward.is_complete &= recorder.script.is_complete
        recorder.script = forward


def _add_backwards(recorder: AutogradRecorder) -> None:
    trace, memory, applied = recorder.trace, Memory(recorder.trace), recorder.applied
    for (node, number), output in recorder.edges.items():
        if operators.is_function_node(node) and output not in trace.outside:
            applied.setdefault(node, {})[number] = output
    trace.has_functions = bool(applied)
    if unexplained(trace, memory, [output for own in applied.values() for output in own.values()]):
        reason = "it calls TorchScript or C++ code with a backward of its own"
        recorder.note(events.UNSUPPORTED, (reason,))
        trace.places[-1] = trace.places[0]
    count, additions = len(trace.ops), []
    for node, outputs in applied.items():
        inputs = [recorder.edges.get(edge) for edge in node.next_functions]
        if all(0 in trace.metas[output.index][0] for output in outputs.values()):
            continue
        last = max(memory.made_at.get(output, -1) for output in outputs.values())
        end = _end_of_forward(trace.ops, last + 1, recorder.first_uses[node])
        try:
            if not any(x and memory.varies(x) for x in (*inputs, *outputs.values())):
                _check_linear(recorder, node, outputs)
                added = []  # torch computes it once, and differentiates it too
                recorder.script.is_complete = False
            elif set(inputs).isdisjoint(outputs.values()):
                added = _record_backward(recorder, node, outputs)
                _check_operands(added, end, trace, memory)
            else:
                raise ValueError("it changes an input in place")
        except Exception as error:  # the plain loop will raise it again if it matters
            reason = f"{type(node).__name__} cannot be compiled: {error}"
            added = [Op(events.UNSUPPORTED, (reason,), (), (), False)]
        del trace.ops[count:], trace.places[count:]
        additions.append((end, last, added))
    for end, last, added in sorted(additions, key=lambda addition: addition[:2], reverse=True):
        trace.ops[end:end] = added
        trace.places[end:end] = [trace.places[last]] * len(added)


def _end_of_forward(ops: list[Op], start: int, first_use: int) -> int:
    """Its outputs exist from `start` on. It has returned once one is used, or grad mode is on again."""
    resumed = (i for i in range(start, first_use) if ops[i].grad and ops[i].func is not DETACH)
    return next(resumed, max(start, first_use))


def run_backward(recorder: Recorder, node: Any, given: dict[int, Tensor]) -> tuple[Any, ...]:
    recorder.calls.is_in_backward, recorder.calls.accounted = True, len(recorder.trace.ops)
    with torch.no_grad():
        returned = recorder.watch(lambda: operators.call_backward(node, given))
    recorder.calls.account()
    return returned


def _backward(recorder: AutogradRecorder, node: Any, given: dict[int, Tensor]) -> list[tuple[Edge, Tensor]]:
    """The edge and the gradient of each input that gets one."""
    returned = run_backward(recorder, node, given)
    if len(returned) < len(node.needs_input_grad):
        raise ValueError("it returns too few gradients")
    wanted = [g for g, is_needed in zip(returned, node.needs_input_grad) if is_needed]
    edges = [edge for edge in node.next_functions if edge[0] is not None]
    return [(edge, g) for edge, g in zip(edges, wanted, strict=True) if g is not None]


def _record_backward(recorder: AutogradRecorder, node: Any, outputs: dict[int, Slot]) -> list[Op]:
    trace, names, start = recorder.trace, tuple(outputs.values()), len(recorder.trace.ops)
    given = {number: torch.zeros_like(trace.tensors[output.index]) for number, output in outputs.items()}
    begin = Op(events.BACKWARD, names, (), tuple(map(recorder.new_slot, given.values())), False)
    found = _backward(recorder, node, given)
    pairs = tuple((_input(recorder, edge), recorder.slot_of(g)) for edge, g in found)
    ops = [begin, *trace.ops[start:], Op(events.GRADIENTS, (names, pairs), (), (), False)]
    # Where autograd would not run it at all, as for an unused last state, a kernel runs it on zeros.
    if _can_read_values(trace) and any(g.any() for _, g in found):
        others = _backward(recorder, node, {number: torch.ones_like(g) for number, g in given.items()})
        if any(((g != 0) & other.isfinite()).any() for (_, g), (_, other) in zip(found, others)):
            raise ValueError("it does not give zeros for a gradient of zeros")
    recorder.script.is_complete &= _can_read_values(trace) and not _reads_zeros(trace, ops)
    return ops


def _reads_zeros(trace: Trace, backward: list[Op]) -> bool:
    """A tensor of zeros may hide a term of a backward, which then has to be tried again at the next call."""
    read = {x for op in backward[1:-1] for x in op.operands()} - {x for op in backward for x in op.outs}
    tensors = [trace.tensors[x.index] for x in read - trace.fresh()]
    return any(tensor.is_floating_point() and not tensor.any() for tensor in tensors)


def _check_linear(recorder: AutogradRecorder, node: Any, outputs: dict[int, Slot]) -> None:
    """The loop would run it on each step's gradient. Torch runs it once, on their sum."""
    likes = {number: recorder.trace.tensors[output.index] for number, output in outputs.items()}
    limits = torch.finfo(next(iter(likes.values())).dtype)

    def backward(first: float, second: float) -> list[Tensor]:
        given = {}
        for number, like in likes.items():
            angles = torch.arange(1, like.numel() + 1, device=like.device).view(like.shape) + 0.5 * number
            given[number] = (first * angles.cos() + second * (3 * angles).sin()).to(like.dtype)
        return [
            g.to(torch.promote_types(g.dtype, torch.float64)) for _, g in _backward(recorder, node, given)
        ]

    if _can_read_values(recorder.trace):
        large, tolerance = min(2.0**20, limits.max**0.5 / 4), max(1e-4, 8 * limits.eps)
        for a, b, both in zip(backward(large, 0), backward(0, -1 / large), backward(1, 1), strict=True):
            if ((a / large - b * large - both).abs() > tolerance * both.abs().nan_to_num().max()).any():
                raise ValueError("it is not linear, and is applied to a tensor that all steps share")


def _can_read_values(trace: Trace) -> bool:
    return trace.device.type != "cuda" or not torch.cuda.is_current_stream_capturing()


def _input(recorder: AutogradRecorder, edge: Edge) -> Slot:
    if edge in recorder.edges:
        return recorder.edges[edge]
    if isinstance(leaf := getattr(edge[0], "variable", None), Tensor):
        return recorder.slot_of(leaf)
    raise ValueError("it gives a gradient to a tensor that the step never uses")


def _check_operands(backward: list[Op], end: int, trace: Trace, memory: Memory) -> None:
    """Backward really runs after the whole step, but stands at `end`. That must make no difference."""
    own = Memory(trace, backward)
    for op in backward:
        if not all(own.root(x) in own.made_at for x in op.targets()):
            raise ValueError("it changes a tensor of its forward in place")
        for x in () if isinstance(op.func, str) else op.operands():
            if max(memory.made_at.get(x, -1), memory.written_at.get(memory.root(x), -1)) >= end:
                raise ValueError("it reads a tensor that the step goes on to change")
