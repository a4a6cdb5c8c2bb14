"""Choose a layout by compiling it: spills and shared memory vary too much to be predicted."""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from cellfuse.compile import Given, Programs
from cellfuse.errors import Refusal
from cellfuse.gpu.design import design_of
from cellfuse.gpu.emit.kernels import Kernels, emit_kernels
from cellfuse.gpu.layouts import Gpu, Keep, Layout, candidates

_KEPT = ("the state", "state and sums", "state, sums and weights")
_RESIDENT_RIVALS = 3


class Choice(NamedTuple):
    layout: Layout
    reasons: tuple[str, ...]


@functools.lru_cache(512)
def kernels_of(gpu: Gpu, programs: Programs, given: Given | None, layout: Layout) -> Kernels:
    return emit_kernels(design_of(gpu, programs, given), layout)


def layouts_of(
    gpu: Gpu, programs: Programs, algorithm: str, batch: int | None = None
) -> Iterator[Layout | str]:
    """Those worth compiling, best first, and between them the reasons why others are not."""
    schedules = [design_of(gpu, programs, given).schedule for given in programs.passes]
    return candidates(schedules, gpu, programs.loop.precision.products.itemsize, algorithm, batch)


def label_of(layout: Layout) -> str:
    label = f"{layout.algorithm}, {layout.members} program(s) of {layout.warps} warps"
    return f"{label} for each {layout.rows} row(s), {_KEPT[layout.keeps]} in registers"


@functools.lru_cache(512)
def choose(gpu: Gpu, programs: Programs, algorithm: str) -> Choice:
    """The static choice. It serves forward and backward, so that backward's replay rounds as forward did."""
    reasons = []
    spilling: Layout | None = None
    for layout in layouts_of(gpu, programs, algorithm):
        if isinstance(layout, str):
            reasons.append(layout)
            continue
        problem, can_run = _problem(gpu, programs, layout)
        reasons.append(f"{label_of(layout)}: {problem or 'chosen'}")
        if not problem:
            return Choice(layout, tuple(reasons))
        if can_run and (algorithm != "auto" or not layout.is_resident):
            spilling = layout
    if spilling is None:
        raise Refusal(f"algorithm={algorithm!r} cannot run it on {gpu.name}: {'; '.join(reasons)}")
    return Choice(spilling, (*reasons, "nothing runs without spills, so the last of these is used"))


@functools.lru_cache(512)
def rivals(gpu: Gpu, programs: Programs, algorithm: str, batch: int) -> tuple[Layout, ...]:
    """The layouts that are worth timing: the static choice, and then a few that fit and suit the batch."""
    chosen = choose(gpu, programs, algorithm).layout
    layouts = [own for own in layouts_of(gpu, programs, algorithm, batch) if isinstance(own, Layout)]
    # Of those that differ only in what they keep in registers, the first that fits is never the slower.
    families = [[*own] for key, own in itertools.groupby(layouts, _family) if key != _family(chosen)]
    # Each takes seconds to compile. `standard` may win where the teams would take many turns.
    few = [own for own in families if own[0].is_resident][:_RESIDENT_RIVALS]
    if batch * chosen.members > gpu.multiprocessors * chosen.rows or not few:
        few += [own for own in families if not own[0].is_resident][:1]

    def first_fitting(family: list[Layout]) -> Layout | None:
        return next((own for own in family if not _problem(gpu, programs, own)[0]), None)

    for layout, given in itertools.product(itertools.chain(*few), programs.passes):
        with contextlib.suppress(Exception):  # `_problem` will meet it again
            kernels_of(gpu, programs, given, layout)  # so that the threads only compile
    with ThreadPoolExecutor() as pool:
        return chosen, *filter(None, pool.map(first_fitting, few))


def _family(layout: Layout) -> Layout:
    return layout._replace(keeps=Keep.STATE)


def _problem(gpu: Gpu, programs: Programs, layout: Layout) -> tuple[str | None, bool]:
    """What speaks against a layout once it is compiled, and whether it could run all the same."""
    try:
        shared, spilled = (0, 0) if gpu.is_interpreted else _needs(programs, layout, gpu)
    except Exception as error:  # Triton and its tools raise all kinds
        return f"does not compile: {error!r:.300}", False
    if shared > gpu.shared_bytes:
        return f"needs {shared:,} bytes of shared memory, and {gpu.shared_bytes:,} exist", False
    return f"spills {spilled:,} bytes of registers" if spilled else None, True


def _needs(programs: Programs, layout: Layout, gpu: Gpu) -> tuple[int, int]:
    """The bytes of shared memory and of spills of the first kernel that has too many of either."""
    from cellfuse.gpu import toolchain

    for given in programs.passes:
        for source in kernels_of(gpu, programs, given, layout).loop_sources:
            compiled = toolchain.compile_for(source, gpu.arch)
            if compiled.shared_bytes > gpu.shared_bytes or compiled.spilled_bytes:
                return compiled.shared_bytes, compiled.spilled_bytes
    return 0, 0
