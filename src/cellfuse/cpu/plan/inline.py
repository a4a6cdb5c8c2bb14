"""Move small products into the sweeps that use them.

    product 24 → 24 + 24; over [24]: sigmoid, mul    ==>    over [24]: product, sigmoid, mul

The shared routine costs a call for each tile, a trip through memory for each sum, and a whole vector
for a few columns. Code written for one product's sizes has none of these, but takes longer to compile.
"""

from collections import Counter, defaultdict
from collections.abc import Container

from cellfuse.ir import views
from cellfuse.ir.node import Node
from cellfuse.schedule.buffers import round_up
from cellfuse.schedule.stages import Phase, Product, Schedule, Stage, Sweep, Write

_MAX_BYTES = 48 << 10  # of a product's weights; they are read again for every few rows
_MIN_FILL = 0.9
WIDE = 4  # vectors; a row of that many is work enough alone


def _gains(product: Product, lanes: int, itemsize: int, bundle: int) -> bool:
    """With several rows the shared routine is as quick, unless it leaves lanes empty."""
    width = sum(part.size for part in product.parts)
    is_wasteful = width < min(_MIN_FILL * round_up(width, lanes), WIDE * lanes)
    is_small = len(product.parts[0].shape) <= 1 and product.weight_count * itemsize <= _MAX_BYTES
    return is_small and (bundle == 1 or is_wasteful)


def inline(schedule: Schedule, lanes: int, itemsize: int, bundle: int, narrow: Container[Node]) -> Schedule:
    """Sweeps take one step's rows at a time, so outside the loop this suits only steps of several rows."""
    readers: Counter[Node] = Counter()
    for _, phase in schedule.phases():
        readers.update(buffer for buffer, _ in phase.reads())
    readers.update(views.unwrap(node)[0] for outer in schedule.outers for node in (outer.a, outer.g))

    def takes(stage: Stage, product: Product) -> bool:
        if any(operand in narrow for operand in product.operands):
            return False
        return (bundle > 1 or bool(stage.direction)) and _gains(product, lanes, itemsize, bundle)

    stages = []
    for stage in schedule.stages:
        phases = [
            _inlined(phase, [product for product in phase.products if takes(stage, product)], readers)
            for phase in stage.phases
        ]
        stages.append(Stage(stage.name, stage.direction, stage.carries, phases))
    return Schedule(stages, schedule.outers, schedule.totals)


def _inlined(phase: Phase, products: list[Product], readers: Counter[Node]) -> Phase:
    sweeps = [Sweep(sweep.shape, sweep.nodes, list(sweep.writes), nest=sweep.nest) for sweep in phase.sweeps]
    loads: dict[Node, list[tuple[Sweep, Node]]] = defaultdict(list)
    for sweep in sweeps:
        for node in sweep.loads():
            loads[views.unwrap(node)[0]].append((sweep, node))
    alone: dict[object, Sweep] = {}  # for results that are first read in another arrangement
    for part in (part for product in products for part in product.parts):
        uses = loads[part]
        is_direct = (
            bool(uses)
            and not uses[0][0].nest
            and all(node is part for sweep, node in uses if sweep is uses[0][0])
        )
        home = uses[0][0] if is_direct else alone.setdefault(part.shape, Sweep(part.shape))
        home.products.append(part)
        if readers[part] > is_direct:
            home.writes.append(Write(part, part, views.dense(part.shape)))
    taken = set(products)
    return Phase([p for p in phase.products if p not in taken], [*alone.values(), *sweeps])
