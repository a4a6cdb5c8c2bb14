"""The compiler, pass by pass: from the graph of a step to the programs that a back end makes kernels of.

    split            moves what has no rule out of the loop     CompiledStep
    with_resets      makes resets part of the graph
    untransposed     puts a shared matrix back on the left      Loop
    split_operands   turns products of concatenations to sums
    segment          makes each gate a value of its own
    differentiate    derives the gradients                      Programs
    choose_tape      chooses what forward saves for them

The results are values: they hold no tensor, and depend on neither T nor B.
"""

import functools
from typing import NamedTuple

import torch

from cellfuse.ir.check import check
from cellfuse.ir.graph import Next, Program, Step
from cellfuse.ir.node import NESTS, Node, Role, walk
from cellfuse.ir.precision import Precision
from cellfuse.passes.differentiate import active, differentiate, live_states
from cellfuse.passes.lookups import lookups_of
from cellfuse.passes.outside import split
from cellfuse.passes.resets import with_resets
from cellfuse.passes.segment import segment, split_operands
from cellfuse.passes.tape import (
    Tape,
    backward_program,
    choose_tape,
    forward_program,
    is_sum_of_products,
    record_size,
)
from cellfuse.passes.transposes import untransposed


class Formats(NamedTuple):
    """The dtypes that a call has and wants."""

    compute: torch.dtype
    inputs: tuple[torch.dtype, ...]
    outputs: tuple[torch.dtype, ...]
    products: torch.dtype  # the precision that they must have at least
    narrow: torch.dtype | None = None  # what large products may keep their weights in


class HalfFormats(NamedTuple):
    """The 16-bit dtypes that a back end's kernels can load and store, and those that they can multiply in."""

    stored: tuple[torch.dtype, ...]
    multiplied: tuple[torch.dtype, ...]
    narrowed: tuple[torch.dtype, ...] = ()  # the formats that they can keep weights in, for inference
    states: tuple[torch.dtype, ...] = ()  # those that the first and the final state may have too


class Resets(NamedTuple):
    reverse: bool
    has_targets: bool


class CompiledStep:
    """A step's graph, divided into its loop and what torch computes before and after that.

    The loop's inputs are one for each of `ports`, and then those of any resets.
    """

    def __init__(self, graph: Step, formats: Formats, resets: Resets | None, halves: HalfFormats) -> None:
        wanted, compute = dict(zip(graph.outputs, formats.outputs)), formats.compute
        parts = split(graph, [node for node, dtype in wanted.items() if not dtype.is_floating_point])
        self.graph, self.formats = graph, formats
        self.loop_inputs, self.loop_outputs = parts.before, parts.handed  # as nodes of `graph`
        # For each of those inputs, its number among the graph's; None if torch computes it.
        self.ports = [node.attr.number if node.role else None for node in parts.before]
        self.before = [node for node, port in zip(parts.before, self.ports) if port is None]
        self.after = [node for node in graph.outputs if node not in parts.handed]
        self.is_all_in_loop = not self.before and parts.handed == graph.outputs == tuple(wanted)

        def stored(dtype: torch.dtype, role: Role | None = Role.TOKEN) -> torch.dtype:
            """Torch converts what kernels cannot; and rows too, as their gradients are running sums."""
            is_native = dtype in halves.stored and role is not Role.ROW and compute is torch.float32
            return dtype if is_native else compute

        step = with_resets(parts.loop, *resets) if resets else parts.loop
        inputs = [compute] * len(step.inputs)
        for i, port in enumerate(self.ports):
            inputs[i] = compute if port is None else stored(formats.inputs[port], step.inputs[i].role)
        # An output goes straight into its own format, unless torch computes on it after the loop.
        is_direct = not self.after and len(wanted) == len(formats.outputs)
        outputs = [stored(wanted.get(node, compute)) if is_direct else compute for node in parts.handed]
        products = (
            formats.products if formats.products in halves.multiplied and not formats.narrow else compute
        )
        self.loop = _loop(step, Precision(compute, tuple(inputs), tuple(outputs), products, formats.narrow))


class Loop:
    """The part of a step that runs in a kernel. Equal graphs share one, and so their kernels."""

    def __init__(self, step: Step, precision: Precision) -> None:
        self.step, self.precision, self.dtype = (
            segment(split_operands(untransposed(step))),
            precision,
            precision.compute,
        )
        check(self.step.roots)
        self.programs = functools.cache(functools.partial(Programs, self))
        self.has_nests = any(node.op in NESTS for node in walk(self.step.roots))
        self.has_lookups = bool(lookups_of(self.step))

    def rewritten(self, step: Step) -> "Loop":
        """For a step with the same inputs and outputs, and perhaps more in the loop's own dtype."""
        inputs, outputs = (
            (*known, *[self.dtype] * (len(nodes) - len(known)))
            for known, nodes in ((self.precision.inputs, step.inputs), (self.precision.outputs, step.outputs))
        )
        return _loop(step, self.precision._replace(inputs=inputs, outputs=outputs))


class Given(NamedTuple):
    """The outputs and final states that backward is given a gradient for."""

    outputs: tuple[int, ...]
    states: tuple[int, ...]


class Programs:
    """A loop's forward and backward programs, for one choice of what needs a gradient and what is saved."""

    def __init__(self, loop: Loop, wanted: tuple[bool, ...], recompute: bool) -> None:
        """`wanted` says which inputs, then which initial states, need a gradient."""
        self.loop, self.wanted, self.recompute, step = loop, wanted, recompute, loop.step
        self.moving = active(step, [node for node, needs in zip(step.inputs + step.state, wanted) if needs])
        self.differentiable = everything = Given(
            tuple(i for i, y in enumerate(step.outputs) if y in self.moving),
            tuple(i for i, pair in enumerate(zip(step.state, step.next)) if not self.moving.isdisjoint(pair)),
        )
        gradients = self._gradients(everything)
        formats = bool(loop.precision.saved), loop.precision.repeats_sums
        self.tape: Tape = {} if recompute else choose_tape(step, gradients, *formats)
        self.tape_size = record_size(self.tape)
        targets = [store.target for store in backward_program(step, gradients, self.tape).stores]
        self.checkpointed: tuple[Node, ...] = tuple(
            t.of for t in targets if isinstance(t, Next) and t.of.role is Role.STATE
        )
        self.checkpoint_size = sum(node.size for node in self.checkpointed)
        self.passes = [None, everything] if any(everything) else [None]  # forward, and the fullest backward

    def tape_format(self, node: Node) -> torch.dtype:
        saved = self.loop.precision.saved
        return saved if saved and is_sum_of_products(node) else self.loop.dtype

    def _gradients(self, given: Given) -> Program:
        step = self.loop.step
        return differentiate(step, self.moving, given.outputs, live_states(step, self.moving, *given))

    def program(self, given: Given | None) -> Program:
        """The forward program or, with `given`, the backward one."""
        if given is None:
            return forward_program(self.loop.step, self.tape)
        return backward_program(self.loop.step, self._gradients(given), self.tape)


compile_step = functools.lru_cache(512)(CompiledStep)
_loop = functools.lru_cache(256)(Loop)
