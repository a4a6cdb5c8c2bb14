"""Time this cellfuse beside that of another checkout, in the same run.

Each has a process of its own, checks its results against torch, and sleeps while the other is timed.
A ratio above 1 means that this one is slower. A row that fails in either ends the run with status 1.
"""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import product
from pathlib import Path

import cellfuse
from benchmarks import machine, report
from benchmarks.options import UsageError, add_modes, add_timing
from benchmarks.suites import SUITES, select
from benchmarks.worker import Worker, WorkerError
from benchmarks.workloads import Workload
from cellfuse.cli import harness

USUAL_SUITES = ("stock", "cells", "streaming", "step", "repeat")

Row = tuple[str, str, Workload]  # a suite, a mode, and a workload of that suite


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("other", type=Path, metavar="PATH", help="the src folder of the other checkout")
    add("rows", nargs="*", help="names or patterns, as in: elman 'repeat-*' (default: the whole suites)")
    add("--suite", nargs="+", choices=SUITES, default=USUAL_SUITES, help=f"default: {' '.join(USUAL_SUITES)}")
    add_modes(parser)
    add_timing(parser, seconds=2.0, offer_avx2=False)


def run(options: Namespace) -> int:
    this, other = Path(cellfuse.__file__).parents[1].resolve(), options.other.resolve()
    if not (other / "cellfuse" / "__init__.py").is_file():
        raise UsageError(f"{options.other} holds no cellfuse package; name the src folder of a checkout")
    rows, times, failures = _choose(options), {}, []
    print(f"{machine.heading()}.\nthis: {this}\nother: {other}")
    start = partial(Worker, harness_file=harness.__file__, threads=options.threads)
    with closing(start(this)) as ours, closing(start(other)) as theirs:
        for row in rows:
            suite, mode, workload = row
            try:
                times[row] = measure({"this": ours, "other": theirs}, row, options.seconds)
                outcome = report.times(times[row], SUITES[suite].UNIT)
            except WorkerError as error:
                outcome = f"FAILED in {error}"
                failures.append(f"- {mode}, {workload.name}: {outcome}")
            print(f"{mode}, {workload.name}: {outcome}", file=sys.stderr)
    print("", *([results(times, options.markdown)] if times else []), *failures, sep="\n")
    return 1 if failures else 0


def measure(workers: Mapping[str, Worker], row: Row, seconds: float) -> dict[str, float]:
    def ask(name: str, *request: object) -> list[float]:
        try:
            return workers[name].ask(*request)
        except WorkerError as error:
            raise WorkerError(f"{name}: {error}") from None

    suite, mode, workload = row
    with ThreadPoolExecutor() as pool:  # Both compile at once, as that is not timed.
        list(pool.map(lambda name: ask(name, "prepare", suite, workload.name, mode), workers))
    return harness.medians(harness.alternate({name: partial(ask, name, "turn") for name in workers}, seconds))


def results(times: Mapping[Row, Mapping[str, float]], markdown: bool) -> str:
    lines, ratios = [], {}
    for (suite, mode, workload), seconds in times.items():
        unit, ratio = SUITES[suite].UNIT, seconds["this"] / seconds["other"]
        ratios[f"{workload.name}, {mode}"] = ratio
        figures = [f"{report.in_unit(seconds[name], unit)} {unit}" for name in ("this", "other")]
        lines.append([suite, mode, workload.name, *figures, f"{ratio:.2f}"])
    table = report.table(["suite", "mode", "workload", "this", "other", "this / other"], lines, markdown, 3)
    return f"{table}\n\nThis over other: {report.overview(ratios, '{:.3f}', max)}."


def _choose(options: Namespace) -> list[Row]:
    try:
        workloads = select(options.suite, options.rows)
    except ValueError as error:
        raise UsageError(error) from None
    sections = [
        (suite, mode) for suite, mode in product(workloads, options.mode) if SUITES[suite].PEERS[mode]
    ]
    if rows := [(suite, mode, workload) for suite, mode in sections for workload in workloads[suite]]:
        return rows
    raise UsageError("none of those rows runs in that mode")
