"""Notice a step that keeps state outside `state`: in attributes, closures, globals or a generator.

A `Snapshot` walks the Python objects that a step can reach and keeps a shallow copy of each.
"""

import abc
import argparse
import functools
import io
import pickle
import random
import sys
import threading
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from itertools import filterfalse
from operator import is_, itemgetter, setitem
from queue import Queue, SimpleQueue
from typing import Any

import numpy as np
import torch

from cellfuse.capture.guards import generators, iterators
from cellfuse.capture.guards.effects import Effects
from cellfuse.capture.guards.places import MISSING as _MISSING
from cellfuse.capture.guards.places import Place
from cellfuse.compat import modules

MAX_OBJECTS = 1000
_MAX_CODES = 4096
_FEW = 20  # objects, which are visited without counting
MAX_ITEMS = 256  # of a larger container, only the length and the last items are watched
_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, torch.Tensor, torch.nn.Parameter})
_are_atoms = _ATOMS.issuperset
_TRUSTED = frozenset({"torch", "numpy", "cellfuse", *sys.stdlib_module_names})
_USUAL_BASES = ((object,), (torch.nn.Module,))
_NAMESPACES = (torch.nn.Module, types.SimpleNamespace, argparse.Namespace)
# A module has a dozen containers for its hooks and members, and most are empty.
_BOOKKEEPING = [name for name, value in vars(torch.nn.Module()).items() if isinstance(value, (dict, set))]
_bookkeeping = itemgetter(*_BOOKKEEPING)


# A name for messages, `read(*where)`, `write(*where, value)`, `where`, and the value that was read.
_Probe = tuple[str, Callable[..., Any], Callable[..., Any] | None, tuple[Any, ...], Any]


