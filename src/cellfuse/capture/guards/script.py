"""Recognise a step that has been recorded before, without computing it again.

A script is the list of torch functions that a step called, with their arguments. To check a step
against the known scripts, it runs on empty stand-ins: each call is looked up instead of executed,
and gets the stand-ins that the script has for its results. All of the step's Python still runs, so
a changed attribute or closure shows as a call that is not in the script, and the step is recorded anew.
"""

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.overrides import TorchFunctionMode

from cellfuse.compat.modes import inference_mode, is_any_autocast_enabled
from cellfuse.compat.operators import SET_GRAD_ENABLED
from cellfuse.compat.stacks import has_users_hooks, top_hooks, watch
from cellfuse.compat.tensors import PLAIN_TYPES, is_strided, version_of

MAX_CALLS = 20_000  # of all scripts together
_NUMBERS, _SEQUENCES = {int, float, bool, complex}, {tuple, list, torch.Size}
_LITERALS = {type(None), type(...), str, torch.dtype, torch.device, torch.layout, torch.memory_format}
# Whatever these return follows from what a script knows about a tensor.
FIXED_QUERIES = frozenset(
    {
        *("shape", "size", "dim", "ndim", "ndimension", "numel", "__len__", "dtype", "device", "layout"),
        *("is_floating_point", "is_complex", "is_cpu", "is_cuda", "is_meta", "is_nested", "is_sparse"),
    }
)
# So do these, but the state may give other answers at later steps. Each has a way to ask it.
VARYING_QUERIES: dict[str, Callable[[Tensor], Hashable]] = {
    "requires_grad": lambda tensor: tensor.requires_grad and is_grad_enabled(),
    "stride": Tensor.stride,
    "is_contiguous": Tensor.stride,
}
_REPLAYABLE = {*FIXED_QUERIES, *VARYING_QUERIES, "__setitem__"}
_attributes = attrgetter("device", "dtype", "layout", "shape", "requires_grad")


class OffScript(BaseException):
    """Not an `Exception`, so that a step's own handlers let it pass."""


class Line:
    """A call. Scripts that begin alike share their first lines."""

    __slots__ = ("following", "is_real", "made", "need_gradients", "numbers", "result", "returns")

    def __init__(self) -> None:
        self.following: dict[Hashable, Any] = {}
        self.result: Any = None
        self.made: list[Tensor] = []  # the stand-ins in `result`
        self.numbers: dict[int, int] = {}  # theirs, by id
        self.need_gradients: list[bool] = []  # the tensors that they stand for
        self.returns: int | None = None  # the name of an argument, if the call just returns it
        self.is_real = False  # has nothing to do with tensors, like a change of grad mode


LOST = Line()  # where a step is once it has left all scripts
_scripts = Line()
_size = 0


class Names:
    """Numbers tensors in the order of their first appearance."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.tensors: list[Tensor] = []
        self.numbers: dict[int, int] = {}
        self.sources: dict[int, int] = {}  # by id
        self.add(tensors)

    def add(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors:
            self.numbers[id(tensor)] = len(self.tensors)
            self.tensors.append(tensor)

    def keys(self, items: Iterable[Any]) -> tuple[Hashable, ...]:
        """Equal for arguments that make a call do the same. Only a tensor's number is a bare int."""
        numbers, keys = self.numbers, []
        for item in items:
            keys.append(numbers[own] if (own := id(item)) in numbers else self._key(item))
        return tuple(keys)

    def _key(self, item: Any) -> Hashable:
        """Of anything but a tensor that has a number."""
        kind: Any = type(item)
        if kind in PLAIN_TYPES:
            key = self._outside(item)
            self.numbers[id(item)] = len(self.tensors)
            self.tensors.append(item)
            return key
        if kind in _NUMBERS:
            return repr(item)
        if kind in _SEQUENCES:
            return self.keys(item)
        if kind in _LITERALS:
            return kind, item
        if kind is slice:
            return kind, self.keys((item.start, item.stop, item.step))
        raise OffScript

    def _outside(self, tensor: Tensor) -> Hashable:
        """The key of a tensor that no call has made. It may have been detached from one, as by `Variable`."""
        if type(tensor) is Tensor and (source := self.sources.get(id(tensor))) is not None:
            return _detached(source, tensor)
        if not is_strided(tensor):
            raise OffScript
        return describe(tensor)

    def call(self, func: Any, args: Any, kwargs: Any) -> Hashable:
        if kwargs:
            func = func, tuple(kwargs), self.keys(kwargs.values())
        key = [
            func,
            is_grad_enabled(),
            is_any_autocast_enabled(),
            top_hooks() is not None and has_users_hooks(),
        ]
        numbers = self.numbers
        for item in args:  # as in `keys`, which would cost each line another call
            key.append(numbers[own] if (own := id(item)) in numbers else self._key(item))
        return tuple(key)

    def ending(self, returned: Any) -> Hashable:
        """Equal for steps that return the same tensors in the same containers, and leave the same modes."""
        nest = self._nest(returned) if type(returned) is tuple else self.numbers.get(id(returned))
        return (
            self._nest((returned,)) if nest is None else (nest,),
            is_grad_enabled(),
            is_any_autocast_enabled(),
        )

    def _nest(self, nest: Any) -> Hashable:
        keys: list[Hashable] = [type(nest)]
        if isinstance(nest, dict):
            keys.append(tuple(nest))
            nest = nest.values()
        for item in nest:
            key: Hashable = self.numbers.get(id(item))
            if key is None:
                key = self._nest(item) if isinstance(item, (tuple, list, dict)) else self._key(item)
            keys.append(key)
        return tuple(keys)


def name_of(func: Any) -> str:
    """Of a torch function, or of the attribute that it reads."""
    name = getattr(func, "__name__", "")
    return func.__self__.__name__ if name == "__get__" else name


