"""GPUs, and the ways that a loop can be laid out on one.

A program takes a tile of rows through the steps. The programs that share a tile are its members; they
split the units of each product, and meet at a barrier wherever the schedule has one.
"""

import enum
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from cellfuse.schedule.stages import Phase, Product, Schedule, Stage

TILE_ROWS = 16  # the most in a tile. Tensor cores take as long over fewer
MAX_GATES = 4  # in one wide product
_TILE_SHARE = 0.25  # of the registers, for the sums of one product
_WEIGHT_SHARE = 0.85  # of the shared memory, which all of them pass through
_ROOMY = 4  # elements of a tile for each thread; larger tiles leave registers for the state alone
_REGISTER_SHARE = 0.4  # for weights that stay in the registers


class Gpu(NamedTuple):
    name: str
    arch: int  # 80 for sm_80
    shared_bytes: int  # for one program
    multiprocessors: int
    registers: int = 65536  # of one multiprocessor
    is_interpreted: bool = False  # Triton's interpreter stands in for it, and runs programs in turn
    allows_tf32: bool = False


NAMED = {
    "A100": Gpu("A100", 80, 163 << 10, 108),
    "A10": Gpu("A10", 86, 99 << 10, 72),
    "L4": Gpu("L4", 89, 99 << 10, 58),
    "H100": Gpu("H100", 90, 227 << 10, 132),
}
NAMED |= {f"sm_{gpu.arch}": gpu for gpu in NAMED.values()}


class Keep(enum.IntEnum):
    """What a loop keeps in registers from step to step. Each includes those before it."""

    STATE = 0
    SUMS = 1  # of the gradients of biases and the like; and inputs, which it loads a step early
    WEIGHTS = 2  # otherwise resident ones stay in shared memory


class Layout(NamedTuple):
    algorithm: str
    members: int
    warps: int
    keeps: Keep = Keep.SUMS
    rows: int = TILE_ROWS  # of a tile

    @property
    def is_resident(self) -> bool:
        """Whether a program loads its weights once, before the first step."""
        return self.algorithm != "standard"

    def units(self, width: int) -> int:
        """How many of a phase's units one member takes."""
        return max(16 if self.members == 1 else 8, power_of_two(-(-width // self.members)))

    @property
    def own_rows(self) -> int:
        """How many of a tile's rows one member takes in a phase that needs whole rows."""
        return power_of_two(-(-self.rows // self.members))


def power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def gate_groups(product: Product) -> list[Product]:
    return [Product(product.parts[i : i + MAX_GATES]) for i in range(0, len(product.parts), MAX_GATES)]


def segments(stage: Stage, layout: Layout) -> list[list[Phase]]:
    """The runs of phases that members can take without meeting."""
    runs: list[list[Phase]] = []
    for phase in stage.phases:
        if not runs or (phase.barrier and layout.members > 1):
            runs.append([])
        runs[-1].append(phase)
    return runs


def _groups(phase: Phase) -> list[tuple[int, int]]:
    """The gates, with any padding, and the depth of each of its wide products."""
    groups = [group for product in phase.products for group in gate_groups(product)]
    return [(power_of_two(len(group.parts)), group.depth) for group in groups]


def candidates(
    schedules: Sequence[Schedule], gpu: Gpu, weight_bytes: int, algorithm: str, batch: int | None = None
) -> Iterator[Layout | str]:
    """Layouts worth compiling, best first, and between them the reasons why others are not.

    With a `batch`, tiles have as few of its rows as still lets all programs run at once.
    """
    loops = [stage for schedule in schedules for stage in schedule.stages if stage.direction]
    widest = max((phase.width or 1 for stage in loops for phase in stage.phases), default=1)
    room = int(gpu.shared_bytes * _WEIGHT_SHARE)

    def problem(layout: Layout) -> str | None:
        if layout.members > gpu.multiprocessors:
            return f"{layout.members} programs outnumber the {gpu.multiprocessors} multiprocessors"
        for phase in (phase for stage in loops for phase in stage.phases):
            gates = max((gates for gates, _ in _groups(phase)), default=1)
            if gates * layout.units(phase.width or 1) * layout.rows > gpu.registers * _TILE_SHARE:
                return f"a width of {phase.width} is too much for {layout.members} program(s)"
        if held(layout) > room:
            return f"a program would hold {held(layout):,} bytes of weights, and has room for {room:,}"
        return None

    def held(layout: Layout) -> int:
        def count(phase: Phase) -> int:
            return sum(gates * depth * layout.units(phase.width or 1) for gates, depth in _groups(phase))

        return max((sum(map(count, stage.phases)) for stage in loops), default=0) * weight_bytes

    def height(members: int) -> int:
        teams = max(gpu.multiprocessors // members, 1)
        return min(power_of_two(-(-batch // teams)), TILE_ROWS) if batch else TILE_ROWS

    for name, counts in (
        ("small_h", [1]),
        ("persistent", [-(-widest // units) for units in (16, 8, 32, 64)]),
    ):
        if algorithm not in ("auto", name):
            continue
        layouts = [Layout(name, members, warps=8, rows=height(members)) for members in dict.fromkeys(counts)]
        fitting = [layout for layout in layouts if problem(layout) is None]
        for layout in fitting:
            is_roomy = layout.units(widest) * layout.rows <= _ROOMY * 32 * layout.warps
            if is_roomy and weight_bytes == 2 and 0 < held(layout) <= 4 * gpu.registers * _REGISTER_SHARE:
                yield layout._replace(keeps=Keep.WEIGHTS)
            yield from [layout] * is_roomy
            yield layout._replace(keeps=Keep.STATE)
        if not fitting:
            yield f"{name}: {problem(layouts[0])}"
    if algorithm in ("auto", "standard"):
        yield from (
            Layout("standard", -(-widest // units), warps) for units, warps in ((32, 4), (16, 4), (16, 8))
        )
