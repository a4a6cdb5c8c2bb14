"""From a program to a schedule.

Products leave the recurrence wherever they can: into the stage before it if they need no state, into
the one after it if no state needs them. Within a stage, a product whose operand is not ready starts
a new phase, and a value needed in another arrangement (a sum, a view) starts a new sweep.
"""

from collections import defaultdict

from cellfuse.ir import build, views
from cellfuse.ir.graph import Gradient, Next, Program, Store
from cellfuse.ir.node import NESTS, REDUCTIONS, Node, Op, Pointwise, Role, Window, downstream, walk
from cellfuse.passes.tape import expanded_values
from cellfuse.schedule.stages import Phase, Product, Schedule, Stage, Sweep, Total, Write

_STAGES = (("before", 0), ("loop", 1), ("after", 0), ("gradient loop", -1), ("after the gradient loop", 0))
_LOOPS = {Role.STATE: 1, Role.STATE_GRAD: 3}
_CHEAP = (Op.INPUT, Op.VIEW, Op.MATMUL, Pointwise.ADD, Pointwise.SUB, Pointwise.MUL, Pointwise.COPY)
Time = tuple[int, int]  # the phase, and the sweep within it


def schedule(program: Program, hoist: bool, lean_loops: bool = False) -> Schedule:
    """A schedule for workers that own whole rows. `cellfuse.schedule.sharing` adapts it to others.

    With `lean_loops`, reductions of vectors and work on the input alone leave the loops as products do.
    """
    nodes = walk(program.roots)
    expanded = expanded_values(nodes)
    leaving = {node for node in nodes if node.op is Op.MATMUL}
    if lean_loops:
        leaving.update(node for node in nodes if node.op in REDUCTIONS and not node.shape)
    ranks = _ranks(program, nodes, hoist, leaving)
    if lean_loops:
        leaving.update(_input_work(nodes, ranks) - expanded)
        # What else needs no state is quicker to compute again than to pass from stage to stage.
        expanded |= {node for node in nodes if node.is_pointwise and not ranks[node]} - leaving
    scheduler = _Scheduler(expanded)
    operands = [views.unwrap(node)[0] for outer in program.outers for node in (outer.a, outer.g)]
    stages = []
    for rank, (name, direction) in enumerate(_STAGES):
        stores = [store for store in program.stores if (_loop_of(store) or ranks[store.value]) == rank]
        kept = [node for node in (*(n for n in nodes if n in leaving), *operands) if ranks[node] == rank]
        phases = scheduler.stage([write for store in stores for write in _writes(store)], kept)
        if phases:
            carries = [store.target.of for store in stores if isinstance(store.target, Next)]
            stages.append(Stage(name, direction, carries, phases))
    return Schedule(stages, program.outers, tuple(filter(_is_total, program.stores)))


def _is_total(store: Store) -> bool:
    return isinstance(store.target, Gradient) and store.target.of.role is Role.SHARED


def _loop_of(store: Store) -> int | None:
    """The stage of a store that must happen step by step."""
    if isinstance(store.target, Next):
        return _LOOPS[store.target.of.attr.role]
    is_per_row = isinstance(store.target, Gradient) and store.target.of.role is Role.ROW
    return _LOOPS[Role.STATE_GRAD] if is_per_row else None


def _input_work(nodes: list[Node], ranks: dict[Node, int]) -> set[Node]:
    """What the loop takes of values that need no state, unless a few sums and products make them."""
    saved = downstream(nodes, lambda node: node.role in (Role.TAPE, Role.OUTPUT_GRAD))
    varying = downstream(nodes, lambda node: node.role is Role.TOKEN)
    costly = downstream(nodes, lambda node: node in varying and node.op not in _CHEAP)
    taken = {views.unwrap(arg)[0] for node in nodes if ranks[node] for arg in node.args}
    return {node for node in taken & costly - saved if node.is_pointwise and not ranks[node]}


def _ranks(program: Program, nodes: list[Node], hoist: bool, leaving: set[Node]) -> dict[Node, int]:
    """The first stage in which each node can be computed."""
    feeds = {i: set(walk(s.value for s in program.stores if _loop_of(s) == i)) for i in _LOOPS.values()}
    ranks: dict[Node, int] = {}
    for node in nodes:
        rank = _LOOPS.get(node.role) or max((ranks[arg] for arg in node.args), default=0)  # type: ignore[arg-type]
        if node in leaving and rank in feeds:
            rank += node not in feeds[rank]
        elif node.op is Op.MATMUL and rank == 0 and not hoist:
            rank = int(node in feeds[1])
        ranks[node] = rank
    return ranks


def _writes(store: Store) -> list[Write]:
    target, window, value = store
    if _is_total(store):
        return [Write(value, Total(value), views.dense(value.shape), Pointwise.ADD)]
    if isinstance(target, Gradient) and target.of.role is Role.ROW:
        return [Write(value, target, window, Pointwise.ADD)]
    if value.op is Op.ASSEMBLE and views.covers(value):
        return [Write(piece, target, place) for piece, place in views.pieces(value)]
    if (ordered := views.in_order(value, window))[0].shape[-1:] > value.shape[-1:]:
        value, window = ordered  # vectors run along the wider axis
    return [Write(value, target, window)]