class Snapshot:
    def __init__(self, step: Callable[..., Any], limit: int = MAX_OBJECTS) -> None:
        self.is_cut_short = False  # by the `limit` on its objects
        self.is_partial = False  # whether it reaches a generator, whose progress may not show
        self.is_restorable = True
        self.code: list[Any] = []  # keys for the functions and classes that it reaches
        self._dicts: list[tuple[dict, dict]] = []
        self._empty: list[Any] = []
        self._probes: list[_Probe] = []
        self._generators: list[tuple[Iterator[Any], list[Any]]] = []
        self._python_state, self._numpy_state = generators.python_state(), generators.numpy_state()
        self._was_alone = threading.active_count() == 1
        seen: set[int] = set()
        self.objects: list[Any] = [step]
        queue = self.objects
        self._add_containers(modules.GLOBAL_HOOKS)
        for item in queue:
            if (key := id(item)) in seen:
                continue
            seen.add(key)
            for found in _visitor(type(item))(self, item):  # type: ignore[arg-type]
                if type(found) not in _ATOMS:
                    queue.append(found)
            if len(seen) > _FEW and len(self._dicts) + len(self._probes) >= limit:
                self.is_cut_short = True
                break

    def change(self, is_harmless: Callable[[Any, Any], bool] = lambda old, new: False) -> str | None:
        """The first of the `changes`, if there is any."""
        return next(self.changes(is_harmless), None)

    def changes(self, is_harmless: Callable[[Any, Any], bool]) -> Iterator[str]:
        """What has changed since the snapshot, apart from attributes for which `is_harmless(old, new)`."""
        for live, saved in self._dicts:
            if len(live) != len(saved) or not all(map(is_, live.values(), saved.values())):
                for key in saved | live:
                    old, new = saved.get(key, _MISSING), live.get(key, _MISSING)
                    if not _same(old, new) and not is_harmless(old, new):
                        yield f"`{key}`"
        if any(self._empty):
            yield "a dict or set"
        if generators.python_state() != self._python_state:
            yield "Python's `random`"
        if self._numpy_state and generators.numpy_state() != self._numpy_state:
            yield "NumPy's random generator"
        for name, read, _, where, saved in self._probes:
            if (value := read(*where)) is not saved and not _same(value, saved):
                yield name

    def has_advanced_a_generator(self) -> bool:
        """As far as that shows. Beside other threads, it cannot be told who did."""
        return self.is_alone and not all(_same(iterators.progress(it), old) for it, old in self._generators)

    def lengths(self) -> Iterator[tuple[Any, int]]:
        """The lists, deques, sets and long dicts, each with the length that it had."""
        for _, read, write, where, _ in self._probes:
            if read is _items and isinstance(write, functools.partial):
                yield where[0], write.args[0]

    def rebound(self) -> list[tuple[Place, Any, Any]]:
        """The places that the step has given another value, each with its old value and its new one."""
        own = None if self.is_alone else self._effects()
        found = {}
        for place, old in self._suspects():
            is_new = not _same(old, new := place.get())
            if is_new and (own is None or own.assigns(place.name) or own.edits(place.owner)):
                found[id(place.owner), place.key] = place, old, new
        return [*found.values()]

    def _suspects(self) -> list[tuple[Place, Any]]:
        """Places with their old values. All others are as they were."""
        dicts = self._edited_dicts()
        probes = [probe for probe in self._probes if probe[1](*probe[3]) is not probe[4]]
        added = [(live, key) for live, saved in dicts for key in live.keys() - saved.keys()]
        added += [(live, key) for live in self._empty if live and isinstance(live, dict) for key in live]
        return [*_places(dicts, probes, object), *((_item(*where), _MISSING) for where in added)]

    def holder(self, tensor: torch.Tensor) -> Place | None:
        """A place that held `tensor`."""
        return next((place for place, old in self.places() if old is tensor), None)

    def tensors(self) -> list[torch.Tensor]:
        """Those that places held."""
        return [old for _, old in self.places() if isinstance(old, torch.Tensor)]

    def places(self, kinds: Any = object) -> Iterator[tuple[Place, Any]]:
        """Those that held a value of one of these `kinds`, each with that."""
        return _places(self._dicts, self._probes, kinds)

    def _edited_dicts(self) -> list[tuple[dict, dict]]:
        return [
            (live, saved)
            for live, saved in self._dicts
            if len(live) != len(saved)
            or not (all(map(is_, live.values(), saved.values())) and all(map(is_, live, saved)))
        ]

    def can_undo(self) -> bool:
        """Whether `restore` would take back all that has changed so far."""
        lost = (probe for probe in self._probes if probe[2] is None)
        return not self.is_partial and all(_same(read(*where), old) for _, read, _, where, old in lost)

    def may_store(self) -> bool:
        """Whether the step's code could keep anything from one step to the next."""
        return self._effects().may_store()

    def line_of(self, change: str) -> str:
        """Where the step's code makes a change that `change` has named, if that can be told."""
        name = change.strip("`") if change.startswith("`") else "random" if "random" in change else None
        return self._effects().line_of(name)

    @property
    def is_alone(self) -> bool:
        """Whether no other thread can have changed anything. A signal's handler still may have."""
        return self._was_alone and threading.active_count() == 1

    def restore(self, sparing: bool = False) -> None:
        """Undo what can be undone. If `sparing` or not alone, only what the step's code could have done."""
        own = self._effects() if sparing or not self.is_alone else None
        for live, saved in self._edited_dicts():
            for key in {*saved, *live}:
                old, is_own = saved.get(key, _MISSING), own is None or own.assigns(key) or own.edits(live)
                if is_own and live.get(key, _MISSING) is not old:
                    live.pop(key) if old is _MISSING else setitem(live, key, old)
        for container in self._empty:
            if own is None or own.edits(container) or any(map(own.assigns, list(container))):
                container.clear()
        if own is None or own.draws:
            if generators.python_state() != self._python_state:
                generators.set_python_state(self._python_state)
            if self._numpy_state and generators.numpy_state() != self._numpy_state:
                generators.set_numpy_state(self._numpy_state)
        for probe in self._probes:
            _, read, write, where, saved = probe
            if write and not _same(read(*where), saved) and (own is None or self._is_own(own, probe)):
                write(*where, saved)

    def _is_own(self, own: Effects, probe: _Probe) -> bool:
        """Whether the step's code could have changed what a probe reads."""
        name, read, write, where, _ = probe
        if not where:
            return own.draws
        return own.edits(where[0]) if read is _items or write is _fill else own.assigns(name.strip("`"))

    def _effects(self) -> Effects:
        variables = [(name.strip("`"), saved) for name, _, _, _, saved in self._probes]
        return Effects(self.objects, variables + [item for _, saved in self._dicts for item in saved.items()])

    def _add_containers(self, containers: Iterable[Any]) -> None:
        """Dicts and sets."""
        self._empty += filterfalse(None, containers)
        self.objects += filter(None, containers)

    def _visit_dict(self, item: dict) -> Iterable[Any]:
        if not item:
            self._empty.append(item)
            return ()
        if len(item) > MAX_ITEMS:
            return self._visit(item)
        self._dicts.append((item, saved := dict(item)))
        return () if _are_atoms(map(type, saved.values())) else saved.values()

    def _visit_module(self, module: torch.nn.Module) -> Iterable[Any]:
        if (others := _beside_bookkeeping(tuple(members := module.__dict__))) is None:
            return self._visit_instance(module)
        self._dicts.append((members, members.copy()))
        self._add_containers(_bookkeeping(members))
        return type(module), *map(members.get, others)

    def _watch(
        self, name: str, read: Callable[..., Any], write: Callable[..., Any] | None, *where: Any
    ) -> Any:
        if write is None:
            self.is_restorable = False
        self._probes.append((name, read, write, where, value := read(*where)))
        return value

    def _visit_library_module(self, module: torch.nn.Module) -> Iterable[Any]:
        if (contents := modules.contents(module)) is None:
            return self._visit(module)
        # Its own code keeps no state in Python, but a step may keep some on it.
        self._dicts.append((members := vars(module), members.copy()))
        self.code.append(type(module))
        return contents

    def _visit(self, item: Any) -> Iterable[Any]:
        """Start watching `item`, and return the objects that it refers to."""
        if isinstance(item, dict) and len(item) <= MAX_ITEMS:
            return self._visit_dict(item)
        if isinstance(item, set) and not item:
            self._empty.append(item)
            return ()
        if isinstance(item, (list, deque, set, dict)):
            is_lost = len(item) > MAX_ITEMS and (isinstance(item, set) or getattr(item, "maxlen", None))
            write = None if is_lost else functools.partial(_refill, len(item))
            return self._watch(f"a {type(item).__name__}", _items, write, item)
        if isinstance(item, (tuple, frozenset)):
            return self._visit_tuple(item)
        if isinstance(item, types.BuiltinMethodType):
            return self._visit_builtin(item)
        if isinstance(item, functools.partial):
            return self._visit_partial(item)
        if isinstance(item, type):
            return self._visit_class(item)
        if isinstance(item, io.IOBase) and _is_only_written(item):  # as by a logger
            return ()
        if isinstance(
            item, (np.ndarray, np.random.Generator, np.random.RandomState, random.Random, Iterator)
        ):
            self._visit_stateful(item)
            return ()
        if isinstance(item, (types.ModuleType, torch.Tensor)):
            return ()
        if isinstance(item, _NAMESPACES) or not _is_trusted(type(item)):
            return self._visit_instance(item)
        if isinstance(item, (Queue, SimpleQueue)):
            self._watch("a queue", item.qsize, None)
        elif hasattr(item, "cache_info"):  # a memoised function could keep what it is given
            self.is_restorable = False
        elif isinstance(own := getattr(item, "__dict__", None), dict):
            self._dicts.append((own, dict(own)))
        return ()

    def _visit_tuple(self, item: tuple | frozenset) -> Iterable[Any]:
        return item if len(item) <= MAX_ITEMS else ()

    def _visit_method(self, method: types.MethodType) -> Iterable[Any]:
        return method.__self__, method.__func__

    def _visit_builtin(self, function: types.BuiltinMethodType) -> Iterable[Any]:
        return (function.__self__,)

    def _visit_partial(self, item: functools.partial) -> Iterable[Any]:
        return item.func, item.args, item.keywords

    def _visit_instance(self, item: Any) -> Iterable[Any]:
        found = [getattr(item, "__dict__", None), type(item)]
        for name in getattr(type(item), "__slots__", ()):
            if not name.startswith("__"):
                found.append(self._watch_attribute(item, name))
        return found

    def _visit_stateful(self, item: Any) -> None:
        if isinstance(item, np.ndarray):
            if item.size <= MAX_ITEMS:
                can_fill = type(item) is np.ndarray and item.flags.writeable and not item.dtype.hasobject
                self._watch("a NumPy array", np.ndarray.tobytes, _fill if can_fill else None, item)
        elif isinstance(item, (np.random.Generator, np.random.RandomState)):
            self._watch(
                "a NumPy random generator",
                functools.partial(_state_of, item),
                functools.partial(_set_state, item),
            )
        elif type(item) is random.Random:
            self._watch("a `random.Random`", item.getstate, item.setstate)
        elif type(item).__name__ == "count":
            self._watch("an `itertools.count`", item.__repr__, None)
        elif hasattr(item, "__length_hint__"):
            self._watch("an iterator", iterators.remaining, None, item)
        else:
            self._generators.append((item, iterators.progress(item)))
            self.is_partial, self.is_restorable = True, False

    def _watch_attribute(self, owner: Any, name: str) -> Any:
        return self._watch(f"`{name}`", _attribute, setattr, owner, name)

    def _visit_class(self, kind: type) -> Iterable[Any]:
        self.code.append(kind)
        if _is_library(str(kind.__module__)):  # torch derives classes from users', as for a parametrisation
            return filterfalse(_is_trusted, kind.__bases__)
        members, code, data = vars(kind), [], []
        for name in _own(tuple(members)):
            if type(value := members[name]) is types.FunctionType:
                code.append(value)
            elif hasattr(value, "__get__"):
                code.append(getattr(value, "fget", getattr(value, "__func__", value)))
            else:
                data.append(self._watch_attribute(kind, name))
        bases = kind.__bases__
        return *code, *data, *(() if bases in _USUAL_BASES else bases)

    def _visit_function(self, function: types.FunctionType) -> Iterable[Any]:
        variables, _ = _codes.get(id(function.__code__)) or _add_code(function.__code__)
        self.code.append(variables)
        found: list[Any] = []
        probes = self._probes
        if function.__defaults__ or function.__kwdefaults__ is not None:
            found += function.__defaults__, function.__kwdefaults__
        (self.objects if (members := function.__dict__) else self._empty).append(members)
        if cells := function.__closure__:
            for label, cell in zip(variables.cells, cells):
                probes.append((label, _contents, _set_contents, (cell,), value := _contents(cell)))
                found.append(value)
        if not _is_library(str(function.__module__)):
            scope, names = function.__globals__, variables.names
            for name in filter(scope.__contains__, names):
                probes.append((names[name], dict.get, setitem, (scope, name), value := scope.get(name)))
                if not isinstance(value, types.ModuleType):
                    found.append(value)
                elif not _is_library(value.__name__):
                    found += [self._watch_attribute(value, name) for name in names if name in vars(value)]
        return found


