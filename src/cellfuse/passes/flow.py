"""Maximum flow, by Dinic's algorithm. One search of the network serves all paths of the same length."""

from collections import deque
from itertools import pairwise

Capacities = dict[int, dict[int, int]]  # what each edge has left; a missing vertex or edge defaults to none


def saturate(capacity: Capacities, start: int, goal: int) -> set[int]:
    """Send all that fits from `start` to `goal`, and return the vertices that more could still reach."""
    while goal in (depths := _depths(capacity, start)):
        onward = {
            here: [there for there, left in capacity[here].items() if left and depths[there] == depth + 1]
            for here, depth in depths.items()
        }
        path = [start]
        while path:
            here = path[-1]
            if here == goal:
                _send(capacity, path)
                del path[1:]
            elif not onward[here]:
                path.pop()
                if path:
                    onward[path[-1]].pop()
            elif capacity[here][onward[here][-1]]:
                path.append(onward[here][-1])
            else:
                onward[here].pop()
    return set(depths)


def _depths(capacity: Capacities, start: int) -> dict[int, int]:
    depths, queue = {start: 0}, deque([start])
    while queue:
        here = queue.popleft()
        for there, left in capacity[here].items():
            if left and there not in depths:
                depths[there] = depths[here] + 1
                queue.append(there)
    return depths


def _send(capacity: Capacities, path: list[int]) -> None:
    flow = min(capacity[a][b] for a, b in pairwise(path))
    for a, b in pairwise(path):
        capacity[a][b] -= flow
        capacity[b][a] += flow
