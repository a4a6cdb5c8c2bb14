"""What is timed. The suites in `SUITES` use only cellfuse's public API, so they run on other releases too."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from benchmarks.suites.cells import CellProblem
from benchmarks.suites.int8 import Int8Problem
from benchmarks.suites.loops import LoopProblem
from benchmarks.suites.loss import LossProblem
from benchmarks.suites.repeat import RepeatProblem
from benchmarks.suites.single_step import StepProblem
from benchmarks.suites.stock import FrozenProblem, StockProblem
from benchmarks.suites.streaming import StreamProblem
from benchmarks.workloads import Workload

SUITES = {
    "stock": StockProblem,
    "frozen": FrozenProblem,
    "cells": CellProblem,
    "loops": LoopProblem,
    "streaming": StreamProblem,
    "int8": Int8Problem,
    "loss": LossProblem,
    "step": StepProblem,
    "repeat": RepeatProblem,
}


def select(suites: Sequence[str], patterns: Sequence[str]) -> dict[str, list[Workload]]:
    """The workloads of each suite whose names match a pattern, or all of them if there is no pattern."""
    names = [workload.name for suite in suites for workload in SUITES[suite].WORKLOADS]
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in names):
            raise ValueError(f"no row matches {pattern!r}; the rows are {', '.join(names)}")
    chosen = {name for name in names for pattern in patterns or ["*"] if fnmatchcase(name, pattern)}
    return {suite: [w for w in SUITES[suite].WORKLOADS if w.name in chosen] for suite in suites}