_VISITORS: dict[type, Callable[[Snapshot, Any], Iterable[Any]]] = {
    types.FunctionType: Snapshot._visit_function,
    types.MethodType: Snapshot._visit_method,
    functools.partial: Snapshot._visit_partial,
    dict: Snapshot._visit_dict,
    OrderedDict: Snapshot._visit_dict,
    tuple: Snapshot._visit_tuple,
    type: Snapshot._visit_class,
    abc.ABCMeta: Snapshot._visit_class,
    types.BuiltinMethodType: Snapshot._visit_builtin,
    types.ModuleType: lambda snapshot, module: (),
}


@functools.lru_cache(1024)
def _visitor(kind: type) -> Callable[[Snapshot, Any], Iterable[Any]]:
    """The way into `Snapshot._visit` for the common kinds of object, past its questions."""
    if kind in _VISITORS:
        return _VISITORS[kind]
    if issubclass(kind, torch.nn.Module) and all(map(_is_trusted, kind.__mro__)):
        return Snapshot._visit_library_module
    is_only_a_module = all(issubclass(base, torch.nn.Module) for base in kind.__mro__[:-1])
    if is_only_a_module and kind is not object and not issubclass(kind, Iterator):
        return Snapshot._visit_instance if hasattr(kind, "__slots__") else Snapshot._visit_module
    return lambda snapshot, item: snapshot._visit(item)  # which a subclass may extend


