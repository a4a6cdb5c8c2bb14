"""Nests of tuples, lists, dicts and namedtuples, with tensors or None at the leaves.

Unlike torch's private pytrees, these match as a Python loop would take them: a list stands for a
tuple, and the order of a dict's keys doesn't matter.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor

MAX_DEPTH = 32
NUMBERS = (bool, int, float, complex)
_CONTAINERS = (tuple, list, dict)


class Structure(NamedTuple):
    """A nest without its tensors. `kind` is `Tensor`, `NoneType`, or the type of a container.

    A state may also hold Python numbers. They are part of its structure, each as the one key of its type.
    """

    kind: type
    keys: tuple[Any, ...] = ()
    children: tuple["Structure", ...] = ()

    def __str__(self) -> str:
        if self.kind in (Tensor, type(None)):
            return "tensor" if self.kind is Tensor else "None"
        if issubclass(self.kind, NUMBERS):
            return repr(self.keys[0])
        if issubclass(self.kind, dict):
            return "{" + ", ".join(f"{key!r}: {child}" for key, child in zip(self.keys, self.children)) + "}"
        return "(" + ", ".join(map(str, self.children)) + ")"


LEAF, _NONE = Structure(Tensor), Structure(type(None))
_PAIR = Structure(tuple, (), (LEAF, LEAF))  # as common as a leaf, and worth knowing at a glance


def flatten(nest: Any, name: str) -> tuple[list[Tensor], Structure]:
    """The tensors of `nest` in order, and its structure. `name` is for error messages."""
    if isinstance(nest, Tensor):
        return [nest], LEAF
    leaves: list[Tensor] = []
    return leaves, _describe(nest, leaves, name, 0)


def flatten_state(nest: Any, name: str = "the state") -> tuple[list[Tensor], Structure]:
    """The same, for a nest that may hold Python numbers."""
    if isinstance(nest, Tensor):
        return [nest], LEAF
    leaves: list[Tensor] = []
    return leaves, _describe(nest, leaves, name, 0, NUMBERS)


def spread(nest: Any) -> tuple[list[Any], Structure]:
    """Like `flatten`, but whatever is not a container is a leaf."""
    items: list[Any] = []
    return items, _spread(nest, items, 0)


def _spread(item: Any, items: list[Any], depth: int) -> Structure:
    if not isinstance(item, _CONTAINERS):
        items.append(item)
        return LEAF
    if depth == MAX_DEPTH:
        raise ValueError(f"the state is nested more than {MAX_DEPTH} levels deep")
    keys, children = (tuple(item), item.values()) if isinstance(item, dict) else ((), item)
    return Structure(type(item), keys, tuple([_spread(child, items, depth + 1) for child in children]))


def _describe(item: Any, leaves: list[Tensor], name: str, depth: int, numbers: Any = ()) -> Structure:
    if isinstance(item, Tensor):
        leaves.append(item)
        return LEAF
    if item is None:
        return _NONE
    if depth == MAX_DEPTH:
        raise ValueError(f"{name} is nested more than {MAX_DEPTH} levels deep")
    if type(item) is tuple and len(item) == 2 and isinstance(item[0], Tensor) and isinstance(item[1], Tensor):
        leaves += item
        return _PAIR
    if not isinstance(item, _CONTAINERS):
        if isinstance(item, numbers):
            return Structure(type(item), (item,))
        raise TypeError(f"{name} must be a tensor, or tuples, lists and dicts of tensors; found {type(item)}")
    keys, children = (tuple(item), item.values()) if isinstance(item, dict) else ((), item)
    parts = []
    for child in children:
        if isinstance(child, Tensor):
            leaves.append(child)
            parts.append(LEAF)
        else:
            parts.append(_describe(child, leaves, name, depth + 1, numbers))
    return tuple.__new__(Structure, (type(item), keys, tuple(parts)))


def match(structure: Structure, nest: Any) -> list[Tensor] | None:
    """The tensors of `nest` in the order of `structure`, or None if it is built differently."""
    if structure.kind is Tensor:
        return [nest] if isinstance(nest, Tensor) else None
    if structure is _PAIR and type(nest) is tuple and len(nest) == 2:
        return [*nest] if isinstance(nest[0], Tensor) and isinstance(nest[1], Tensor) else None
    if structure.kind is type(None):
        return [] if nest is None else None
    if issubclass(structure.kind, NUMBERS):
        return [] if type(nest) is structure.kind and repr(nest) == repr(structure.keys[0]) else None
    if (nest := _items(structure, nest)) is None:
        return None
    leaves = []
    for child, item in zip(structure.children, nest):
        found = match(child, item)
        if found is None:
            return None
        leaves += found
    return leaves


def _items(structure: Structure, nest: Any) -> tuple[Any, ...] | list[Any] | None:
    """What `nest` has in place of each child of a container; None if it is another container."""
    if issubclass(structure.kind, dict):
        if not isinstance(nest, dict) or nest.keys() != set(structure.keys):
            return None
        nest = [nest[key] for key in structure.keys]
    return nest if isinstance(nest, (tuple, list)) and len(nest) == len(structure.children) else None


def parts(structure: Structure, nest: Any) -> list[tuple[Structure, Any]] | None:
    """What `nest` has in place of each tensor, number and None of `structure`; None if containers differ."""
    if not issubclass(structure.kind, _CONTAINERS):
        return [(structure, nest)]
    if (nest := _items(structure, nest)) is None:
        return None
    found = [*map(parts, structure.children, nest)]
    return None if None in found else [part for own in found for part in own or ()]


def split_result(structure: Structure, returned: Any) -> tuple[Any, Any]:
    """A step's y and new state, from that pair or from a bare state, whose first tensor is then y.

    The state was built as `structure`. Numbers and tensors may change places, and anything may replace None.
    """

    def fits(nest: Any) -> bool:
        found = parts(structure, nest)
        return found is not None and all(
            old is _NONE or isinstance(new, (Tensor, *NUMBERS)) for old, new in found
        )

    if (leaves := match(structure, returned)) is None:
        if isinstance(returned, (tuple, list)) and len(returned) == 2 and fits(returned[1]):
            return returned[0], returned[1]
        if not fits(returned):
            found = flatten_state(returned, "the step's result")[1]
            raise ValueError(
                f"the step must return (y, state) or the state, built like init, {structure}; "
                f"it returned {found}"
            )
        leaves = flatten_state(returned)[0]
    return leaves[0] if leaves else None, returned


def paths(structure: Structure, name: str) -> list[str]:
    """How each tensor of a nest called `name` is written."""
    if structure.kind is Tensor:
        return [name]
    keys = structure.keys or range(len(structure.children))
    return [path for key, child in zip(keys, structure.children) for path in paths(child, f"{name}[{key!r}]")]


def unflatten(structure: Structure, leaves: Iterable[Any]) -> Any:
    """The inverse of `flatten`."""
    rest = iter(leaves)
    if structure is LEAF:
        return next(rest)
    return (next(rest), next(rest)) if structure is _PAIR else _build(structure, rest)


def _build(structure: Structure, leaves: Iterator[Tensor]) -> Any:
    kind: Any = structure.kind
    if kind is Tensor:
        return next(leaves)
    if kind is type(None):
        return None
    children = []
    for child in structure.children:
        children.append(next(leaves) if child is LEAF else _build(child, leaves))
    if kind is tuple:
        return tuple(children)
    if issubclass(kind, NUMBERS):
        return structure.keys[0]
    if issubclass(kind, dict):
        items = dict(zip(structure.keys, children))
        return items if hasattr(kind, "default_factory") else kind(items)
    return kind(*children) if hasattr(kind, "_fields") else kind(children)
