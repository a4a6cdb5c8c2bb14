"""The private members of `nn.Module` and `nn.RNNBase`."""

import functools
import operator
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from cellfuse.compat.private import required

GLOBAL_HOOKS: list[dict] = [
    required(f"nn.modules.module._global_forward{kind}_hooks", {}) for kind in ("", "_pre")
]
_CELL_WEIGHTS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
_cell_weights = operator.itemgetter(*_CELL_WEIGHTS)


def own_parameters(module: nn.Module) -> Mapping[str, Tensor]:
    """Quicker than `getattr`. It may lack any of them."""
    return vars(module).get("_parameters", {})


def cell_weights(cell: nn.RNNCellBase) -> tuple[Tensor, ...] | None:
    """Those that torch's operators for cells take, if all are plain parameters. Quicker than `getattr`."""
    members = cell.__dict__
    try:
        return _cell_weights(members["_parameters"]) if members.keys().isdisjoint(_CELL_WEIGHTS) else None
    except KeyError:
        return None


def contents(module: nn.Module) -> Iterable[Any] | None:
    """The public attributes, children and buffers of a module that has no hooks; else None."""
    members = vars(module)
    try:
        if members["_forward_hooks"] or members["_forward_pre_hooks"] or "forward" in members:
            return None
        return *map(members.get, _public(tuple(members))), *members["_modules"].values(), members["_buffers"]
    except KeyError:
        return None


@functools.lru_cache(1024)
def _public(names: tuple[str, ...]) -> list[str]:
    return [name for name in names if name[0] != "_"]


def drop_weights(module: nn.RNNBase, names: Collection[str]) -> None:
    """Remove those of the named weights that `module` has, also from torch's lists of them."""
    for name in set(names).intersection(module._flat_weights_names):
        delattr(module, name)
    module._flat_weights_names = [name for name in module._flat_weights_names if name not in names]
    module._all_weights = [[name for name in own if name not in names] for own in module._all_weights]
    module._init_flat_weights()


def refresh_weights(module: nn.RNNBase, dtype: torch.dtype) -> None:
    """Torch's check of an input's `dtype` reads a list of the weights, which may be stale."""
    weights = getattr(module, "_flat_weights", None)
    if weights and weights[0].dtype is not dtype and hasattr(module, "_update_flat_weights"):
        module._update_flat_weights()