@functools.lru_cache(1024)
def _beside_bookkeeping(names: tuple[str, ...]) -> list[str] | None:
    """The other members of a module; None if it lacks some of those, or has too many."""
    is_usual = len(names) <= MAX_ITEMS and set(names).issuperset(_BOOKKEEPING)
    return [name for name in names if name not in _BOOKKEEPING] if is_usual else None


@functools.lru_cache(1024)
def _own(names: tuple[str, ...]) -> list[str]:
    """The members of a class that a step may use."""
    return [name for name in names if name[:2] != "__" or name == "__call__"]


class _Variables:
    """What the code of a function names. It stands for that code in keys, as hashing the code takes long."""

    def __init__(self, code: types.CodeType) -> None:
        self.cells = [f"`{name}`" for name in code.co_freevars]  # as messages name them
        self.names = {name: f"`{name}`" for name in _names(code)}


_variables = functools.lru_cache(_MAX_CODES)(_Variables)
_codes: dict[int, tuple[_Variables, types.CodeType]] = {}  # by id, which the entry keeps from being reused


def _add_code(code: types.CodeType) -> tuple[_Variables, types.CodeType]:
    if len(_codes) >= _MAX_CODES:
        _codes.clear()
    _codes[id(code)] = entry = _variables(code), code
    return entry


