"""Scripts of steps that apply custom Functions. They go on with the calls of each Function's backward.

Such a script is followed on new stand-ins that need gradients. So autograd makes each Function's node as it
would for real tensors, and the node's backward can run on stand-ins too.
"""

import functools
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from cellfuse.capture.guards.script import LOST, Follower, Line, Names, OffScript
from cellfuse.capture.recording.functions import AutogradRecorder, grad_fn_of, run_backward
from cellfuse.capture.recording.recorder import Recorder
from cellfuse.compat import operators, stacks
from cellfuse.compat.tensors import version_of


def _applied(names: Names, made: Iterable[Tensor]) -> Iterator[tuple[Any, dict[int, Tensor], Hashable]]:
    """Each node that has some of `made` as outputs, with those, and a key for its place among the tensors."""
    nodes: dict[Any, dict[int, Tensor]] = {}
    for tensor in made:
        if operators.is_function_node(node := grad_fn_of(tensor)):
            nodes.setdefault(node, {})[tensor.output_nr] = tensor
    edges = {(grad_fn_of(tensor), tensor.output_nr): i for i, tensor in enumerate(names.tensors)}

    def name(edge: tuple[Any, int]) -> int | None:
        if edge[0] is None:
            return None
        found = edges.get(edge, names.numbers.get(id(getattr(edge[0], "variable", None))))
        if found is None:
            raise OffScript
        return found

    for node, outputs in nodes.items():
        ends = tuple(outputs), names.keys(outputs.values()), tuple(map(name, node.next_functions))
        yield node, outputs, (ends, node.needs_input_grad, operators.count_outputs(node))


def write(recorder: AutogradRecorder) -> None:
    """Add the backwards to the script of a step. A Function inside a library's operator is part of that."""
    writer, slots = recorder.script, recorder.slots
    left = {*recorder.trace.outside, *recorder.calls.within_operators}
    expected = {node for node, outputs in recorder.applied.items() if left.isdisjoint(outputs.values())}
    other = Recorder(writer.given[:1], (), recorder.trace.rows)  # the trace is finished
    other.script = writer
    try:
        found = [*_applied(writer.names, [t for t in writer.names.tensors if slots.get(id(t)) not in left])]
        writer.is_complete &= expected == {node for node, _, _ in found}
        for node, outputs, key in found:
            given = {number: torch.zeros_like(output) for number, output in outputs.items()}
            writer.mark(key, [*given.values()])
            writer.mark(writer.names.keys(run_backward(other, node, given)), [])
    except OffScript:
        writer.is_complete = False


class BackwardFollower(Follower):
    def __init__(self, start: Line) -> None:
        self.line, self.tensors, self.numbers = start, [], {}
        self.made: list[Tensor] = []
        self.given = self.take(start)

    def take(self, line: Line) -> Any:
        made = [
            torch.empty(like.shape, dtype=like.dtype, device="meta", requires_grad=needs)
            for like, needs in zip(line.made, line.need_gradients)
        ]
        self.add(made)
        self.made += made
        return made[0] if isinstance(line.result, Tensor) else type(line.result)(made)

    def perform(self, run: Callable[[list[Tensor]], Any]) -> Hashable:
        ending = super().perform(run)
        for node, outputs, key in [*_applied(self, self.made)]:
            given = dict(zip(outputs, self.take(self._pass(key))))
            with torch.no_grad():
                returned = stacks.watch(functools.partial(operators.call_backward, node, given), self)
            self._pass(self.keys(returned))
        if any(map(version_of, self.made)):
            raise OffScript
        return ending

    def _pass(self, mark: Hashable) -> Line:
        self.line = self.line.following.get(mark, LOST)
        if self.line is LOST:
            raise OffScript
        return self.line
