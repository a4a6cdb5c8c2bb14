"""Custom cells drawn at random, from the parts that published cells are made of.

Each is written once, for torch and JAX. Activations are smooth and the recurrent weights small, so that
rounding errors die out and the contenders can be compared after thousands of steps.
"""

import random
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks import random_shapes
from benchmarks.peers.hoisted import Hoisted
from benchmarks.workloads import Workload

# Each way to update the state, and the number of gates that it takes from the first product.
UPDATES = {"leaky": 1, "deep": 2, "gated": 2, "reset": 3, "coupled": 3, "peephole": 4, "memory": 4}
MIXINGS = ("sum", "product")  # of the input's part and the state's
NORMS = (None, "layer", "rms")
ACTIVATIONS = ("tanh", "softsign", "sin")
_WITH_MEMORY = ("coupled", "peephole", "memory")
_STEP_COST = 3  # a loop over a custom cell takes so many times as long for a step as torch's own modules
_EPSILON = 1e-2  # of the norms; it bounds their gain where a row has only a few units


class Design(NamedTuple):
    update: str
    mixing: str
    norm: str | None
    activation: str

    def __str__(self) -> str:
        return "/".join(filter(None, self))


@dataclass(frozen=True, kw_only=True)
class CellWorkload(Workload):
    design: Design


def draw(count: int, seed: int) -> list[CellWorkload]:
    """A larger `count` adds rows after the same first ones."""
    generator, workloads = random.Random(f"cells {seed}"), []
    while len(workloads) < count:
        design = Design(*(generator.choice(list(own)) for own in (UPDATES, MIXINGS, NORMS, ACTIVATIONS)))
        sizes = random_shapes.draw_sizes(generator)
        workload = CellWorkload(str(len(workloads) + 1), str(design), **sizes, design=design)
        if random_shapes.is_affordable(workload, UPDATES[design.update], _STEP_COST):
            workloads.append(workload)
    return workloads


def parameters(workload: CellWorkload) -> dict[str, Tensor]:
    """Only those that the cell uses."""
    (update, mixing, norm, _), size = workload.design, workload.H
    width = UPDATES[update] * size

    def uniform(*shape: int, bound: float = 0.5) -> Tensor:
        return torch.empty(shape).uniform_(-bound, bound)

    p = {
        "weight_ih": uniform(width, workload.I, bound=workload.I**-0.5),
        "weight_hh": uniform(width - size * (update == "reset"), size, bound=0.5 * size**-0.5),
        "bias": uniform(width, bound=1),
    }
    first = len(p["weight_hh"])
    if update in ("deep", "reset"):
        p["weight_second"] = uniform(size, size, bound=size**-0.5)
    if update in ("leaky", "peephole"):
        p["diagonal"] = uniform(size)
    if mixing == "product":
        p["alpha"] = uniform(first)
    if norm:
        p["gain"], p["shift"] = 0.5 + uniform(first, bound=0.25), uniform(first)
    return p


class RandomCell(Hoisted):
    def __init__(self, design: Design, ops):
        super().__init__(ops)
        self.design = design

    def project(self, p):
        return self.ops.linear(p["x"], p["weight_ih"], p["bias"])

    def first_state(self, p):
        return (self.zeros(p),) * (2 if self.design.update in _WITH_MEMORY else 1)

    def before(self, p):
        weights = {name: weight for name, weight in p.items() if name != "x"}
        return self.project(p), weights, self.first_state(p)

    def step(self, p, a, state):
        ops, update, h = self.ops, self.design.update, state[0]
        if update == "reset":
            a, late = a[:, : -h.shape[1]], a[:, -h.shape[1] :]
        z = self._normalised(p, self._mixed(p, a, h))
        if update in _WITH_MEMORY:
            h, c = self._with_memory(p, z, state[1])
            return h, (h, c)
        if update == "leaky":
            keep, new = p["diagonal"], z
        else:
            keep, new = ops.chunk(z, 2, -1)
        if update == "deep":
            new = (new * ops.sigmoid(new)) @ p["weight_second"].T
        elif update == "reset":
            new = ops.addmm(late, ops.sigmoid(new) * h, p["weight_second"].T)
        new = self._activated(new)
        h = new + ops.sigmoid(keep) * (h - new)
        return h, (h,)

    def _mixed(self, p, a, h):
        if self.design.mixing == "sum":
            return self.ops.addmm(a, h, p["weight_hh"].T)
        return (p["alpha"] * a + 1) * (h @ p["weight_hh"].T) + a

    def _normalised(self, p, z):
        if self.design.norm == "layer":
            return self.ops.layer_norm(z, z.shape[-1:], p["gain"], p["shift"], _EPSILON)
        if self.design.norm == "rms":
            return z * self.ops.rsqrt((z * z).mean(-1, keepdims=True) + _EPSILON) * p["gain"] + p["shift"]
        return z

    def _activated(self, z):
        name = self.design.activation
        return z / (1 + abs(z)) if name == "softsign" else getattr(self.ops, name)(z)

    def _with_memory(self, p, z, c):
        ops, update = self.ops, self.design.update
        forget, new, output, *others = ops.chunk(z, UPDATES[update], -1)
        forget = ops.sigmoid(forget)
        c = forget * c + (ops.sigmoid(others[0]) if others else 1 - forget) * self._activated(new)
        if update == "peephole":
            output = output + p["diagonal"] * c
        return ops.sigmoid(output) * ops.tanh(c), c
