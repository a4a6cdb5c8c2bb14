"""Adapt a schedule to workers that share rows and split the weights, and place their barriers.

A worker takes a range of units through the products of all gates and through the cell, with no
barrier between the two. Only an epilogue that needs whole rows, such as a norm, waits for all.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator

from cellfuse.ir import views
from cellfuse.ir.contraction import factors, sizes_of
from cellfuse.ir.graph import Gradient, Next
from cellfuse.ir.node import Node, Op, Pointwise, Role, Shape, Window
from cellfuse.schedule.stages import Phase, Product, Schedule, Stage, Sweep

# Outside the loop there are many tokens to share out, which is better than slivers of a narrow product.
MIN_SHARED_WIDTH = 128
MIN_SLAB_WORK = 1 << 13  # of a sweep that is worth a barrier, in pointwise ops on one element
# A buffer, how workers own their parts of it (None: they don't), and whether it is written.
_Access = tuple[object, Hashable | None, bool]


def share(schedule: Schedule, by_slabs: bool = False) -> Schedule:
    """With `by_slabs`, workers also share large sweeps of one row along their first axis."""
    stages = []
    for stage in schedule.stages:
        phases = [part for phase in stage.phases for part in _by_units(phase, bool(stage.direction))]
        if by_slabs and stage.direction:
            phases = [part for phase in phases for part in _by_slabs(phase)]
        _place_barriers(phases, repeats=3 if stage.direction else 1)
        stages.append(Stage(stage.name, stage.direction, stage.carries, phases))
    return Schedule(stages, schedule.outers, schedule.totals)


def _by_slabs(phase: Phase) -> list[Phase]:
    """Each sweep that can be shared becomes a phase. A small one follows suit if a large one is like it."""
    if phase.width:
        return [phase]
    counts = {sweep.shape[0] for sweep in phase.sweeps if _has_slabs(sweep) and sweep.work >= MIN_SLAB_WORK}
    parts: list[Phase] = []
    for sweep in phase.sweeps:
        if _has_slabs(sweep) and sweep.shape[0] in counts:
            parts.append(Phase([], [sweep], slabs=sweep.shape[0]))
        elif parts and not parts[-1].slabs:
            parts[-1].sweeps.append(sweep)
        else:
            parts.append(Phase([], [sweep]))
    return parts if counts else [phase]


def _has_slabs(sweep: Sweep) -> bool:
    if len(sweep.shape) < 2 or any(write.axis == 0 for write in sweep.writes):
        return False
    # Sums that may overlap must stay with one worker.
    if sweep.nest and sweep.nest.op is Op.SCATTER:
        return False
    added = [w for w in sweep.writes if isinstance(w.into, Gradient) and w.combine is Pointwise.ADD]
    owners = {(w.into, _slab_owner(sweep.shape, w.window) or w) for w in added}
    return len(owners) == len({w.into for w in added})


def _slab_owner(shape: Shape, window: Window) -> Hashable | None:
    """Equal for two windows whose slabs lie in the same runs of a buffer. None if they lie in no runs."""
    stride, (low, high) = (
        window.strides[0],
        views.extent(shape[1:], Window(window.offset, window.strides[1:])),
    )
    return (shape[0], stride, low // stride) if stride > 0 and low // stride == (high - 1) // stride else None


def _slab_accesses(sweep: Sweep) -> Iterator[tuple[object, Hashable | None, bool]]:
    if sweep.nest and sweep.nest.op is Op.CONTRACT:
        shape = sizes_of(sweep.nest)
        for factor in factors(sweep.nest):
            yield views.unwrap(factor.node)[0], _slab_owner(shape, factor.window(len(shape))), False
    else:
        for base, window in map(views.unwrap, sweep.loads()):
            yield base, None if sweep.nest else _slab_owner(sweep.shape, window), False
    yield from ((write.into, _slab_owner(sweep.shape, write.window), True) for write in sweep.writes)


def _accesses(phase: Phase) -> Iterator[_Access]:
    found: Iterable[_Access] = (
        _slab_accesses(phase.sweeps[0])
        if phase.slabs
        else (
            *((node, phase.width if own else None, False) for node, own in phase.reads()),
            *((into, phase.width if own else None, True) for into, own in phase.writes()),
        )
    )
    for into, owner, writes in found:
        if isinstance(into, (Node, Next)) or (isinstance(into, Gradient) and into.of.role is Role.ROW):
            yield into.of if isinstance(into, Next) else into, owner, writes


def _by_units(phase: Phase, in_loop: bool) -> list[Phase]:
    widths = [part.attr[0].n for product in phase.products for part in product.parts]
    if not in_loop and max(widths, default=0) < MIN_SHARED_WIDTH:
        return [Phase(phase.products, phase.sweeps)]
    parts: dict[int, Phase] = {}
    for product in phase.products:
        groups = defaultdict(list)
        for part in product.parts:
            groups[part.attr[0].n].append(part)
        for width, group in groups.items():
            parts.setdefault(width, Phase([], [], width)).products.append(Product(group))
    if not _is_unitwise(phase):
        return [*parts.values(), Phase([], phase.sweeps)]
    for sweep in phase.sweeps:
        parts.setdefault(sweep.shape[0], Phase([], [], sweep.shape[0])).sweeps.append(sweep)
    return list(parts.values())


def _is_unitwise(phase: Phase) -> bool:
    """Whether each unit of the epilogue needs, of this phase's results, only that unit of the products."""
    products = {part for product in phase.products for part in product.parts}
    results = {write.into for sweep in phase.sweeps for write in sweep.writes}
    for sweep in phase.sweeps:
        if len(sweep.shape) != 1 or sweep.nest or any(write.axis >= 0 for write in sweep.writes):
            return False
        for node in sweep.loads():
            base = views.unwrap(node)[0]
            if base in results or (base in products and node is not base):
                return False
    # Writes that overlap, such as zeros and the pieces on top of them, must stay with one worker.
    owners = defaultdict(list)
    for sweep in phase.sweeps:
        for _, into, window, combine, _ in sweep.writes:
            if isinstance(into, Gradient) and combine is Pointwise.ADD:
                owners[into].append((sweep.shape, window))
            elif isinstance(into, Node) and into.op is Op.ASSEMBLE and not views.covers(into):
                return False
    return all(len(set(windows)) == 1 for windows in owners.values())


def _place_barriers(phases: list[Phase], repeats: int) -> None:
    """Workers meet before a phase that touches what another worker has touched since they last met."""
    pending: dict[object, set[tuple[Hashable | None, bool]]] = defaultdict(set)
    for phase in phases * repeats:
        accesses = list(_accesses(phase))
        phase.barrier = phase.barrier or any(
            (writes or other_writes) and (owner is None or owner != other_owner)
            for buffer, owner, writes in accesses
            for other_owner, other_writes in pending[buffer]
        )
        if phase.barrier:
            pending.clear()
        for buffer, owner, writes in accesses:
            pending[buffer].add((owner, writes))
