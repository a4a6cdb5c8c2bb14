"""`softmax_cross_entropy`: generated code on the CPU, and plain torch ops wherever that cannot run."""

import ctypes
import functools
from collections.abc import Callable
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cellfuse.backends.llvm import builder, loss, target, threads
from cellfuse.capture.private import autocast_dtype, is_batched, is_plain, is_transforming
from cellfuse.capture.record import is_recording
from cellfuse.runtime import kernels, workspace

_ELEMENTS = {
    torch.float32: builder.F32,
    torch.float64: builder.F64,
    torch.bfloat16: builder.BF16,
    torch.float16: builder.F16,
}
_WORK_PER_THREAD = 1 << 15  # in logits; less is done before another thread has woken
_WORK_PER_PART = 64  # what a part costs apart from its logits
_PORTIONS = 4  # for each thread, so that ignored rows leave none of them idle

Launchers = dict[str, Callable[[int, int], None]]


def softmax_cross_entropy(
    logits: Tensor, labels: Tensor, weights: Tensor | None = None, *, ignore_index: int = -100
) -> Tensor:
    """The weighted mean of the rows' cross-entropies, Σ wᵢ·CEᵢ / Σ wᵢ, or 0 if the weights sum to 0.

    A row that is ignored or has weight zero has no effect, whatever its logits and label are, and its
    gradient is zero. Any other label outside `range(classes)` raises. The result has the dtype of `logits`,
    but at least float32 under autocast; sums are never taken in half precision.

    Args:
        logits: `[..., classes]`. Minus infinity rules a class out.
        labels: `[...]` integers.
        weights: `[...]` numbers or booleans, one for each row; ones by default. They get no gradient.
        ignore_index: The label of rows that are left out.
    """
    _check(logits, labels, weights, ignore_index)
    dtype = torch.float32 if autocast_dtype(logits) else logits.dtype
    labels = labels.long()
    counts = labels != ignore_index
    weights = counts if weights is None else torch.where(counts, weights.detach(), False)
    labels = torch.where(weights != 0, labels, 0)  # a copy, which nobody can change once it is checked
    if not (torch.compiler.is_compiling() or is_recording() or is_transforming()):
        _check_labels(labels, logits.shape[-1])
        if is_plain(logits) and is_plain(labels) and is_plain(weights) and logits.numel():
            launchers = _launchers(logits)
            if launchers:
                return _Fused.apply(logits, labels.flatten(), weights.double().flatten(), launchers, dtype)
    return _in_torch_ops(logits, labels, weights).to(dtype)


def _check(logits: Tensor, labels: Tensor, weights: Tensor | None, ignore_index: int) -> None:
    per_row = {"labels": labels} if weights is None else {"labels": labels, "weights": weights}
    for name, tensor in {"logits": logits, **per_row}.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
        if tensor.layout is not torch.strided or tensor.is_nested:
            raise TypeError(f"{name} must be a dense tensor, not a sparse or nested one")
    if logits.dtype not in _ELEMENTS:
        raise TypeError(f"logits must be float32, float64, bfloat16 or float16, not {logits.dtype}")
    if labels.is_floating_point() or labels.is_complex() or labels.dtype is torch.bool:
        raise TypeError(f"labels must be integers, not {labels.dtype}")
    if weights is not None and weights.is_complex():
        raise TypeError(f"weights must be real, not {weights.dtype}")
    if not isinstance(ignore_index, Integral):
        raise TypeError(f"ignore_index must be an integer, not {type(ignore_index).__name__}")
    if not logits.dim() or not logits.shape[-1]:
        raise ValueError(f"logits must be [..., classes] with at least one class, not {list(logits.shape)}")
    for name, tensor in per_row.items():
        if tensor.shape != logits.shape[:-1]:
            raise ValueError(
                f"{name} must have shape {list(logits.shape[:-1])}, not {list(tensor.shape)}: "
                f"logits are {list(logits.shape)}, with the classes last"
            )
        if tensor.device != logits.device:
            raise ValueError(f"{name} are on {tensor.device}, but logits are on {logits.device}")


def _check_labels(labels: Tensor, classes: int) -> None:
    if type(labels) is Tensor and labels.numel() and not labels.is_meta:
        for label in map(int, torch.aminmax(labels)):
            if not 0 <= label < classes:
                raise IndexError(
                    f"label {label} is out of range for {classes} classes. "
                    "To leave a row out, label it with ignore_index or give it weight 0"
                )


