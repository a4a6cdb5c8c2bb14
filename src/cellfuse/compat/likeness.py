"""Tell in one call whether a tensor is like an earlier one. Reading its attributes takes ten times as long.

This only spares work. On a torch that lacks Dynamo's guard for tensors, no tensor is like another.
"""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cellfuse.compat.private import optional

_Guards = optional("_C._dynamo.guards.TensorGuards")
Likeness = Callable[[Any], bool]


def likeness(tensor: Tensor) -> Likeness:
    """A test for the type, device, dtype, layout, shape, strides, lazy bits and `requires_grad` of `tensor`.

    It does not keep the tensor alive. It may also fail for a tensor that has all these, as in another mode.
    """
    return _guard(tensor) if _is_reliable() else _never


def _guard(tensor: Tensor) -> Likeness:
    return _Guards(tensor, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def _never(tensor: Any) -> bool:
    return False


def _probe() -> bool:
    try:
        x = torch.empty(2, 2, dtype=torch.float32, device="cpu")
        others = [
            *(
                None,
                x.t(),
                x[:1],
                x[None],
                x.double(),
                x.to("meta"),
                x.to_sparse(),
                x.clone().requires_grad_(),
            ),
            *(torch.nn.Parameter(x, requires_grad=False), torch._neg_view(x)),
        ]
        is_like = _guard(x)
        return is_like(x.clone()) is True and not any(map(is_like, others))
    except Exception:
        return False


@functools.cache
def _is_reliable() -> bool:
    """Tried on a new thread, which has none of the caller's modes."""
    found: list[bool] = []
    thread = threading.Thread(target=lambda: found.append(_probe()))
    with contextlib.suppress(RuntimeError):  # no thread can be started, as at exit
        thread.start()
        thread.join()
    return any(found)
