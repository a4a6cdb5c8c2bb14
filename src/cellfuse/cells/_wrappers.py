"""Regularisers that wrap any cell: the library's, torch's or your own. Both return `(y, state)`."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from cellfuse import tree
from cellfuse.cells._protocol import Device, DType, check_probability, initial_state, split_result


class _Wrapper(nn.Module):
    p: Any

    def __init__(self, cell: nn.Module) -> None:
        super().__init__()
        if not isinstance(cell, nn.Module):
            raise TypeError(f"{type(self).__name__} wraps a cell that is already built, not {cell!r}")
        self.cell = cell
        for name in ("input_size", "hidden_size", "output_size"):
            if hasattr(cell, name):
                setattr(self, name, getattr(cell, name))

    def initial_state(
        self, batch_size: int, *, device: Device = None, dtype: DType = None, **row_inputs: Any
    ) -> Any:
        """The wrapped cell's initial state. Device and dtype default to the weights'."""
        weight = next(self.parameters(), None)
        if weight is not None:
            device, dtype = weight.device if device is None else device, dtype or weight.dtype
        hidden_size = getattr(self.cell, "hidden_size", None)
        return initial_state(self.cell, batch_size, hidden_size, device, dtype, row_inputs)

    def extra_repr(self) -> str:
        return f"p={self.p}"


class Zoneout(_Wrapper):
    """At each step, each unit of the state keeps its old value with probability `p` (Krueger et al., 2017).

    `p` is one rate for the whole state, or one for each of its first tensors: `(0.05, 0.5)` for an LSTM's
    h and c. In eval mode the state is the expected value. A y that is a tensor of the state follows it.
    """

    def __init__(self, cell: nn.Module, p: float | Sequence[float]) -> None:
        super().__init__(cell)
        if isinstance(p, (tuple, list)):
            self.p = tuple(check_probability("p", rate) for rate in p)
        else:
            self.p = check_probability("p", p)

    def forward(self, x: Any, state: Any, **inputs: Any) -> tuple[Any, Any]:
        return self._mix(state, *split_result(self.cell(x, state, **inputs), state))

    def _mix(self, state: Any, y: Any, new_state: Any) -> tuple[Any, Any]:
        olds, structure = tree.flatten(state, "the state")
        news = tree.flatten(new_state, "the state")[0]
        count = len(olds) - isinstance(self.cell, LockedDropout)  # its mask comes last, and must stay locked
        rates = self.p if isinstance(self.p, tuple) else (self.p,) * count
        if len(rates) > count:
            raise ValueError(f"Zoneout got {len(rates)} rates for a state of {count} tensors")
        for k, (p, old, new) in enumerate(zip(rates, olds, news)):
            if p == 0 or not new.is_floating_point():
                continue
            news[k] = (
                torch.where(torch.rand_like(old) < p, old, new) if self.training else new + p * (old - new)
            )
            if y is new:
                y = news[k]
        return y, tree.unflatten(structure, news)


class LockedDropout(_Wrapper):
    """Dropout on the h that a cell reads back, with one mask for a whole sequence (Gal and Ghahramani, 2016).

    h is the first tensor of the cell's state. The wrapper's state is `(the cell's state, mask)`, with a
    mask shaped like h: 1 keeps a unit, -1 drops it, and 0 has the next step draw. So a zero state or a reset
    starts a new mask, and a state handed from call to call keeps its own.

    A cell that carries h on, as a GRU does, must not carry the scaled h, which would grow at every step.
    If its `forward` has a `recurrent_mask` parameter, it gets h untouched and the scaled mask there.
    """

    def __init__(self, cell: nn.Module, p: float) -> None:
        super().__init__(cell)
        self.p = check_probability("p", p)
        while isinstance(cell, Zoneout):
            cell = cell.cell
        self._takes_mask = "recurrent_mask" in inspect.signature(cell.forward).parameters

    def initial_state(
        self, batch_size: int, *, device: Device = None, dtype: DType = None, **row_inputs: Any
    ) -> tuple[Any, Tensor]:
        """The wrapped cell's initial state, and a mask of zeros."""
        inner = super().initial_state(batch_size, device=device, dtype=dtype, **row_inputs)
        return inner, torch.zeros_like(tree.flatten(inner, "the state")[0][0])

    def forward(self, x: Any, state: tuple[Any, Tensor], **inputs: Any) -> tuple[Any, tuple[Any, Tensor]]:
        if not isinstance(state, (tuple, list)) or len(state) != 2 or not isinstance(state[1], Tensor):
            raise ValueError("LockedDropout's state is (the cell's state, mask); get one from initial_state")
        inner, mask = state
        if self.training and self.p > 0:
            drawn = 1 - 2 * (torch.rand_like(mask) < self.p).to(mask.dtype)
            mask = torch.where(mask == 0, drawn, mask)
            scaled = (mask > 0).to(mask.dtype) * (1 / (1 - self.p) if self.p < 1 else 0.0)
            y, inner = self._masked_step(self.cell, x, inner, scaled, inputs)
        else:
            y, inner = split_result(self.cell(x, inner, **inputs), inner)
        return y, (inner, mask)

    def _masked_step(
        self, cell: nn.Module, x: Any, state: Any, scaled: Tensor, inputs: dict[str, Any]
    ) -> tuple[Any, Any]:
        if isinstance(cell, Zoneout):  # it carries h on too
            return cell._mix(state, *self._masked_step(cell.cell, x, state, scaled, inputs))
        if self._takes_mask:
            returned = cell(x, state, recurrent_mask=scaled, **inputs)
        elif isinstance(cell, nn.GRUCell) and type(cell).forward.__module__.startswith(
            ("torch.", "cellfuse.")
        ):
            returned = _masked_gru(cell, x, state, scaled, **inputs)
        else:
            (h, *rest), structure = tree.flatten(state, "the state")
            returned = cell(x, tree.unflatten(structure, [h * scaled, *rest]), **inputs)
        return split_result(returned, state)


def _masked_gru(cell: nn.GRUCell, x: Tensor, h: Tensor, recurrent_mask: Tensor) -> Tensor:
    """A stock GRU cell's step, as it would be if the cell took `recurrent_mask`."""
    if getattr(cell, "skip_input", False):
        a_reset, a_update, a_new = (x, x, x) if cell.input_size == cell.hidden_size else x.chunk(3, -1)
    else:
        a_reset, a_update, a_new = linear(x, cell.weight_ih, cell.bias_ih).chunk(3, -1)
    r_reset, r_update, r_new = linear(h * recurrent_mask, cell.weight_hh, cell.bias_hh).chunk(3, -1)
    new = (a_new + (a_reset + r_reset).sigmoid() * r_new).tanh()
    return new + (a_update + r_update).sigmoid() * (h - new)
