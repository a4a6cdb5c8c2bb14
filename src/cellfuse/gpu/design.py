"""All that is fixed about one pass on a GPU, forward or backward, before a layout is chosen."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import torch

from cellfuse.compile import Given, Loop, Programs
from cellfuse.gpu.gemms import Gemms, plan_gemms
from cellfuse.gpu.layouts import Gpu
from cellfuse.ir import views
from cellfuse.ir.check import check
from cellfuse.ir.node import Node, Port
from cellfuse.ir.precision import Precision
from cellfuse.passes.products import fuse_products, materialize_operands
from cellfuse.passes.segment import segment
from cellfuse.schedule.phases import schedule
from cellfuse.schedule.sharing import share
from cellfuse.schedule.stages import Schedule


class Place(NamedTuple):
    """Where a value lies in each record of one of a pass's arrays."""

    array: str
    offset: int


class Array(NamedTuple):
    dtype: torch.dtype
    record: int  # elements for each row or token


@dataclass(eq=False)
class Design:
    gpu: Gpu
    programs: Programs
    is_backward: bool
    schedule: Schedule
    gemms: Gemms
    tape: dict[int, Place]  # by the number of the port
    tapes: dict[str, Array]
    rounded: set[Node]  # forward goes on with these as the tape holds them, so that the replay is exact

    @property
    def precision(self) -> Precision:
        return self.programs.loop.precision


@functools.lru_cache(256)
def for_gpu(programs: Programs) -> Programs:
    """The same loop with its norms cut into gates, which then stay in registers, and with a 16-bit tape."""
    return _gpu_loop(programs.loop).programs(programs.wanted, programs.recompute)


@functools.lru_cache(256)
def _gpu_loop(loop: Loop) -> Loop:
    products = loop.precision.products
    precision = loop.precision._replace(
        saved=products if products.itemsize == 2 else None, repeats_sums=False
    )
    return Loop(segment(loop.step, through_sums=True), precision)


@functools.lru_cache(512)
def design_of(gpu: Gpu, programs: Programs, given: Given | None) -> Design:
    """Of the forward pass or, with `given`, of the backward one."""
    program = materialize_operands(fuse_products(programs.program(given), hoist=True, with_biases=False))
    check(program.roots)
    order = schedule(program, hoist=True, lean_loops=True)
    # Outside the loops there are tokens enough to share out.
    order.stages = [own if own.direction else plain for plain, own in zip(order.stages, share(order).stages)]
    gemms, compute = plan_gemms(order, programs.loop.precision), programs.loop.dtype

    tape, tapes = {}, {"tape": Array(compute, 0), "half_tape": Array(programs.loop.precision.products, 0)}
    for node, port in programs.tape.items():
        name = "tape" if programs.tape_format(node) is compute else "half_tape"
        tape[port] = Place(name, tapes[name].record)
        tapes[name] = tapes[name]._replace(record=tapes[name].record + node.size)
    saved = [store for store in program.stores if isinstance(store.target, Port)]
    halves = [value for target, _, value in saved if tape[target.number].array == "half_tape"]  # type: ignore[union-attr]
    rounded = {views.unwrap(value)[0] for value in halves}  # a product with padded rows is saved as a view
    return Design(gpu, programs, given is not None, order, gemms, tape, tapes, rounded)
