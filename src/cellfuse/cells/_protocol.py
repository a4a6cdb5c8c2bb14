"""What `Recurrent` and the wrappers expect of any cell, and the checks on constructor arguments."""

from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import torch
from torch import nn

from cellfuse import tree

Device = torch.device | str | int | None
DType = torch.dtype | None


def initial_state(
    cell: Any, rows: int, hidden_size: int | None, device: Device, dtype: DType, row_inputs: Mapping[str, Any]
) -> Any:
    """The cell's own initial state if it defines one; else zeros `[B, H]`, a pair for an `nn.LSTMCell`."""
    if hasattr(cell, "initial_state"):
        return cell.initial_state(rows, device=device, dtype=dtype, **row_inputs)
    if hidden_size is None:
        raise TypeError(f"{type(cell).__name__} needs an initial_state method or a hidden_size attribute")
    h = torch.zeros(rows, hidden_size, device=device, dtype=dtype)
    return (h, torch.zeros_like(h)) if isinstance(cell, nn.LSTMCell) else h


def split_result(returned: Any, state: Any) -> tuple[Any, Any]:
    """`(y, new state)`, whether the cell returned that pair or, as torch's do, only its new state."""
    structure = tree.flatten(state, "the state")[1]
    if leaves := tree.match(structure, returned):
        return leaves[0], tree.unflatten(structure, leaves)
    is_pair = isinstance(returned, (tuple, list)) and len(returned) == 2
    if is_pair and (leaves := tree.match(structure, returned[1])) is not None:
        return returned[0], tree.unflatten(structure, leaves)
    found = tree.flatten(returned, "the cell's result")[1]
    raise ValueError(
        f"the cell must return (y, state) or the state, built as {structure}; it returned {found}"
    )


def check_size(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    if int(value) < 1:
        raise ValueError(f"{name} must be at least 1, not {value}")
    return int(value)


def check_probability(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise ValueError(f"{name} must be a number between 0 and 1, not {value!r}")
    return float(value)


def check_choice(name: str, value: str, choices: Sequence[str]) -> str:
    if value not in choices:
        raise ValueError(f"{name} must be one of {tuple(choices)}, not {value!r}")
    return value
