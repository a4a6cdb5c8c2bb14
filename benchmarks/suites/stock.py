"""The stock suite: LSTM, GRU and RNN, against torch, ONNX Runtime and OpenVINO."""

from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

import cellfuse
from benchmarks.peers import onnx_runtimes
from benchmarks.suites.problem import Problem
from benchmarks.workloads import STOCK, Workload
from cellfuse.cli.harness import Contender


class StockProblem(Problem):
    WORKLOADS = STOCK
    PEERS: ClassVar = {"training": ("torch",), "inference": ("torch", "onnxruntime", "openvino")}

    def __init__(self, workload: Workload, training: bool) -> None:
        torch.manual_seed(0)
        self.workload, self.training = workload, training
        self.module = workload.stock_module(nn).train(training)
        self.x = torch.randn(workload.T, workload.B, workload.I)
        self.lengths = None
        if workload.ragged:
            self.lengths = torch.randint((workload.T + 1) // 2, workload.T + 1, (workload.B,))
        width = workload.directions * (workload.proj_size or workload.H)
        self.output_gradient = torch.randn(workload.T, workload.B, width) if training else None

    def flops(self) -> int:
        """Operations in the matrix products. Backward has two products for each one of forward's."""
        tokens = self.workload.T * self.workload.B if self.lengths is None else int(self.lengths.sum())
        weights = sum(weight.numel() for weight in self.module.parameters() if weight.dim() == 2)
        return 2 * tokens * weights * (3 if self.training else 1)

    def contender(self, name: str) -> Contender | None:
        if name in ("cellfuse", "torch"):
            return self.module_contender(name)
        if self.workload.proj_size:  # ONNX's LSTM has no projection.
            return None
        runtime = {"onnxruntime": onnx_runtimes.onnxruntime_peer, "openvino": onnx_runtimes.openvino_peer}[
            name
        ]
        return runtime(self.module, self.x, self.lengths)

    def with_algorithm(self, algorithm: str) -> Contender:
        return self.module_contender("cellfuse", algorithm)

    def _pack(self, padded: Tensor) -> Tensor | PackedSequence:
        if self.lengths is None:
            return padded
        return pack_padded_sequence(padded, self.lengths, enforce_sorted=False)

    def module_contender(self, library: str, algorithm: str = "auto", **settings: Any) -> Contender:
        """The module of "cellfuse" or "torch". The `settings` are those of `as_contender`."""
        build = self.workload.stock_module
        module = build(cellfuse, strict=True, algorithm=algorithm) if library == "cellfuse" else build(nn)
        return self.as_contender(module, **settings)

    def as_contender(
        self,
        module: nn.Module,
        dtype: torch.dtype = torch.float32,
        autocast: torch.dtype | None = None,
        is_padded: bool = False,
    ) -> Contender:
        """`module` has the results of torch's and its parameters, in order. It is given this row's weights.

        Ragged input is a `PackedSequence` or, if `is_padded`, a tensor and its `lengths`.
        """
        weights = self.module.state_dict()
        module.to(dtype).train(self.training).load_state_dict(
            dict(zip(module.state_dict(), weights.values()))
        )
        forward = torch.autocast("cpu", autocast)(module.__call__) if autocast else module
        forward = partial(forward, lengths=self.lengths) if is_padded else forward
        # Results are compared in packed form, whichever form the module is given.
        given, compared = (_unchanged, self._pack) if is_padded else (self._pack, _unchanged)
        x = given(self.x.to(dtype, copy=True))

        def named(result):
            y, state = result[:2]
            tensors = [_values(compared(y)), *(state if isinstance(state, tuple) else [state])]
            return dict(zip(("y", "h_n", "c_n"), tensors))

        if not self.training:
            return Contender(torch.inference_mode()(lambda: forward(x)), named)
        leaves = [_values(x).requires_grad_(), *module.parameters()]
        # Torch's GRU returns float32 under autocast.
        cotangents = {
            kind: _values(given(self.output_gradient.to(kind))) for kind in {dtype, autocast or dtype}
        }

        def train():
            y, state = forward(x)
            values = _values(y)
            return y, state, torch.autograd.grad(values, leaves, cotangents[values.dtype])

        def read(result):
            of_x, *of_weights = result[2]
            gradients = zip(["x", *weights], [_values(compared(of_x)), *of_weights], strict=True)
            return named(result) | {f"gradient of {name}": gradient for name, gradient in gradients}

        return Contender(train, read)


class FrozenProblem(StockProblem):
    """After `freeze`, cellfuse keeps its weights packed, as ONNX Runtime and OpenVINO do."""

    WORKLOADS = tuple(replace(workload, name=f"frozen-{workload.name}") for workload in STOCK)
    PEERS: ClassVar = StockProblem.PEERS | {"training": ()}

    def contender(self, name: str) -> Contender | None:
        if name != "cellfuse":
            return super().contender(name)
        module = self.workload.stock_module(cellfuse, strict=True)
        module.load_state_dict(self.module.state_dict())
        return self.as_contender(cellfuse.freeze(module))


def _values(sequence: Tensor | PackedSequence) -> Tensor:
    return sequence.data if isinstance(sequence, PackedSequence) else sequence


def _unchanged(sequence: Tensor | PackedSequence) -> Tensor | PackedSequence:
    return sequence
