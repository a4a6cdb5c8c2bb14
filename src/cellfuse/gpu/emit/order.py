"""Order the statements of a step, and put barriers between those that touch the same memory.

    load bias                               before the loop:  load bias;  load x;  arrive
    load x                                  each step:        wait
    load h, from all members                                  load h, from all members
    z = dot(h, W) + x + bias       ==>                        z = dot(h, W) + x + bias
    store next h                                              store next h
    store y                                                   arrive
                                                              store y;  load the next step's x

A team's barrier has two halves. Only what other members need comes before a program arrives, and what else
can be done comes before it waits.
"""

import itertools
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from cellfuse.gpu.emit.source import NAME, Access, Statement

ARRIVE, WAIT = Statement(["arrive"]), Statement(["wait"])  # for the caller to write out
BLOCK_BARRIER = Statement(["tl.debug_barrier()"])
_BARRIERS = (ARRIVE, WAIT, BLOCK_BARRIER)
_HORIZON = 2  # steps, after which every record has been used again, or never will be


class Ordered(NamedTuple):
    before: list[Statement]  # the loop
    step: list[Statement]


class _Hazard(NamedTuple):
    """Two accesses whose order matters. Times count statements from the start of the later one's step."""

    earlier: int  # negative if it is in an earlier step
    later: int
    is_remote: bool  # two members may be involved


def order_loop(
    entry: list[Statement], step: list[Statement], carried: Collection[str], members: int, room: int
) -> Ordered:
    """`entry` runs once before the steps. Each of those sees new values of `position` and of the `carried`.

    Up to `room` bytes are loaded a step early. The caller sets `ahead` to that step's position, or to the
    same at the last step.
    """
    counts = Counter(name for statement in step for name in statement.defines)
    mutable = {name for name, count in counts.items() if count > 1}
    stored = {access.buffer for statement in step for access in statement.accesses if access.is_store}

    def independent(of: set[str]) -> list[Statement]:
        """Those that could run at any time."""
        varying, found = {*of, *mutable, *carried}, []
        for statement in step:
            is_simple = len(statement.lines) == 1 and statement.defines
            is_pure = is_simple and not any(access.buffer in stored for access in statement.accesses)
            if is_pure and varying.isdisjoint(statement.uses | statement.defines):
                found.append(statement)
            else:
                varying |= statement.defines
        return found

    invariant = independent({"position"})
    step = _without(step, invariant)
    step, first, ahead = _prefetched(step, independent(set()), room)

    before = [*invariant, *entry]
    if remote := [hazard for hazard in _hazards(step, members) if hazard.is_remote]:
        step = _deferred(_with_team_barriers(step, remote), mutable, members)
        leading = [*itertools.takewhile(lambda statement: statement is not WAIT, step)]
        if any(
            h.is_remote and h.later >= len(entry) > h.earlier >= 0 for h in _hazards(entry + leading, members)
        ):
            before += [ARRIVE, WAIT]
        before += [ARRIVE] * (ARRIVE not in leading)
        # As late as that, the loads are done before the next arrival has to wait for them.
        end = len(step) - step[::-1].index(ARRIVE)
        end = step.index(WAIT, end) if WAIT in step[end:] else len(step)
    else:
        end = len(first.names)
    step[end:end] = ahead
    before = with_block_barriers(before) + [BLOCK_BARRIER] * bool(entry)
    step = _loads_first(with_block_barriers(step, repeats=True), mutable, ahead, room)
    return Ordered(before + first.statements, step)


def _loads_first(
    step: list[Statement], mutable: set[str], ahead: list[Statement], room: int
) -> list[Statement]:
    """After each barrier, up to `room` bytes are asked for at once.

    The compiler moves no load past a store or a product, so each would wait for memory in its turn.
    """
    ordered: list[Statement] = []
    for is_barrier, group in itertools.groupby(step, _BARRIERS.__contains__):
        run, loads, late, left = [*group], [], set(mutable), room
        for own in [] if is_barrier else run:
            is_free = len(own.lines) == 1 and late.isdisjoint(own.uses | own.defines) and own not in ahead
            if is_free and own.is_load and (left := left - own.accesses[0].size) >= 0:
                loads.append(own)
            if own.accesses or not is_free:
                late |= own.defines
        first = _with_sources(loads, run)
        ordered += [*(own for own in run if own in first), *_without(run, first)]
    return ordered


def _without(statements: list[Statement], others: Collection[Statement]) -> list[Statement]:
    return [statement for statement in statements if statement not in set(others)] if others else statements


class _Fetch(NamedTuple):
    statements: list[Statement]
    names: list[str]