def _in_torch_ops(logits: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """The definition. Where the labels could not be read beforehand, `gather` checks them."""
    wide = torch.promote_types(logits.dtype, torch.float32)
    weights = weights.to(wide)
    total = weights.sum()
    is_live = (weights != 0) & (total != 0)
    # Masking the losses instead would let a NaN into the gradient.
    logs = torch.where(is_live[..., None], logits, 0).log_softmax(-1, dtype=wide)
    losses = -logs.gather(-1, labels[..., None]).squeeze(-1)
    return (losses * torch.where(is_live, weights / total, 0)).sum()


class _Fused(torch.autograd.Function):
    """Takes one label and one float64 weight for each row. Saves the logits, and no softmax."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, labels: Tensor, weights: Tensor, launchers: Launchers, dtype: torch.dtype
    ) -> Tensor:
        ctx.rows = rows = _Rows(logits, labels, weights, launchers)
        ctx.save_for_backward(logits)
        return torch.tensor(rows.mean_loss(logits), dtype=torch.float64, device="cpu").to(dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, (logits,) = ctx.rows, ctx.saved_tensors
        if (logits.shape, logits.dtype) != (rows.shape, rows.dtype) or not is_plain(logits):
            raise RuntimeError("the logits changed their shape, dtype or device between forward and backward")
        if torch.is_grad_enabled() or is_transforming() or is_batched(grad) or not is_plain(grad):
            return rows.gradient_in_torch_ops(logits, grad), None, None, None, None
        return rows.gradient(logits, float(grad)), None, None, None, None


class _Rows:
    """What is known about each row of one call's logits."""

    def __init__(self, logits: Tensor, labels: Tensor, weights: Tensor, launchers: Launchers) -> None:
        self.shape, self.dtype, self.launchers = logits.shape, logits.dtype, launchers
        self.labels, self.weights = labels.contiguous(), weights.contiguous()
        self.count, self.parts = len(labels), -(-logits.shape[-1] // loss.PART)
        self.summary = workspace.result((3, self.count), torch.float64, name="loss: row sums")
        self.total_weight = 0.0

    def mean_loss(self, logits: Tensor) -> float:
        logits, parts = _with_unit_stride(logits), self.count * self.parts
        measures = workspace.result((parts, 2), torch.float64, name="loss: partial sums")
        buffers = {"logits": logits, "starts": _starts(logits), "measures": measures}
        self._launch("measure", parts, logits.numel() + parts * _WORK_PER_PART, buffers)
        self._launch("combine", self.count, parts * _WORK_PER_PART, buffers)
        weights, losses = self.weights.numpy(), self.summary.numpy()[2]
        with np.errstate(all="ignore"):  # NumPy sums in pairs, in an order that no thread count changes
            self.total_weight = float(weights.sum())
            return float((weights * losses).sum()) / self.total_weight if self.total_weight else 0.0

    def gradient(self, logits: Tensor, grad: float) -> Tensor:
        logits, parts = _with_unit_stride(logits), self.count * self.parts
        scale = grad / self.total_weight if self.total_weight else 0.0
        buffers = {
            "logits": logits,
            "starts": _starts(logits),
            "scale": torch.tensor(scale, dtype=torch.float64, device="cpu"),
            "gradient": workspace.result(self.shape, self.dtype, name="loss: gradient of the logits"),
        }
        self._launch("differentiate", parts, logits.numel() + parts * _WORK_PER_PART, buffers)
        return buffers["gradient"]

    def gradient_in_torch_ops(self, logits: Tensor, grad: Tensor) -> Tensor:
        wide, column = torch.promote_types(self.dtype, torch.float32), (*self.shape[:-1], 1)
        shares = self.weights / self.total_weight if self.total_weight else torch.zeros_like(self.weights)
        shares, labels = shares.to(wide).view(column), self.labels.view(column)
        softmax = torch.where(shares != 0, logits, 0).softmax(-1, dtype=wide)
        return ((softmax * shares).scatter_add(-1, labels, -shares) * grad).to(self.dtype)

    def _launch(self, name: str, items: int, work: int, buffers: dict[str, Tensor]) -> None:
        team = max(1, min(threads.available(), items, work // _WORK_PER_THREAD))
        tensors = {"labels": self.labels, "weights": self.weights, "summary": self.summary, **buffers}
        arguments = loss.Arguments(
            portion=-(-items // (team * _PORTIONS)),
            rows=self.count,
            classes=self.shape[-1],
            parts=self.parts,
            **{field: tensor.data_ptr() for field, tensor in tensors.items()},
        )
        words = (ctypes.c_int64 * len(arguments))(*arguments)
        self.launchers[name](ctypes.addressof(words), team)


def _with_unit_stride(logits: Tensor) -> Tensor:
    """Only the classes must lie side by side, so a slice such as `logits[:, :-1]` is not copied."""
    last = logits.storage_offset() + sum([(n - 1) * step for n, step in zip(logits.shape, logits.stride())])
    if logits.untyped_storage().nbytes() <= last * logits.element_size():
        raise RuntimeError("the storage of the logits has been freed or shrunk")
    return (logits if logits.stride(-1) == 1 else logits.contiguous()).resolve_neg()


def _starts(logits: Tensor) -> Tensor:
    """How many elements after the first row each one starts."""
    if logits.is_contiguous():
        return torch.arange(0, logits.numel(), logits.shape[-1], device="cpu")
    starts = torch.zeros((), dtype=torch.int64, device="cpu")
    for size, stride in zip(logits.shape[:-1], logits.stride()):
        starts = starts[..., None] + torch.arange(size, device="cpu") * stride
    return starts.contiguous()


def _launchers(logits: Tensor) -> Launchers:
    """Empty where generated code cannot run."""
    if not target.is_supported():
        return {}
    element, processor = _ELEMENTS[logits.dtype], target.current()
    if element == builder.F16 and not processor.converts_float16:
        return {}
    return _load(element, logits.shape[-1] % loss.lanes_for(element, processor), processor)


@functools.cache
def _load(element: builder.Type, tail: int, processor: target.Target) -> Launchers:
    generate = functools.partial(loss.emit, element, tail, processor)
    try:
        addresses = kernels.load(f"loss {element} {tail}", processor, generate, list(loss.ENTRIES))
    except OSError:
        return {}
    return dict(zip(loss.ENTRIES, map(threads.launcher, addresses)))
