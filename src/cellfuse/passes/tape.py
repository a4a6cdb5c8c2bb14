"""Choose what forward saves for backward, and build both programs.

Backward works on a block of steps at a time. It first replays the block from a checkpoint of the
state, so it needs no saved state, and no output that the user may have edited. The tape only has
to spare that replay its products: it is the smallest set of values that cuts every product off
from what backward reads, and of equal sets the one that leaves least to compute again.

    LSTM: the four gates; c, tanh(c) and h are replayed.       With `recompute`: nothing.

A tape in 16 bits takes the set nearest to the products instead. Forward may round their sums, as autocast
does, but not a gate: in bfloat16 there is no number between 0.996 and 1.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate

from cellfuse.ir import build, views
from cellfuse.ir.graph import Next, Output, Program, Step, Store
from cellfuse.ir.node import REDUCTIONS, Node, Op, Pointwise, Port, Role, reachable, users, walk
from cellfuse.ir.ops import OPS
from cellfuse.passes.flow import Capacities, saturate

Tape = dict[Node, int]  # a saved value, and its offset in the record of a token
_SUMS = (Op.SUM, Op.CUMSUM, Op.CONTRACT, Op.SCATTER)
_MIN_DEPTH = 16
_MIN_EXPANSION = 4  # how many times larger than its sources an expanded value is


def record_size(tape: Tape) -> int:
    return sum(node.size for node in tape)


def _without_markers(program: Program) -> Program:
    new = build.rewrite(program.roots, lambda node, args: args[0] if OPS[node.op].is_marker else None)
    return program.mapped(new)


def forward_program(step: Step, tape: Tape) -> Program:
    stores = [Store(Next(s), views.dense(s.shape), new) for s, new in zip(step.state, step.next)]
    stores += [Store(Output(i), views.dense(y.shape), y) for i, y in enumerate(step.outputs)]
    saved = [Store(Port(Role.TAPE, offset), views.dense(n.shape), n) for n, offset in tape.items()]
    return Program(_without_markers(Program(tuple(stores))).stores + tuple(saved))


def backward_program(step: Step, gradients: Program, tape: Tape) -> Program:
    """`gradients` reading from `tape`, plus the replay of each state that it still needs."""
    loads = {node: build.port(Role.TAPE, offset, node.shape) for node, offset in tape.items()}
    replays = forward_program(step._replace(outputs=()), {}).stores
    gradients = _without_markers(gradients)
    new = build.rewrite(gradients.roots + [store.value for store in replays], lambda node, _: loads.get(node))
    gradients = gradients.mapped(new)
    needed = _with_replays(gradients.roots, {s: new[store.value] for s, store in zip(step.state, replays)})
    kept = Program(tuple(store for s, store in zip(step.state, replays) if s in needed)).mapped(new)
    return Program(kept.stores + gradients.stores, gradients.outers)


def _with_replays(roots: Sequence[Node], updates: dict[Node, Node]) -> set[Node]:
    """What `roots` depend on, at this step or through the state at earlier ones."""
    return reachable(roots, lambda node: (updates[node],) if node in updates else node.args)


def is_sum_of_products(node: Node) -> bool:
    """With any biases."""
    addends = [n for n in walk([node], lambda n: n.op is not Pointwise.ADD) if n.op is not Pointwise.ADD]
    return all(n.op is Op.MATMUL or views.unwrap(n)[0].role is Role.SHARED for n in addends)


def choose_tape(
    step: Step, gradients: Program, near_products: bool = False, repeats_sums: bool = True
) -> Tape:
    forward, gradients = forward_program(step, {}), _without_markers(gradients)
    nodes = walk(forward.roots)
    known = set(nodes)
    read = [node for node in walk(gradients.roots, known.__contains__) if node in known]
    updates = {state: store.value for state, store in zip(step.state, forward.stores)}
    needed = _with_replays(read, updates)
    read += [new for state, new in updates.items() if state in needed]
    large = expanded_values(nodes)
    costly = [n for n in nodes if _is_product(n) or (n.op in REDUCTIONS and n.args[0] in large)]
    if not repeats_sums and any(node.op in _SUMS for node in nodes):
        # Backward would look for a saved maximum among values that it may have rounded differently.
        tests = [node for node in walk([*gradients.roots, *needed]) if node.op == "eq"]
        sought = {views.unwrap(arg)[0] for test in tests for arg in test.args}
        costly = [node for node in costly if not (node.op is Op.MAX and node in sought)]
    marks = tuple(node for node in walk(step.roots) if node.op is Pointwise.RECOMPUTED)
    marked = {views.unwrap(n)[0] for n in forward_program(step._replace(state=(), outputs=marks), {}).roots}
    # Nor is anything saved in a marked value's stead.
    stored = set(forward.roots)
    for node, using in reversed(users(nodes).items()):
        if using and marked.issuperset(using) and node not in stored:
            marked.add(node)
    saved = [node for node in _minimum_cut(nodes, costly, read, near_products) if node not in marked]
    saved.sort(key=lambda node: -node.size)  # so that wide values keep the alignment of the record
    return dict(zip(saved, accumulate((node.size for node in saved), initial=0)))


def _is_product(node: Node) -> bool:
    """A shallow contraction is quicker to repeat than to save."""
    return node.op is Op.MATMUL or (node.op is Op.CONTRACT and math.prod(node.attr.depth) >= _MIN_DEPTH)


def expanded_values(nodes: list[Node]) -> set[Node]:
    """Pointwise values far larger than what they are made from, like tanh(keys + query).

    Computing them again is cheaper than keeping them.
    """
    origin: dict[Node, int] = {}
    for node in nodes:
        if node.op is Op.CONST or node.role in (Role.ROW, Role.SHARED):
            origin[node] = 0
        elif node.args and (node.is_pointwise or node.op is Op.VIEW):
            origin[node] = min(node.size, max(origin.get(arg, arg.size) for arg in node.args))
        else:
            origin[node] = node.size
    computed = (node for node in nodes if node.is_pointwise and node.op is not Pointwise.COPY)
    return {node for node in computed if origin[node] * _MIN_EXPANSION <= node.size}


def _minimum_cut(nodes: list[Node], sources: list[Node], sinks: list[Node], near_sources: bool) -> list[Node]:
    """The nodes of least total size that every path from a source to a sink meets: a maximum flow.

    The cut found lies nearest to where the flow starts, which is at the sinks unless it is `near_sources`.
    """
    unlimited = 1 << 60
    index = {node: 2 * i + 2 for i, node in enumerate(nodes)}  # flow enters at i and leaves at i + 1
    start, goal = 0, 1
    capacity: Capacities = defaultdict(lambda: defaultdict(int))
    for node, i in index.items():
        capacity[i][i + 1] = unlimited if node.op is Op.VIEW else node.size
        for arg in node.args:
            earlier, later = (index[arg], i) if near_sources else (i, index[arg])
            capacity[earlier + 1][later] = unlimited
    for node in sources if near_sources else sinks:
        capacity[start][index[node]] = unlimited
    for node in sinks if near_sources else sources:
        capacity[index[node] + 1][goal] = unlimited
    reached = saturate(capacity, start, goal)
    return [node for node, i in index.items() if i in reached and i + 1 not in reached]
