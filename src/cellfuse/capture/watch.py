"""Notice a step that keeps state outside `state`: in attributes, closures, globals or a generator.

A `Snapshot` walks the Python objects that a step can reach and keeps a shallow copy of each.
"""

import argparse
import ctypes
import functools
import pickle
import random
import sys
import types
from collections import deque
from collections.abc import Callable, Iterator
from operator import is_
from typing import Any

import numpy as np
import torch

from cellfuse.capture.private import global_module_hooks

MAX_OBJECTS = 1000
MAX_ITEMS = 256  # of a larger container, only the length and the last items are watched
_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, torch.Tensor, torch.nn.Parameter})
_TRUSTED = frozenset({"torch", "numpy", "cellfuse", *sys.stdlib_module_names})
_NAMESPACES = (torch.nn.Module, types.SimpleNamespace, argparse.Namespace)
_MISSING = object()
_MT19937_BYTES = 624 * 4 + 4


class Snapshot:
    def __init__(self, step: Callable[..., Any]) -> None:
        self.is_partial = False  # whether it reaches a generator, whose progress cannot be seen
        self.is_restorable = True
        self.code: list[Any] = []  # of the functions and classes that it reaches
        self._dicts: list[tuple[dict, dict]] = []
        self._empty: list[Any] = []
        self._probes: list[tuple[str, Callable[[], Any], Any, Callable[[Any], Any] | None]] = []
        self._watch("Python's `random`", random.getstate, random.setstate)
        if "numpy.random" in sys.modules:
            self._watch("NumPy's random generator", _numpy_state, _set_numpy_state)
        seen: set[int] = set()
        queue = deque([step, *global_module_hooks()])
        while queue and len(self._dicts) + len(self._probes) < MAX_OBJECTS:
            item = queue.popleft()
            if id(item) in seen:
                continue
            seen.add(id(item))
            for child in self._visit(item):
                kind = type(child)
                if kind in _ATOMS:
                    continue
                if issubclass(kind, (dict, set)) and not child:  # a module has a dozen of these
                    self._empty.append(child)
                else:
                    queue.append(child)

    def change(self, is_harmless: Callable[[Any, Any], bool]) -> str | None:
        """What has changed since the snapshot, apart from attributes for which `is_harmless(old, new)`."""
        for live, saved in self._dicts:
            if len(live) != len(saved) or not all(map(is_, live.values(), saved.values())):
                for key in (*saved, *live):
                    old, new = saved.get(key, _MISSING), live.get(key, _MISSING)
                    if not _same(old, new) and not is_harmless(old, new):
                        return f"`{key}`"
        if any(self._empty):
            return "a dict or set"
        return next((name for name, read, saved, _ in self._probes if not _same(read(), saved)), None)

    def restore(self) -> None:
        """Undo what can be undone."""
        for live, saved in self._dicts:
            for key in live.keys() - saved.keys():
                del live[key]
            live.update({key: value for key, value in saved.items() if live.get(key, _MISSING) is not value})
        for container in self._empty:
            container.clear()
        for _, read, saved, write in self._probes:
            if write and not _same(read(), saved):
                write(saved)

    def _watch(self, name: str, read: Callable[[], Any], write: Callable[[Any], Any] | None) -> Any:
        self.is_restorable &= write is not None
        self._probes.append((name, read, value := read(), write))
        return value

    def _visit(self, item: Any) -> Any:
        """Start watching `item`, and return the objects that it refers to."""
        if isinstance(item, torch.nn.Module) and _is_trusted(type(item)):
            members = vars(item)
            if not (members["_forward_hooks"] or members["_forward_pre_hooks"] or "forward" in members):
                # Its own code keeps no state in Python, but a step may keep some on it.
                self._dicts.append((members, dict(members)))
                self.code.append(type(item))
                public = [value for name, value in members.items() if name[0] != "_"]
                return *public, *members["_modules"].values(), members["_buffers"]
        if isinstance(item, dict) and len(item) <= MAX_ITEMS:
            self._dicts.append((item, dict(item)))
            return item.values()
        if isinstance(item, (list, deque, set, dict)):
            is_lost = len(item) > MAX_ITEMS and (isinstance(item, set) or getattr(item, "maxlen", None))
            write = None if is_lost else functools.partial(_refill, item, len(item))
            return self._watch(f"a {type(item).__name__}", functools.partial(_items, item), write)
        if isinstance(item, (tuple, frozenset)):
            return item if len(item) <= MAX_ITEMS else ()
        if isinstance(item, types.FunctionType):
            return self._visit_function(item)
        if isinstance(item, types.MethodType):
            return item.__self__, item.__func__
        if isinstance(item, types.BuiltinMethodType):
            return (item.__self__,)
        if isinstance(item, functools.partial):
            return item.func, item.args, item.keywords
        if isinstance(item, type):
            return self._visit_class(item)
        if isinstance(
            item, (np.ndarray, np.random.Generator, np.random.RandomState, random.Random, Iterator)
        ):
            self._visit_stateful(item)
            return ()
        if isinstance(item, (types.ModuleType, torch.Tensor)):
            return ()
        if isinstance(item, _NAMESPACES) or not _is_trusted(type(item)):
            slots = [name for name in getattr(type(item), "__slots__", ()) if not name.startswith("__")]
            return getattr(item, "__dict__", None), type(item), *self._attributes(item, slots)
        if hasattr(item, "cache_info"):  # a memoised function could keep what it is given
            self.is_restorable = False
        elif isinstance(own := getattr(item, "__dict__", None), dict):
            self._dicts.append((own, dict(own)))
        return ()

    def _visit_stateful(self, item: Any) -> None:
        if isinstance(item, np.ndarray) and item.size <= MAX_ITEMS:
            self._watch("a NumPy array", item.tobytes, None)
        elif isinstance(item, (np.random.Generator, np.random.RandomState)):
            self._watch("a NumPy random generator", functools.partial(pickle.dumps, item), None)
        elif type(item) is random.Random:
            self._watch("a `random.Random`", item.getstate, item.setstate)
        elif type(item).__name__ == "count":
            self._watch("an `itertools.count`", item.__repr__, None)
        elif hasattr(item, "__length_hint__"):
            self._watch("an iterator", item.__length_hint__, None)
        else:
            self.is_partial, self.is_restorable = True, False

    def _attributes(self, owner: Any, names: Any) -> list[Any]:
        return [
            self._watch(
                f"`{name}`",
                functools.partial(getattr, owner, name, _MISSING),
                functools.partial(setattr, owner, name),
            )
            for name in names
        ]

    def _visit_class(self, kind: type) -> list[Any]:
        self.code.append(kind)
        if _is_trusted(kind):
            return []
        members = {
            name: value for name, value in vars(kind).items() if name[:2] != "__" or name == "__call__"
        }
        code = [
            getattr(v, "fget", getattr(v, "__func__", v)) for v in members.values() if hasattr(v, "__get__")
        ]
        data = self._attributes(
            kind, [name for name, value in members.items() if not hasattr(value, "__get__")]
        )
        return [*code, *data, *kind.__bases__]

    def _visit_function(self, function: types.FunctionType) -> list[Any]:
        self.code.append(function.__code__)
        found = [function.__defaults__, function.__kwdefaults__, function.__dict__]
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            write = functools.partial(setattr, cell, "cell_contents")
            found.append(self._watch(f"`{name}`", functools.partial(_contents, cell), write))
        if not _is_trusted(function):
            scope, names = function.__globals__, _names(function.__code__)
            for name in names:
                if name in scope:
                    write = functools.partial(scope.__setitem__, name)
                    found.append(value := self._watch(f"`{name}`", functools.partial(scope.get, name), write))
                    if (
                        isinstance(value, types.ModuleType)
                        and value.__name__.partition(".")[0] not in _TRUSTED
                    ):
                        found += self._attributes(value, [name for name in names if name in vars(value)])
        return found