def _names(code: types.CodeType) -> tuple[str, ...]:
    inner = [name for const in code.co_consts if isinstance(const, types.CodeType) for name in _names(const)]
    return tuple(dict.fromkeys((*code.co_names, *inner)))


def _is_trusted(owner: Any) -> bool:
    """Whether a class or function comes from a library whose own bookkeeping is no state of the step."""
    return _is_library(str(owner.__module__))


@functools.lru_cache(1024)
def _is_library(module: str) -> bool:
    return module.partition(".")[0] in _TRUSTED


def _places(dicts: list[tuple[dict, dict]], probes: list[_Probe], kinds: Any) -> Iterator[tuple[Place, Any]]:
    for live, saved in dicts:
        for key, old in saved.items():
            if issubclass(type(old), kinds):
                yield _item(live, key), old
    for name, read, _, where, old in probes:
        if read is _items:
            if isinstance(where[0], (list, deque)) and len(where[0]) == len(old):
                yield from ((_item(where[0], i), x) for i, x in enumerate(old) if issubclass(type(x), kinds))
        elif not issubclass(type(old), kinds):
            continue
        elif read is _contents:
            yield Place(name.strip("`"), where[0], "cell_contents", False), old
        elif read is _attribute or read is dict.get:
            yield Place(name.strip("`"), where[0], where[1], read is dict.get), old


def _item(container: Any, key: Any) -> Place:
    return Place(str(key), container, key, True)


def _attribute(owner: Any, name: str) -> Any:
    return getattr(owner, name, _MISSING)


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return _MISSING


def _set_contents(cell: types.CellType, value: Any) -> None:
    Place("", cell, "cell_contents", False).set(value)


def _items(container: Any) -> list[Any]:
    if len(container) <= MAX_ITEMS:
        return list(container)
    return [len(container), *(container[-8:] if isinstance(container, list) else ())]


def _refill(length: int, container: Any, items: list[Any]) -> None:
    """Of a long container, only what has been added is taken out again."""
    if length <= MAX_ITEMS:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(items)
    while len(container) > length:
        container.popitem() if isinstance(container, dict) else container.pop()


def _fill(array: np.ndarray, data: bytes) -> None:
    array[...] = np.frombuffer(data, array.dtype).reshape(array.shape)


def _state_of(generator: Any) -> bytes:
    is_legacy = isinstance(generator, np.random.RandomState)
    return pickle.dumps(generator.get_state(legacy=False) if is_legacy else generator.bit_generator.state)


def _set_state(generator: Any, state: bytes) -> None:
    if isinstance(generator, np.random.RandomState):
        generator.set_state(pickle.loads(state))
    else:
        generator.bit_generator.state = pickle.loads(state)


def _is_only_written(stream: io.IOBase) -> bool:
    return stream is sys.stdout or stream is sys.stderr or stream.closed or not stream.readable()


def _same(a: Any, b: Any) -> bool:
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if type(a) is tuple and len(a) == 3 and type(a[1]) is tuple and len(a[1]) == 625:  # `random`'s state
        return a == b
    if isinstance(a, (list, tuple)):
        return len(a) == len(b) and (all(map(is_, a, b)) or all(map(_same, a, b)))
    return isinstance(a, (int, float, str, bytes, torch.device, torch.dtype)) and a == b