def _prefetched(
    step: list[Statement], pure: list[Statement], room: int
) -> tuple[list[Statement], _Fetch, list[Statement]]:
    """The step with its own inputs at hand; and the loads for the first step, and for the next one."""
    loads, loaded, addresses = [], set[str](), []
    for statement in pure:
        if not loaded.isdisjoint(statement.uses):
            loaded |= statement.defines
        elif not statement.is_load:
            addresses.append(statement)
        else:
            loaded |= statement.defines
            if (room := room - statement.accesses[0].size) >= 0:
                loads.append(statement)
    needed = _with_sources(loads, addresses)
    names = [name for load in loads for name in load.defines]

    def copies(position: str) -> list[Statement]:
        new = {name: f"{name}_{position}" for statement in needed for name in statement.defines}
        new |= {"position": position} | {name: f"{name}_next" for name in names}
        return [
            Statement([NAME.sub(lambda match: new.get(match[0], match[0]), own.lines[0])], own.accesses)
            for own in pure
            if own in needed
        ]

    taken = [Statement([f"{name} = {name}_next"]) for name in names]
    return taken + _without(step, loads), _Fetch(copies("first"), names), copies("ahead")


def _with_sources(roots: Collection[Statement], among: Sequence[Statement]) -> set[Statement]:
    """`roots`, and those `among` the statements that compute what they use."""
    found, wanted = set(roots), {name for root in roots for name in root.uses}
    for statement in reversed(among):
        if not wanted.isdisjoint(statement.defines):
            found.add(statement)
            wanted |= statement.uses
    return found


def _hazards(statements: Sequence[Statement], members: int, horizon: int = _HORIZON) -> Iterator[_Hazard]:
    by_buffer: dict[object, list[tuple[int, Access]]] = {}
    for time, statement in enumerate(statements):
        for access in dict.fromkeys(statement.accesses):
            by_buffer.setdefault(access.buffer, []).append((time, access))
    for own in by_buffer.values():
        if not any(access.is_store for _, access in own):
            continue
        for (i, a), (j, b), distance in itertools.product(own, own, range(horizon + 1)):
            apart = distance + b.shift - a.shift
            is_same_record = not (apart % a.period if a.period else apart)
            overlaps = a.extent[0] < b.extent[1] and b.extent[0] < a.extent[1]
            if (distance or i < j) and (a.is_store or b.is_store) and is_same_record and overlaps:
                # The schedule sees to it that the members need nothing of each other within a phase.
                is_one_phase = not distance and statements[i].phase is statements[j].phase
                is_remote = members > 1 and (a.owner is None or a.owner != b.owner) and not is_one_phase
                yield _Hazard(i - distance * len(statements), j, is_remote)


def _is_covered(hazard: _Hazard, barriers: Collection[int], length: int) -> bool:
    """`barriers` are the statements that have one before them, in every step."""
    return any((hazard.later - time) % length < hazard.later - hazard.earlier for time in barriers)


def _fewest_barriers(hazards: Collection[_Hazard], length: int, given: Collection[int] = ()) -> set[int]:
    """Each goes as late as it can. Hazards within a step come first, as they leave the least choice."""
    barriers = set(given)
    for hazard in sorted(hazards, key=lambda hazard: (-(hazard.earlier // length), hazard.later)):
        if not _is_covered(hazard, barriers, length):
            barriers.add(hazard.later)
    return barriers - set(given)


def _with_team_barriers(step: list[Statement], hazards: list[_Hazard]) -> list[Statement]:
    length = len(step)
    waits = _fewest_barriers(hazards, length)
    # A program arrives after the last statement that another has to wait for, or else after the wait before.
    leads = {wait: min((wait - 1 - other) % length + 1 for other in waits) for wait in waits}
    for earlier, later, _ in hazards:
        wait = min(waits, key=lambda time: (later - time) % length)
        leads[wait] = min(leads[wait], later - (later - wait) % length - earlier)
    arrivals = {(wait - lead) % length for wait, lead in leads.items()}
    return [
        own
        for time, statement in enumerate(step)
        for own in (*[WAIT] * (time in waits), statement, *[ARRIVE] * (time in arrivals))
    ]


def _deferred(step: list[Statement], mutable: set[str], members: int) -> list[Statement]:
    """What can come after an arrival does."""
    fixed = {step[time % len(step)] for hazard in _hazards(step, members) for time in hazard[:2]}
    fixed.update(own for own in step if len(own.lines) > 1 or not mutable.isdisjoint(own.defines))
    ordered, start = [], 0
    for end, statement in enumerate(step, 1):
        if statement is ARRIVE:
            run = step[start : end - 1]
            urgent = _with_sources(fixed.intersection(run), run)
            ordered += [*(own for own in run if own in urgent), ARRIVE, *_without(run, urgent)]
        elif statement is WAIT or end == len(step):
            ordered += step[start:end]
        else:
            continue
        start = end
    return ordered


def with_block_barriers(statements: list[Statement], repeats: bool = False) -> list[Statement]:
    """The threads of a program meet between a store and any other access of the same elements."""
    given = [time for time, own in enumerate(statements) if own in _BARRIERS]
    barriers = _fewest_barriers([*_hazards(statements, 1, _HORIZON * repeats)], len(statements), given)
    return [
        own for time, one in enumerate(statements) for own in (*[BLOCK_BARRIER] * (time in barriers), one)
    ]