def _in_registers(node: Node) -> bool:
    return node.is_pointwise or node.op in (Op.RANDOM, Op.IOTA)


class _Scheduler:
    def __init__(self, expanded: set[Node]) -> None:
        self.expanded = expanded
        self.stored: set[Node] = set()  # have a buffer, or are about to get one
        self.computed_in: dict[Node, tuple[Sweep, Phase]] = {}  # each value's sweep, and that sweep's phase
        self.writes: set[tuple[Sweep, Write]] = set()

    def stage(self, writes: list[Write], kept: list[Node]) -> list[Phase]:
        earlier = self.stored | (self.computed_in.keys() - self.expanded)
        nodes = walk([write.value for write in writes] + kept, earlier.__contains__)
        times: dict[Node, Time] = {}
        jobs: list[tuple[Time, Write]] = []
        products: dict[int, dict[object, Product]] = defaultdict(dict)

        def in_memory(node: Node) -> Time:
            """Give `node` a buffer, and say from when on it can be read there."""
            if node in earlier:
                self._keep(node)
            elif _in_registers(node):
                if node not in self.stored:
                    self.stored.add(node)
                    jobs.append((times[node], _kept(node)))
                return _later(times[node])
            return times[node]

        for node in nodes:
            if node in earlier or not node.args:
                times[node] = (0, 0)
            elif node.is_pointwise:
                times[node] = max(times[arg] for arg in node.args)
            elif node.op is Op.VIEW:
                times[node] = in_memory(node.args[0])
            elif node.op is Op.MATMUL:
                operands = tuple(a for a, _, _ in build.terms(node))
                bases = [views.unwrap(a)[0] for a in operands]
                level = max(in_memory(b)[0] + (b not in earlier and b.op is not Op.INPUT) for b in bases)
                times[node] = (level, 0)
                alike = (operands, tuple(m.k for m in node.attr), node if len(node.shape) > 1 else None)
                products[level].setdefault(alike, Product([])).parts.append(node)
                self.stored.add(node)
            elif node.op in NESTS:
                ready = max(map(in_memory, node.args))
                jobs.append((ready, _kept(node)))
                times[node] = _later(ready)
                self.stored.add(node)
            else:
                own = _own_writes(node, max(times[arg] for arg in node.args))
                jobs += own
                times[node] = _later(own[-1][0])
                self.stored.add(node)
        for node in kept:
            in_memory(node)
        unique = {(write.value, write.into, write.window): write for write in writes}
        jobs += [(times[write.value], write) for write in unique.values()]

        phases = {level: Phase(list(group.values()), []) for level, group in products.items()}
        sweeps: dict[object, Sweep] = {}
        for time, write in sorted(jobs, key=lambda job: job[0]):
            phase, key = phases.setdefault(time[0], Phase([], [])), (time, write.value.shape)
            if write.value is write.into and write.value.op in NESTS:
                phase.sweeps.append(Sweep(write.value.shape, writes=[write], nest=write.value))
                continue
            if key not in sweeps:
                sweeps[key] = Sweep(write.value.shape)
                phase.sweeps.append(sweeps[key])
            self._compute(write, sweeps[key], phase)
        return [phases[level] for level in sorted(phases)]

    def _compute(self, write: Write, sweep: Sweep, phase: Phase) -> None:
        def is_loaded(node: Node) -> bool:
            if not _in_registers(node) or node in sweep.nodes:
                return True
            if node not in self.computed_in or (node is write.into and node in self.expanded):
                return False
            return node not in self.expanded or self.computed_in[node][1] is phase or self._is_written(node)

        for node in walk([write.value], is_loaded):
            if not is_loaded(node):
                sweep.nodes[node] = None
                self.computed_in[node] = sweep, phase
            elif node not in sweep.nodes:
                self._keep(node)
        self._add(write, sweep)

    def _add(self, write: Write, sweep: Sweep) -> None:
        if (sweep, write) not in self.writes:
            self.writes.add((sweep, write))
            sweep.writes.append(write)

    def _is_written(self, node: Node) -> bool:
        return (self.computed_in[node][0], _kept(node)) in self.writes

    def _keep(self, node: Node) -> None:
        """Have the sweep that computed `node` store it too."""
        if node in self.computed_in and not self._is_written(node):
            self.stored.add(node)
            self._add(_kept(node), self.computed_in[node][0])


def _kept(node: Node) -> Write:
    """The write of a value into its own buffer."""
    return Write(node, node, views.dense(node.shape))


def _later(time: Time) -> Time:
    return time[0], time[1] + 1


def _own_writes(node: Node, time: Time) -> list[tuple[Time, Write]]:
    """How a value that never lives in registers gets into its buffer."""
    x, window = node.args[0], views.dense(node.shape)
    if node.op in REDUCTIONS:
        window = Window(0, (*window.strides[: node.attr], 0, *window.strides[node.attr :]))
    if node.op is not Op.ASSEMBLE:
        return [(time, Write(x, node, window, node.op, node.attr))]
    zeros = [] if views.covers(node) else [(time, Write(build.const(0, node.shape), node, window))]
    time = _later(time) if zeros else time
    return zeros + [(time, Write(piece, node, place)) for piece, place in views.pieces(node)]
