"""Recognise a step that has been recorded before, without computing it again.

A script is the list of torch functions that a step called, with their arguments. To check a step
against the known scripts, it runs on empty stand-ins: each call is looked up instead of executed,
and gets the stand-ins that the script has for its results. All of the step's Python still runs, so
a changed attribute or closure shows as a call that is not in the script, and the step is recorded anew.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from cellfuse.capture.private import is_any_autocast_enabled, is_strided

MAX_CALLS = 20_000  # of all scripts together
_LITERALS = (type(None), type(...), str, torch.dtype, torch.device, torch.layout, torch.memory_format)
# Whatever these return follows from what a script knows about a tensor.
_QUERIES = frozenset(
    {
        *("shape", "size", "dim", "ndim", "ndimension", "numel", "__len__", "stride", "is_contiguous"),
        *("dtype", "device", "layout", "is_floating_point", "is_complex", "requires_grad", "__setitem__"),
        *("is_cpu", "is_cuda", "is_meta", "is_nested", "is_sparse"),
    }
)


class OffScript(BaseException):
    """Not an `Exception`, so that a step's own handlers let it pass."""


class Line:
    """A call. Scripts that begin alike share their first lines."""

    __slots__ = ("following", "is_real", "made", "result", "returns")

    def __init__(self) -> None:
        self.following: dict[Hashable, Any] = {}
        self.result: Any = None
        self.made: list[Tensor] = []  # the stand-ins in `result`
        self.returns: int | None = None  # the name of an argument, if the call just returns it
        self.is_real = False  # has nothing to do with tensors, like a change of grad mode


_scripts = Line()
_size = 0


class Names:
    """Numbers tensors in the order of their first appearance."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.tensors: list[Tensor] = []
        self.numbers: dict[int, int] = {}
        self.add(tensors)

    def add(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors:
            self.numbers[id(tensor)] = len(self.tensors)
            self.tensors.append(tensor)

    def key(self, item: Any) -> Hashable:
        """Equal for arguments that make a call do the same. Only a tensor's number is a bare int."""
        number = self.numbers.get(id(item))
        if number is not None:
            return number
        kind: Any = type(item)
        if kind is tuple or kind is list or kind is torch.Size:
            return tuple([self.key(part) for part in item])
        if kind is int or kind is float or kind is bool:
            return repr(item)
        if isinstance(item, Tensor) and is_strided(item):
            self.add((item,))
            return describe(item)
        if kind in _LITERALS:
            return kind, item
        if kind is slice:
            return kind, self.key((item.start, item.stop, item.step))
        raise OffScript

    def call(self, func: Any, args: Any, kwargs: Any) -> Hashable:
        named = kwargs and (tuple(kwargs), self.key(tuple(kwargs.values())))
        return func, self.key(args), named or None, torch.is_grad_enabled(), is_any_autocast_enabled()


def name_of(func: Any) -> str:
    """Of a torch function, or of the attribute that it reads."""
    name = getattr(func, "__name__", "")
    return func.__self__.__name__ if name == "__get__" else name


def describe(tensor: Tensor) -> Hashable:
    return tensor.device, tensor.dtype, tensor.shape, tensor.stride(), tensor.requires_grad


def _stand_in(tensor: Tensor) -> Tensor:
    # On the meta device, so that code which bypasses the lookup cannot compute on one unnoticed.
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


class Writer:
    """Takes down the script of a step while it is recorded."""

    def __init__(self, given: Sequence[Tensor]) -> None:
        self.names, self.given = Names(given), list(given)
        self.is_complete = True
        self._calls: list[tuple[Hashable, Any, list[Tensor], int | None, bool]] = []

    def before(self, func: Any, args: Any, kwargs: Any) -> Hashable:
        try:
            return self.names.call(func, args, kwargs)
        except OffScript:
            self.is_complete = False
            return None

    def after(self, key: Hashable, func: Any, result: Any, ran_ops: bool) -> None:
        name = name_of(func)
        parts = result if isinstance(result, (tuple, list)) else (result,)
        made = [part for part in parts if isinstance(part, Tensor)]
        returns = self.names.numbers.get(id(result))
        if returns is not None:
            made = []
        elif made:
            is_new = (
                ran_ops and len(made) == len(parts) and not any(id(t) in self.names.numbers for t in made)
            )
            self.is_complete &= is_new
            self.names.add(made)
        else:
            self.is_complete &= name in _QUERIES or name == "_set_grad_enabled"
        self._calls.append((key, result, made, returns, name == "_set_grad_enabled"))

    def publish(self, opening: Hashable, ending: Hashable, payload: Any) -> None:
        """From now on, `follow` gives `payload` for a step that does the same."""
        global _scripts, _size
        if _size > MAX_CALLS:
            _scripts, _size = Line(), 0
        line = _scripts
        for key, result, made, returns, is_real in [
            (opening, self.given, self.given, None, False),
            *self._calls,
        ]:
            if key not in line.following:
                new = Line()
                new.made, new.returns, new.is_real = [*map(_stand_in, made)], returns, is_real
                if made:
                    new.result = new.made[0] if isinstance(result, Tensor) else type(result)(new.made)
                elif returns is None:
                    new.result = result
                line.following.setdefault(key, new)
                _size += 1
            line = line.following[key]
        line.following[ending] = payload


class Followed(NamedTuple):
    payload: Any
    tensors: list[Tensor]  # by name; those from outside the step are real


class _Follower(TorchFunctionMode):
    def __init__(self, line: Line) -> None:
        super().__init__()
        self.line: Line | None = line
        self.names = Names(line.made)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        line, self.line = self.line, None
        line = line and line.following.get(self.names.call(func, args, kwargs))
        if line is None:
            if getattr(func, "__name__", "") == "_set_grad_enabled":  # on the way out of a `no_grad` block
                return func(*args)
            raise OffScript
        self.line = line
        if line.made:
            self.names.add(line.made)
            return list(line.result) if type(line.result) is list else line.result
        if line.is_real:
            return func(*args)
        return line.result if line.returns is None else self.names.tensors[line.returns]


def follow(
    opening: Hashable, run: Callable[[list[Tensor]], Any], ending: Callable[[Any, Names], Hashable]
) -> Followed | None:
    """Run a step on stand-ins. Returns None if no script has what it did; it may then have been cut short."""
    start = _scripts.following.get(opening)
    if start is None:
        return None
    follower = _Follower(start)
    try:
        with follower:
            result = run(start.made)
        payload = follower.line and follower.line.following.get(ending(result, follower.names))
    except (OffScript, Exception):  # a real error comes again when the step is recorded
        return None
    return None if payload is None else Followed(payload, follower.names.tensors)