def describe(tensor: Tensor) -> Hashable:
    return _attributes(tensor), tensor.stride()


def _detached(source: int, tensor: Tensor) -> Hashable:
    return "detached", source, tensor.shape, tensor.requires_grad


def _stand_in(tensor: Tensor) -> Tensor:
    # On the meta device, so that code which bypasses the lookup cannot compute on one unnoticed.
    with inference_mode(False):  # so that it counts its edits
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


class Writer:
    """Takes down the script of a step while it is recorded."""

    def __init__(self, given: Sequence[Tensor]) -> None:
        self.names, self.given = Names(given), list(given)
        self.is_complete = True
        self._calls: list[tuple[Hashable, Any, list[Tensor], int | None, bool]] = []
        self._ending: Hashable = None

    def before(self, func: Any, args: Any, kwargs: Any) -> Hashable:
        try:
            return self.names.call(func, args, kwargs)
        except OffScript:
            self.is_complete = False
            return None

    def after(self, key: Hashable, func: Any, result: Any, ran_ops: bool) -> None:
        parts = result if isinstance(result, (tuple, list)) else (result,)
        made = [part for part in parts if isinstance(part, Tensor)]
        returns = self.names.numbers.get(id(result))
        if returns is not None:
            made = []
        elif made:
            is_new = (
                ran_ops and len(made) == len(parts) and not any(id(t) in self.names.numbers for t in made)
            )
            self.is_complete &= is_new and all(map(is_strided, made))
            self.names.add(made)
        elif result is not NotImplemented:  # as from `h == None`
            self.is_complete &= name_of(func) in _REPLAYABLE or func is SET_GRAD_ENABLED
        self._calls.append((key, result, made, returns, func is SET_GRAD_ENABLED))

    def detached(self, old: Tensor, new: Tensor) -> None:
        """Outside any call. The caller keeps `new` alive."""
        names = self.names
        if (source := names.sources.get(id(old), names.numbers.get(id(old)))) is None:
            self.is_complete = False
        else:
            names.sources[id(new)] = source

    def mark(self, key: Hashable, made: list[Tensor]) -> None:
        """A line for something that is no call."""
        self.names.add(made)
        self._calls.append((key, made, made, None, False))

    def end(self, returned: Any) -> None:
        try:
            self._ending = self.names.ending(returned)
        except OffScript:
            self.is_complete = False

    def publish(self, opening: Hashable, payload: Any) -> None:
        """From now on, `follow` gives `payload` for a step that does the same."""
        global _scripts, _size
        if _size > MAX_CALLS:
            _scripts, _size = Line(), 0
        line, stand_ins = _scripts, []
        for key, result, made, returns, is_real in [
            (opening, self.given, self.given, None, False),
            *self._calls,
        ]:
            if key not in line.following:
                new = Line()
                new.made, new.returns, new.is_real = [*map(_stand_in, made)], returns, is_real
                new.numbers = {id(s): self.names.numbers[id(t)] for s, t in zip(new.made, made)}
                new.need_gradients = [tensor.requires_grad for tensor in made]
                if made:
                    new.result = new.made[0] if isinstance(result, Tensor) else type(result)(new.made)
                elif returns is None:
                    new.result = result
                line.following.setdefault(key, new)
                _size += 1
            line = line.following[key]
            stand_ins += line.made
        line.following[self._ending] = payload, stand_ins


class Follower(Names, TorchFunctionMode):
    def __init__(self, start: Line) -> None:
        self.line = start
        self.given, self.tensors, self.numbers = start.made, start.made.copy(), start.numbers.copy()

    def _outside(self, tensor: Tensor) -> Hashable:
        """No script has the description of a tensor that is not strided, so that needs no check here."""
        try:
            if not (type(tensor) is Tensor and tensor.is_meta):
                return _attributes(tensor), tensor.stride()
            memory = tensor.untyped_storage()
            return _detached([own.untyped_storage() is memory for own in self.tensors].index(True), tensor)
        except (RuntimeError, ValueError):  # it has no strides, or shares its memory with no stand-in
            raise OffScript from None

    def take(self, line: Line) -> Any:
        """The result of a line that makes tensors."""
        self.tensors += line.made
        self.numbers |= line.numbers
        return result.copy() if type(result := line.result) is list else result

    def perform(self, run: Callable[[list[Tensor]], Any]) -> Hashable:
        return self.ending(watch(functools.partial(run, self.given), self))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        following, self.line = self.line.following, LOST
        if not (following and (line := following.get(self.call(func, args, kwargs)))):
            if func is SET_GRAD_ENABLED:  # on the way out of a `no_grad` block
                return func(*args)
            raise OffScript
        self.line = line
        if line.made:
            return self.take(line)
        if line.is_real:
            return func(*args)
        return line.result if line.returns is None else self.tensors[line.returns]


def start_of(opening: Hashable) -> Line | None:
    """The first line of the scripts that open like this, if there are any."""
    return _scripts.following.get(opening)


def follow(
    start: Line, run: Callable[[list[Tensor]], Any], kind: type[Follower] = Follower
) -> tuple[Any, list[Tensor]] | None:
    """Run a step on stand-ins. Returns None if no script has what it did; it may then have been cut short.

    Otherwise returns the script's payload, and the tensors by name; those from outside the step are real.
    """
    follower = kind(start)
    try:
        ending = follower.perform(run)
        found: Any = follower.line.following.get(ending)
    except (OffScript, Exception):  # a real error comes again when the step is recorded
        return None
    # A stand-in is only ever edited by code that bypasses the lookup, such as TorchScript.
    return None if found is None or any(map(version_of, found[1])) else (found[0], follower.tensors)
