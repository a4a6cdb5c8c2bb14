"""Stock workloads drawn at random, with sizes that nobody has tuned for."""

import math
import random

from benchmarks.workloads import Workload

GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
RANGES = {"T": (1, 4096), "B": (1, 512), "I": (1, 1024), "H": (4, 1024)}
STACKED_SHARE = BIDIRECTIONAL_SHARE = 0.2
MAX_SECONDS, MAX_VALUES = 0.5, 2**24

# A rough model of torch's training on two cores. It is fixed, so that a seed means the same everywhere.
STEP_SECONDS, VALUE_SECONDS, FLOP_SECONDS = 1e-4, 5e-9, 1e-11
WEIGHT_TRAFFIC_ROWS = 32  # moving the weights and their gradient costs a step as much as this many rows


def draw(count: int, seed: int) -> list[Workload]:
    """A larger `count` adds rows after the same first ones."""
    generator, workloads = random.Random(seed), []
    while len(workloads) < count:
        workload = Workload(
            str(len(workloads) + 1),
            generator.choice(list(GATES)),
            **draw_sizes(generator),
            num_layers=2 if generator.random() < STACKED_SHARE else 1,
            bidirectional=generator.random() < BIDIRECTIONAL_SHARE,
        )
        if is_affordable(workload):
            workloads.append(workload)
    return workloads


def draw_sizes(generator: random.Random) -> dict[str, int]:
    return {size: _log_uniform(generator, *limits) for size, limits in RANGES.items()}


def is_affordable(workload: Workload, gate_count: int | None = None, step_cost: float = 1) -> bool:
    """The last two are for a custom cell. Its `step_cost` is a multiple of a stock module's."""
    w = workload
    gates, steps = (gate_count or GATES[w.cell]) * w.H, w.T * w.directions * w.num_layers
    inputs = w.I + (w.num_layers - 1) * w.directions * w.H
    weights = w.directions * gates * (inputs + w.num_layers * w.H)
    values = w.B * (w.T * w.I + steps * gates)
    flops = 6 * w.T * (w.B + WEIGHT_TRAFFIC_ROWS) * weights
    seconds = steps * step_cost * STEP_SECONDS + values * VALUE_SECONDS + flops * FLOP_SECONDS
    return seconds <= MAX_SECONDS and values <= MAX_VALUES


def _log_uniform(generator: random.Random, low: int, high: int) -> int:
    return int(math.exp(generator.uniform(math.log(low), math.log(high + 1))))
