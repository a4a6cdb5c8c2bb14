"""The tensors that a call gives the graph for its invariants."""

import functools
from contextlib import nullcontext

import torch
from torch import Tensor

from cellfuse.capture.lowering.invariants import call
from cellfuse.capture.lowering.lower import Captured
from cellfuse.capture.lowering.rows import rows_first
from cellfuse.capture.trace import Op, Slot
from cellfuse.compat.modes import without_autocast

_CPU = torch.device("cpu")
_in_graphs: list[Tensor] = []  # a CUDA graph reads them at every replay, so they may never be freed


def fetch(
    captured: Captured,
    known: dict[Slot, Tensor],
    recipes: dict[Slot, Op],
    numbers: list[float],
    device: torch.device,
) -> list[Tensor]:
    """The tensors for the inputs of the graph; [B, ...] where they have a part for each row."""
    if recipes:
        known = _with_remade(known, recipes, numbers)
    is_cpu, tensors = device == _CPU, []
    for slot, batch in captured.feeds:
        if slot is None:
            tensor = _numbers(repr(numbers), tuple(numbers), captured.numbers_dtype, device)
            if not is_cpu and tensor.is_cuda and torch.cuda.is_current_stream_capturing():
                _in_graphs.append(tensor)
        else:
            tensor = known[slot]
            if not is_cpu and tensor.is_cpu and not tensor.dim():  # torch takes it as a number, on any device
                tensor = tensor.to(device)
        tensors.append(tensor if batch is None else rows_first(tensor, batch))
    return tensors


def _with_remade(
    known: dict[Slot, Tensor], recipes: dict[Slot, Op], numbers: list[float]
) -> dict[Slot, Tensor]:
    tensors, last, grad = dict(known), None, torch.is_grad_enabled()
    with without_autocast():
        for slot, op in recipes.items():
            if op is not last:  # the results of one op are neighbours
                with nullcontext() if op.grad == grad else torch.set_grad_enabled(op.grad):
                    last, results = op, call(op, tensors.__getitem__, numbers)
            tensors[slot] = results[op.outs.index(slot)]
    return tensors


@functools.lru_cache(256)
def _numbers(text: str, numbers: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Kept, so that a steady call copies nothing to a GPU. The text tells 0.0 from -0.0."""
    with torch.inference_mode(False):
        return torch.tensor(numbers, dtype=torch.float64, device="cpu").to(device, dtype)
