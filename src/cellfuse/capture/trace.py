"""What one run of a step did, as ATen ops over numbered tensors."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cellfuse.compat import operators
from cellfuse.compat.frames import Line

DETACH = torch.ops.aten.detach.default
_VALUE_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_FILLS = {"zeros": 0, "empty": 0, "empty_strided": 0, "ones": 1, "full": None, "scalar_tensor": None}
_ALIASING = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}  # their schemas don't say so


@dataclass(frozen=True, slots=True, eq=False)
class Slot:
    """A tensor of the trace."""

    index: int


@dataclass(frozen=True, slots=True, eq=False)
class Number:
    """A Python number that may differ from call to call; `Trace.numbers` has its value."""

    index: int


@dataclass(frozen=True, slots=True)
class ComplexNumber:
    real: Number | float
    imag: Number | float


slot, number = functools.cache(Slot), functools.cache(Number)  # equal ones are one object, quick to compare


class Op(NamedTuple):
    func: Any  # an ATen overload, or the name of an event that only the recorder knows
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]
    outs: tuple[Slot | None, ...]
    grad: bool  # whether grad mode was on

    def operands(self) -> Iterator[Slot]:
        return _slots((self.args, self.kwargs))

    def targets(self) -> list[Slot]:
        """The tensors that it changes."""
        return [] if isinstance(self.func, str) else written(self.func, self.args, self.kwargs)


def _slots(item: Any) -> Iterator[Slot]:
    if isinstance(item, Slot):
        yield item
    elif isinstance(item, tuple):
        for part in item:
            yield from _slots(part)


# Events. Their `args` are:
READ = "read"  # (tensor, method): Python looked at the values
CHECK = "check"  # (tensor, truth): Python would raise if the tensor's truth were the opposite
UNSUPPORTED = "unsupported"  # (reason,), or (reason, remedy)
REBOUND = "rebound"  # (tensor, data): `tensor.data = data`; `outs` has the tensor from then on
INDEXED = "indexed"  # (tensor, ...): indexing is about to select by each of these, which have no axes
RECOMPUTED = "recomputed"  # (tensor,): it is not to be saved for backward
BACKWARD = "backward"  # the outputs of a custom Function, whose backward begins; `outs` are their gradients
GRADIENTS = "gradients"  # (outputs, ((input, gradient), ...)): that backward ends


class Facts(NamedTuple):
    """What the schema of an ATen op says."""

    name: str
    parameters: tuple[str, ...]
    scalars: frozenset[str]  # parameters where an int is a value, not a size or an axis
    written: tuple[str, ...]
    is_view: bool
    reshapes_in_place: bool
    is_random: bool
    reads_values: bool  # `index` does only with a mask, and is then followed by a `READ`
    is_composite: bool
    is_factory: bool


@functools.cache
def facts(func: Any) -> Facts:
    parameters, tags = operators.parameters(func), func.tags
    name = func.overloadpacket.__name__ if func.namespace == "aten" else str(func.overloadpacket)
    reshapes = torch.Tag.inplace_view in tags and name != "resize_"
    written = tuple(a.name for a in parameters if a.is_written)
    return Facts(
        name,
        tuple(a.name for a in parameters),
        frozenset(a.name for a in parameters if "number" in a.type or "Tensor" in a.type),
        () if reshapes else written,
        func.is_view or reshapes or name in _ALIASING,
        reshapes,
        torch.Tag.nondeterministic_seeded in tags and "attention" not in name,
        (not _VALUE_TAGS.isdisjoint(tags) and name not in ("index", "gather"))
        or name == "_pack_padded_sequence",
        operators.is_composite(func),
        name != "_to_copy" and any(a.name == "pin_memory" for a in parameters),
    )


def by_name(func: Any, args: tuple[Any, ...], kwargs: Any) -> dict[str, Any]:
    return dict(zip(facts(func).parameters, args)) | dict(kwargs)


def fill_of(op: Op) -> Any:
    """The one number that a factory op fills its result with, or None."""
    name = facts(op.func).name.removeprefix("new_").removesuffix("_like")
    if name not in _FILLS:
        return None
    named = by_name(op.func, op.args, op.kwargs)
    return named.get("fill_value", named.get("s", _FILLS[name]))


def written(func: Any, args: tuple[Any, ...], kwargs: Any) -> list[Any]:
    """The arguments that an op changes."""
    about = facts(func)
    if not about.written and about.name != "native_batch_norm":
        return []
    named = by_name(func, args, kwargs)
    names = about.written or (("running_mean", "running_var") if named["training"] else ())
    found = [named.get(name) for name in names]
    return [
        x for item in found for x in (item if isinstance(item, (list, tuple)) else [item]) if x is not None
    ]


@dataclass(slots=True)
class Trace:
    """The first slots are the step's inputs, then its state, then a spare for each complex leaf of that."""

    inputs: int
    states: int
    rows: int
    device: torch.device
    grad: bool
    autocast: bool
    ops: list[Op] = field(default_factory=list)
    places: list[Line] = field(default_factory=list)  # one for each op
    tensors: list[Tensor] = field(default_factory=list)
    metas: list[tuple[tuple[int, ...], torch.dtype]] = field(default_factory=list)
    outside: list[Slot] = field(default_factory=list)  # tensors that the step found, not made
    numbers: list[float] = field(default_factory=list)
    has_functions: bool = False  # custom ones
    ys: tuple[Slot, ...] = ()
    next: tuple[Slot, ...] = ()
    lost: frozenset[Slot] = frozenset()  # their tensors lack a history, or have been given other values
    interleaved: frozenset[Slot] = frozenset()  # after a rewrite: `view_as_real` of complex tensors
    is_standalone: bool = False  # there will be no torch before or after the loop, so nothing is left to it

    def fresh(self) -> set[Slot]:
        """Those of `outside` that the step made: `torch.tensor(...)` works unseen, and then announces it."""
        announce = torch.ops.aten.lift_fresh.default
        return {op.args[0] for op in self.ops if op.func is announce}

    def fingerprint(self) -> tuple[Any, ...]:
        """Equal for two traces that lower to the same graph."""
        return (
            self.inputs,
            self.states,
            self.rows,
            self.device,
            self.grad,
            self.autocast,
            self.has_functions,
            self.is_standalone,
            tuple(self.ops),
            tuple(self.metas),
            self.lost,
            self.ys,
            self.next,
        )


def mask_of(trace: Trace, op: Op) -> tuple[Slot, int] | None:
    """If an op indexes by a mask and nothing else: the mask, and the first axis that it covers."""
    if isinstance(op.func, str) or facts(op.func).parameters[:2] != ("self", "indices"):
        return None
    given = [(x, axis) for axis, x in enumerate(op.args[1]) if x] if isinstance(op.args[1], tuple) else []
    shape, dtype = trace.metas[given[0][0].index] if len(given) == 1 else ((), None)
    return given[0] if shape and dtype is torch.bool else None
