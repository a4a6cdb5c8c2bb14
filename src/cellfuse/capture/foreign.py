"""Torch ops that have no rule. Torch runs them outside the loop, mapped over time."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from cellfuse.capture.context import Context
from cellfuse.capture.invariants import call
from cellfuse.capture.rows import Batch, Value, from_rows, local, mixes_rows
from cellfuse.capture.trace import Op, Slot, by_name, facts, slot
from cellfuse.errors import Refusal
from cellfuse.ir import views
from cellfuse.ir.node import Node, Shape

_AXIS_PARAMETERS = ("dim", "dims", "dimension", "dim1", "dim2")


@dataclass(frozen=True)
class Foreign:
    op: Op  # its slots count the node's operands
    operands: tuple[tuple[Shape, torch.dtype, Batch | None, bool], ...]  # the last says whether it varies
    result: int
    problem: str
    where: str = field(repr=False)

    def evaluate(self, values: Sequence[Tensor], steps: int, rows: int, numbers: list[float]) -> Tensor:
        """From operands [T or 1, B or 1, ...] to the result as [T, B, size]."""
        tensors = []
        for value, (shape, dtype, batch, varies) in zip(values, self.operands):
            whole = from_rows(value.expand(steps, rows, *value.shape[2:]), batch, shape) if varies else value
            tensors.append((whole if varies else whole.reshape(shape)).to(dtype))

        def one_step(*tensors: Tensor) -> Tensor:
            return call(self.op, lambda slot: tensors[slot.index], numbers)[self.result]

        in_dims = tuple(0 if varies else None for *_, varies in self.operands)
        try:
            return torch.vmap(one_step, in_dims, randomness="different")(*tensors).reshape(steps, rows, -1)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:  # if the data is at fault, the plain loop will say so
            raise Refusal(
                f"{self.op.func} failed for all steps at once: {error}", where=self.where
            ) from error


def lower_foreign(cx: Context, op: Op, problem: str, where: str) -> list[Value | None]:
    about, named = facts(op.func), by_name(op.func, op.args, op.kwargs)
    if about.written:
        raise Refusal("has no rule as an in-place operation", "Use the form that returns a new tensor.")
    if named.get("scale_grad_by_freq") or named.get("sparse"):
        raise Refusal("has a sparse or frequency-scaled gradient", "Look up the embeddings before `scan`.")
    operands = list(dict.fromkeys(op.operands()))
    batches = [cx.value(x).batch if cx.varies(x) else None for x in operands]
    leading = [(cx.shape(x), batch) for x, batch in zip(operands, batches) if cx.varies(x)]
    if not leading or len({batch for _, batch in leading}) > 1:
        raise Refusal("has no rule")
    shape, batch = leading[0]
    indices = named.get("indices")
    if isinstance(indices, tuple) and any(x and cx.varies(x) and cx.dtype(x) is torch.bool for x in indices):
        raise Refusal("indexes by a mask that changes from step to step", "Use `torch.where`.")
    if cx.trace.rows > 1:
        if batch is None or batch[:2] != (0, 1):
            raise Refusal("has no rule, and the batch is not its first axis")
        for dims in (named[name] for name in _AXIS_PARAMETERS if named.get(name) is not None):
            if cx.varies(operands[0]) and {0, -len(shape)} & set(
                dims if isinstance(dims, tuple) else (dims,)
            ):
                raise mixes_rows()
        if cx.result_shape()[:1] == (cx.trace.rows,):
            shape, batch = cx.result_shape(), Batch(0)
        elif cx.result_shape()[:1] != shape[:1]:
            raise mixes_rows()

    def renumber(item: object) -> object:
        if isinstance(item, Slot):
            return slot(operands.index(item))
        return tuple(map(renumber, item)) if isinstance(item, tuple) else item

    template = Op(op.func, renumber(op.args), renumber(op.kwargs), (), True)  # type: ignore[arg-type]
    metas = tuple((cx.shape(x), cx.dtype(x), b, cx.varies(x)) for x, b in zip(operands, batches))
    args = tuple(views.squeeze(cx.place(x, b)) for x, b in zip(operands, batches))
    if about.is_random:  # two equal calls must not be taken for one
        where = f"{where}, draw {cx.noise(None, ()).node.attr.stream}"
    results: list[Value | None] = []
    for i, out in enumerate(op.outs):
        if out is None or (batch and cx.shape(out)[:1] != shape[:1]) or 0 in cx.shape(out):
            results.append(None)
            continue
        own = local(cx.shape(out), batch)
        node = Node("foreign", args, views.squeezed(own), Foreign(template, metas, i, problem, where))
        results.append(Value(views.reshape(node, own), batch, cx.shape(out)))
    return results