@functools.lru_cache(4096)
def _names(code: types.CodeType) -> tuple[str, ...]:
    inner = [name for const in code.co_consts if isinstance(const, types.CodeType) for name in _names(const)]
    return tuple(dict.fromkeys((*code.co_names, *inner)))


def _is_trusted(owner: Any) -> bool:
    """Whether a class or function comes from a library whose own bookkeeping is no state of the step."""
    return str(owner.__module__).partition(".")[0] in _TRUSTED


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return _MISSING


def _items(container: Any) -> list[Any]:
    if len(container) <= MAX_ITEMS:
        return list(container)
    return [len(container), *(container[-8:] if isinstance(container, list) else ())]


def _refill(container: Any, length: int, items: list[Any]) -> None:
    """Of a long container, only what has been added is taken out again."""
    if length <= MAX_ITEMS:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(items)
    while len(container) > length:
        container.popitem() if isinstance(container, dict) else container.pop()


def _set_numpy_state(state: bytes) -> None:
    generator = np.random.get_bit_generator()  # type: ignore[attr-defined]
    if type(generator) is np.random.MT19937 and len(state) == _MT19937_BYTES:
        ctypes.memmove(generator.ctypes.state_address, state, _MT19937_BYTES)
    else:
        generator.state = pickle.loads(state)


def _numpy_state() -> bytes:
    generator = np.random.get_bit_generator()  # type: ignore[attr-defined]
    if type(generator) is np.random.MT19937:  # asking it for its state takes as long as a short call
        return ctypes.string_at(generator.ctypes.state_address, _MT19937_BYTES)
    return pickle.dumps(generator.state)


def _same(a: Any, b: Any) -> bool:
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if type(a) is tuple and len(a) == 3 and type(a[1]) is tuple and len(a[1]) == 625:  # `random`'s state
        return a == b
    if isinstance(a, (list, tuple)):
        return len(a) == len(b) and all(map(_same, a, b))
    return isinstance(a, (int, float, str, bytes, torch.device, torch.dtype)) and a == b
