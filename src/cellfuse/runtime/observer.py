"""Lets `explain` see what a call decides.

An event is a `Refusal`, an `Outside`, the job and mode of a loop, or a function that undoes side effects.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from cellfuse.ir.node import Node


class Outside(NamedTuple):
    """The values that torch computes around a loop."""

    before: list[Node]
    after: list[Node]


_events: ContextVar[list[object] | None] = ContextVar("cellfuse events", default=None)


def report(event: object) -> bool:
    """Returns whether anybody is listening."""
    events = _events.get()
    if events is not None:
        events.append(event)
    return events is not None


@contextmanager
def listening() -> Iterator[list[object]]:
    events: list[object] = []
    token = _events.set(events)
    try:
        yield events
    finally:
        _events.reset(token)
