"""Check the tensors of a call before native code may touch them, and take their addresses and strides."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cellfuse.compat.likeness import Likeness, likeness
from cellfuse.compat.tensors import PLAIN_TYPES, is_symbolic_zero
from cellfuse.device.backend import Misfit
from cellfuse.device.network import Slot, Tensors
from cellfuse.device.timeline import Timeline
from cellfuse.ir.node import Role

_SHARED, _TOKEN = Role.SHARED, Role.TOKEN
_MAX_BINDINGS = 4
_MAX_ITEMSIZE = 8
_address, _offset = Tensor.data_ptr, Tensor.storage_offset


def has_strides(slot: Slot) -> bool:
    return slot.role is not _SHARED and not slot.parts


def bind(slots: Sequence[Slot], tensors: Tensors, timeline: Timeline) -> tuple[list[int], list[Tensor]]:
    """Check all that kernels take for granted. Raises `Misfit` for a tensor that does not fit.

    Each tensor gives its address and, if its slot `has_strides`, those of its steps and rows. Also
    returns the copies that some addresses point into.
    """
    words: list[int] = []
    copies: list[Tensor] = []
    for tensor, (role, dtype, size, shape, parts) in zip(tensors, slots, strict=True):
        if not (
            type(tensor) in PLAIN_TYPES
            and tensor is not None
            and tensor.dtype is dtype
            and tensor.is_cpu
            and tensor.layout is torch.strided
            and not tensor.is_nested
        ):
            if tensor is not None or shape or parts:
                raise _misfit(Slot(role, dtype, size, shape, parts), tensor, timeline)
            words += (0,) if role is _SHARED else (0, 0, 0)
            continue
        if role is _SHARED:
            rank, fits = 0, tensor.shape == shape if shape else tensor.numel() == size
        elif parts:
            rank, fits = 0, tensor.shape == (parts, timeline.rows, *shape)  # type: ignore[misc]
        elif shape is not None:
            rank, fits = 1, tensor.shape == (timeline.rows, *shape)
        else:
            leading = timeline.leading if role is _TOKEN else (timeline.rows,)
            rank, found = len(leading), tensor.shape
            fits = found == (*leading, size) or (
                found[:rank] == leading and found[rank:].numel() == size  # type: ignore[attr-defined]
            )
        if not fits:
            raise _misfit(Slot(role, dtype, size, shape, parts), tensor, timeline)
        if (address := tensor.data_ptr()) <= tensor.storage_offset() * dtype.itemsize:
            if not is_symbolic_zero(tensor):
                raise Misfit("cellfuse got a tensor whose storage has been freed")
            copies.append(tensor := torch.zeros(tensor.shape, dtype=dtype, device="cpu"))
            address = tensor.data_ptr()
        if not tensor.is_contiguous() or tensor.is_neg():
            copies.append(tensor := _with_dense_rows(tensor.resolve_neg(), rank))
            address = tensor.data_ptr()
        if rank:
            strides = tensor.stride()
            words += address, strides[0] if rank == 2 else 0, strides[rank - 1]
        else:
            words.append(address)
    return words, copies


class _Binding(NamedTuple):
    """Tensors that `bind` has taken as they were."""

    tokens: int  # of their timeline
    likenesses: list[Likeness]
    strides: list[int]
    arrange: Callable[[list[int]], Sequence[int]]  # makes the words from the addresses and then those strides


class Binder:
    """`bind` for the calls of one size. Of tensors like earlier ones, it reads only the addresses."""

    __slots__ = ("_bindings", "_has_run")

    def __init__(self) -> None:
        self._bindings: list[_Binding] = []
        self._has_run = False  # many sizes come only once

    def bind(self, slots: Sequence[Slot], tensors: Any, timeline: Timeline) -> tuple[list[int], list[Tensor]]:
        """The `slots` may differ from call to call only with the number of tokens."""
        for tokens, likenesses, strides, arrange in self._bindings:
            if (
                tokens == timeline.tokens
                and len(tensors) == len(likenesses)
                and all(map(operator.call, likenesses, tensors))
            ):
                addresses = [*map(_address, tensors)]
                if min(addresses) > _MAX_ITEMSIZE * max(map(_offset, tensors)):  # no storage has been freed
                    return [*arrange(addresses + strides)], []
                return bind(slots, tensors, timeline)
        words, copies = bind(slots, tensors, timeline)
        if self._has_run and len(self._bindings) < _MAX_BINDINGS and len(words) > 1:
            given = {*map(id, tensors)}
            if id(None) not in given and given.issuperset(map(id, copies)):
                self._bindings.append(_binding(slots, tensors, timeline, words))
        self._has_run = True
        return words, copies


def _binding(
    slots: Sequence[Slot], tensors: Sequence[Tensor], timeline: Timeline, words: list[int]
) -> _Binding:
    places: list[int] = []
    strides: list[int] = []
    for number, slot in enumerate(slots):
        places.append(number)
        for _ in range(2 * has_strides(slot)):
            strides.append(words[len(places)])
            places.append(len(slots) + len(strides) - 1)
    return _Binding(timeline.tokens, [*map(likeness, tensors)], strides, operator.itemgetter(*places))


def _with_dense_rows(tensor: Tensor, rank: int) -> Tensor:
    """Steps and rows may have any strides. A broadcast over them, as from `sum`, stays one."""
    strides = tensor.stride()
    if strides[rank:] == (1,) or tensor[(0,) * rank].is_contiguous():
        return tensor
    distinct = tuple(slice(None) if stride else slice(1) for stride in strides[:rank])
    return tensor[distinct].contiguous().expand(tensor.shape)


def _misfit(slot: Slot, tensor: object, timeline: Timeline) -> Misfit:
    rows = (slot.parts, timeline.rows) if slot.parts else (timeline.rows,)
    leading = {_SHARED: (), _TOKEN: timeline.leading}.get(slot.role, rows)
    found = type(tensor).__name__
    if isinstance(tensor, Tensor):
        found = f"{tensor.dtype} {list(tensor.shape)} on {tensor.device}"
    return Misfit(
        f"cellfuse expected a {slot.dtype} CPU tensor with leading axes {list(leading)} and {slot.size} "
        f"elements beyond them; got {found}"
    )
