"""The maximum flow, against a search of all cuts."""

import random
from collections import defaultdict
from itertools import combinations, permutations

import pytest

from cellfuse.passes.flow import saturate


@pytest.mark.parametrize("seed", range(20))
def test_what_stays_reachable_is_the_smallest_side_of_a_minimum_cut(seed):
    draw, inner = random.Random(seed), range(2, 9)
    edges = {pair: draw.randint(1, 4) for pair in permutations(range(9), 2) if draw.random() < 0.4}
    capacity = defaultdict(lambda: defaultdict(int))
    for (a, b), size in edges.items():
        capacity[a][b] = size
    sides = [{0, *others} for count in range(len(inner) + 1) for others in combinations(inner, count)]
    best = min(
        sides, key=lambda side: sum(size for (a, b), size in edges.items() if a in side and b not in side)
    )
    assert saturate(capacity, 0, 1) == best
