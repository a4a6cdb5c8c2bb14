"""Keep a large state in one place, so that a step moves it through the caches once."""

from collections import Counter
from typing import NamedTuple

from cellfuse.ir import views
from cellfuse.ir.graph import Next
from cellfuse.ir.node import Node, Role, walk
from cellfuse.schedule.buffers import Buffers, Space
from cellfuse.schedule.stages import Schedule

_LARGE = 1024  # elements; a smaller state stays in the first-level cache however it is kept


class States(NamedTuple):
    in_place: frozenset[Node]  # each new element overwrites the old one
    homes: dict[Node, Next]  # new values that later sweeps read from the state, and not from a copy


def place_states(schedule: Schedule, buffers: Buffers, is_backward: bool) -> States:
    """Also removes the writes of those copies from the `schedule`."""
    in_place, homes = set(), {}
    readers = Counter(buffer for _, phase in schedule.phases() for buffer, _ in phase.reads())
    for _, phase in schedule.phases():
        for sweep in phase.sweeps:
            loads = set(sweep.loads())
            for value, into, window, _, _ in list(sweep.writes):
                if not isinstance(into, Next) or value.size < max(_LARGE, into.of.size):
                    continue
                state = into.of
                if buffers.places[state].space is not Space.CARRY or window != views.dense(value.shape):
                    continue
                # The sweep loads the old element once, before it computes the new one.
                is_only_read = readers[state] == 1 and state in loads
                if is_only_read and state in walk([value], lambda node, own=sweep.nodes: node not in own):  # type: ignore[misc]
                    in_place.add(state)
                # After a row's last step, the state goes to the caller's tensor, which can be read as well.
                is_callers = state.role is (Role.STATE_GRAD if is_backward else Role.STATE)
                is_local = value in sweep.nodes and buffers.places.get(value, (None,))[0] is Space.LOCAL
                if is_callers and is_local and value not in homes:
                    homes[value] = into
                    sweep.writes[:] = [write for write in sweep.writes if write.into is not value]
                    del buffers.places[value]
    return States(frozenset(in_place), homes)
