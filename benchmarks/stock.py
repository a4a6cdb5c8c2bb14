"""The stock suite: LSTM, GRU and RNN, against torch, ONNX Runtime and OpenVINO."""

from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

import cellfuse
from benchmarks import onnx_peers
from benchmarks.contest import TOLERANCE, Contender
from benchmarks.workloads import STOCK, Workload


class StockProblem:
    """The weights and data of one row, and each library's way to run them."""

    WORKLOADS = STOCK
    PEERS: ClassVar = {"training": ("torch",), "inference": ("torch", "onnxruntime", "openvino")}
    tolerance = TOLERANCE

    def __init__(self, workload: Workload, training: bool) -> None:
        torch.manual_seed(0)
        self.workload, self.training = workload, training
        self.module = self._build(nn)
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
        """None if that library cannot run this row."""
        if name == "torch":
            return self._module_contender(self.module)
        if name == "cellfuse":
            ours = self._build(cellfuse, strict=True)
            ours.load_state_dict(self.module.state_dict())
            return self._module_contender(ours)
        if self.workload.proj_size:  # ONNX's LSTM has no projection.
            return None
        runtime = {"onnxruntime": onnx_peers.onnxruntime_peer, "openvino": onnx_peers.openvino_peer}[name]
        return runtime(self.module, self.x, self.lengths)

    def _build(self, library, **options) -> nn.RNNBase:
        w = self.workload
        if w.proj_size:
            options["proj_size"] = w.proj_size
        module = getattr(library, w.cell)(w.I, w.H, w.num_layers, bidirectional=w.bidirectional, **options)
        return module.train(self.training)

    def _pack(self, padded: Tensor) -> Tensor | PackedSequence:
        if self.lengths is None:
            return padded
        return pack_padded_sequence(padded, self.lengths, enforce_sorted=False)

    def _module_contender(self, module: nn.RNNBase) -> Contender:
        x = self._pack(self.x.clone())
        if not self.training:
            return Contender(torch.inference_mode()(lambda: module(x)), lambda result: _named(*result))
        leaves = {"x": _values(x).requires_grad_(), **dict(module.named_parameters())}
        output_gradient = _values(self._pack(self.output_gradient))

        def train():
            y, state = module(x)
            return y, state, torch.autograd.grad(_values(y), list(leaves.values()), output_gradient)

        def read(result):
            y, state, gradients = result
            return _named(y, state) | {f"gradient of {name}": g for name, g in zip(leaves, gradients)}

        return Contender(train, read)


def _values(sequence: Tensor | PackedSequence) -> Tensor:
    return sequence.data if isinstance(sequence, PackedSequence) else sequence


def _named(y: Tensor | PackedSequence, state: Tensor | tuple[Tensor, Tensor]) -> dict[str, Tensor]:
    tensors = [_values(y), *(state if isinstance(state, tuple) else [state])]
    return {name: tensor.detach() for name, tensor in zip(("y", "h_n", "c_n"), tensors)}
