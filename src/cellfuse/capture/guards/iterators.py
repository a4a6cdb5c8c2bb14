"""See how far an iterator has come, without moving it on."""

import gc
import itertools
import types
from collections.abc import Iterator
from typing import Any

_MAX_DEPTH = 3
_MAX_PARTS = 256


def remaining(iterator: Any) -> int | None:
    """None if it does not say, is endless, or has more items than a length can count."""
    try:
        return iterator.__length_hint__()
    except (AttributeError, TypeError, OverflowError):
        return None


def progress(iterator: Any, depth: int = _MAX_DEPTH) -> list[Any]:
    """What changes as a generator or the like moves on: its line, its variables, and the iterators in it."""
    kind = type(iterator)
    frame = iterator.gi_frame if kind is types.GeneratorType else None
    parts = gc.get_referents(iterator)[:_MAX_PARTS]
    parts += [item for part in parts if type(part) is tuple for item in part[:_MAX_PARTS]]  # as in a `zip`
    inner = [progress(part, depth - 1) for part in parts if depth and issubclass(type(part), Iterator)]
    is_builtin = kind.__module__ in ("builtins", "itertools")
    left = repr(iterator) if kind is itertools.count else remaining(iterator) if is_builtin else None
    return [frame and frame.f_lasti, left, parts, inner]
