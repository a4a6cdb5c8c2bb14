"""The cells suite: library cells through `scan`, against an eager loop, torch.compile and jax.lax.scan.

cellfuse is given each cell as it stands. The peers run the rewritten forms in `hoisted`.
"""

from collections.abc import Callable
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor

import cellfuse
from benchmarks import random_cells
from benchmarks.peers import hoisted
from benchmarks.suites.problem import TOLERANCE, Problem, torch_contender
from benchmarks.workloads import CELLS, Workload
from cellfuse.cli.harness import Contender


class CellProblem(Problem):
    WORKLOADS = CELLS
    PEERS: ClassVar = dict.fromkeys(("training", "inference"), ("torch", "torch.compile", "jax"))

    def __init__(self, workload: Workload, training: bool) -> None:
        torch.manual_seed(0)
        self.workload = w = workload
        self.training = training
        # Rounding can put one unit on the other side of ReLU's kink, which moves gradients by about 1e-3.
        self.tolerance = 1e-2 if training and w.cell == "LiGRU" else TOLERANCE
        self.cell = w.library_cell().train(training)
        self.x = torch.randn(w.T, w.B, w.I, requires_grad=training)
        self.row_inputs = {}
        if w.memory_length:
            self.row_inputs["memory"] = torch.randn(
                w.B, w.memory_length, w.memory_size, requires_grad=training
            )
        self.leaves = {"x": self.x, **self.row_inputs, **dict(self.cell.named_parameters())}
        self.output_gradient = torch.randn(w.T, w.B, self.cell.output_size) if training else None

    def flops(self) -> int:
        """Operations in the matrix products. Backward has two products for each one of forward's."""
        w = self.workload
        sizes = {name: weight.numel() for name, weight in self.cell.named_parameters() if weight.dim() == 2}
        once = w.memory_length * sizes.pop("key.weight", 0)
        attending = w.memory_length * (sizes.pop("score.weight", 0) + w.memory_size)
        return 2 * w.B * (once + w.T * (attending + sum(sizes.values()))) * (3 if self.training else 1)

    def contender(self, name: str) -> Contender:
        if name == "cellfuse":
            return self._torch_contender(self._scan)
        kind = self._for_peers()
        if name == "jax":
            from benchmarks.peers.jax_scan import jax_peer

            return jax_peer(kind, self.leaves, self.output_gradient)
        cell = kind(hoisted.TORCH_OPS)
        if name == "torch":
            return self._torch_contender(partial(cell.loop, cell.step, self.leaves))
        torch.compiler.reset()  # Earlier rows would count towards its limit on recompiling.
        step = torch.compile(cell.step, fullgraph=True, dynamic=False)
        return self._torch_contender(partial(cell.loop, step, self.leaves))

    def _for_peers(self) -> Callable[..., hoisted.Hoisted]:
        return getattr(hoisted, self.workload.cell)

    def _scan(self) -> Tensor:
        state = self.cell.initial_state(self.workload.B, **self.row_inputs)
        step = partial(self.cell, **self.row_inputs) if self.row_inputs else self.cell
        return cellfuse.scan(step, self.x, state, strict=True)[0]

    def _torch_contender(self, forward: Callable[[], Tensor]) -> Contender:
        return torch_contender(forward, self.leaves, self.output_gradient)


class RandomCellProblem(CellProblem):
    """cellfuse is given the whole step, with the product of the input inside it."""

    def __init__(self, workload: random_cells.CellWorkload, training: bool) -> None:
        torch.manual_seed(0)
        self.workload = w = workload
        self.leaves = {"x": torch.randn(w.T, w.B, w.I), **random_cells.parameters(w)}
        for leaf in self.leaves.values():
            leaf.requires_grad_(training)
        self.output_gradient = torch.randn(w.T, w.B, w.H) if training else None

    def flops(self) -> int:
        return 0

    def with_algorithm(self, algorithm: str) -> Contender:
        return self._torch_contender(partial(self._scan, algorithm))

    def _for_peers(self) -> Callable[..., random_cells.RandomCell]:
        return partial(random_cells.RandomCell, self.workload.design)

    def _scan(self, algorithm: str = "auto") -> Tensor:
        cell, p = self._for_peers()(hoisted.TORCH_OPS), self.leaves

        def step(x, state):
            return cell.step(p, cell.project(p | {"x": x}), state)

        return cellfuse.scan(step, p["x"], cell.first_state(p), algorithm=algorithm, strict=True)[0]
