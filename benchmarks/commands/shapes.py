"""Random shapes and cells: is cellfuse ahead of its peers, and does algorithm="auto" choose well?

The stock suite has LSTM, GRU and RNN, some with two layers or two directions. Its peers are torch and, in
inference, ONNX Runtime. The cells suite draws a custom cell too, from seven updates, two ways to mix input
and state, three norms and three activations. Its peers are a Python loop and JAX, both of which multiply the
inputs before the loop.

Sizes are log-uniform: T in 1..4096, B in 1..512, I in 1..1024 and H in 4..1024, so H is seldom a multiple of
16. A shape is drawn again if torch's training call is estimated at over half a second on two cores, or if its
input and gates hold over 2**24 values.

The best of three noisy timings is biased low. So where auto seems more than 10% behind the best forced
algorithm, those two and the peers are timed once more, three times as long, and the second timing is
reported.
Progress goes to standard error, the tables to standard output. A mismatch ends with status 1.
"""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping, Sequence
from itertools import product

from benchmarks import avx2, machine, random_cells, random_shapes, report
from benchmarks.options import PEERS, add_modes, add_random_shapes, add_timing, installed_packages
from benchmarks.suites.cells import RandomCellProblem
from benchmarks.suites.stock import StockProblem
from benchmarks.workloads import Workload
from cellfuse.cli.harness import Mismatch, take_turns

SUITES = {"stock": (random_shapes, StockProblem), "cells": (random_cells, RandomCellProblem)}
USUAL_PEERS = ("onnxruntime", "jax")
FORCED = ("small_h", "persistent", "standard")
MARGIN = 1.1
SECOND_TIMING = 3  # times as long as the first
WORST = 5
LEGEND = "Times are medians in ms, in float32. speed-up: the best peer's time over auto's."

Times = Mapping[str, float]  # seconds, by a peer or by our algorithm


def measure(
    suite: str, workload: Workload, mode: str, peers: Sequence[str], forced: Sequence[str], seconds: float
) -> Times:
    problem, label = SUITES[suite][1](workload, mode == "training"), _label(workload, mode)
    contenders = {name: problem.contender(name) for name in peers}
    contenders |= {name: problem.with_algorithm(name) for name in ("auto", *forced)}
    problem.check_against_torch(contenders)
    times = take_turns(contenders, seconds)
    print(f"{label}: {report.times(times, 'µs')}", file=sys.stderr)
    if forced and _lag(times) > MARGIN:
        finalists = {name: contenders[name] for name in (*peers, "auto", _best_forced(times))}
        times = take_turns(finalists, SECOND_TIMING * seconds)
        print(f"{label}, again: {report.times(times, 'µs')}", file=sys.stderr)
    return times


def against_peers(rows: Mapping[Workload, Times], peers: Sequence[str], markdown: bool) -> str:
    ratios = {
        workload: min(times[name] for name in peers) / times["auto"] for workload, times in rows.items()
    }
    lines = [
        [w.name, w.describe(), *_in_ms(rows[w], "auto", *peers), f"{ratios[w]:.2f}x"]
        for w in sorted(ratios, key=ratios.get)[:WORST]
    ]
    table = report.table(["row", "shape", "auto", *peers, "speed-up"], lines, markdown, text_columns=2)
    rivals = "the best of " * (len(peers) > 1) + ", ".join(peers)
    return (
        f"Against {rivals}: {report.overview(_by_name(ratios))}; "
        f"{sum(ratio < 1 for ratio in ratios.values())} behind. The worst:\n\n{table}"
    )


def against_forced(rows: Mapping[Workload, Times], markdown: bool) -> str:
    lags, lines = {workload: _lag(times) for workload, times in rows.items()}, []
    for w in sorted(lags, key=lags.get, reverse=True)[:WORST]:
        best = _best_forced(rows[w])
        lines.append([w.name, w.describe(), best, *_in_ms(rows[w], "auto", best), f"{lags[w]:.2f}"])
    header = ["row", "shape", "best forced", "auto", "forced", "auto / forced"]
    return (
        f"Auto's time over the best forced: {report.overview(_by_name(lags), '{:.2f}', max)}; "
        f"{sum(lag > MARGIN for lag in lags.values())} more than {MARGIN - 1:.0%} behind. "
        f"The worst:\n\n{report.table(header, lines, markdown, text_columns=3)}"
    )


def _by_name(ratios: Mapping[Workload, float]) -> dict[str, float]:
    return {f"row {workload.name}": ratio for workload, ratio in ratios.items()}


def _best_forced(times: Times) -> str:
    return min((name for name in FORCED if name in times), key=times.get)


def _lag(times: Times) -> float:
    return times["auto"] / times[_best_forced(times)]


def _in_ms(times: Times, *names: str) -> list[str]:
    return [f"{1e3 * times[name]:.3f}" for name in names]


def _label(workload: Workload, mode: str) -> str:
    return f"{mode}, row {workload.name}, {workload.describe()}"


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--suite", nargs="+", choices=SUITES, default=list(SUITES), help="default: both")
    usual = " ".join(USUAL_PEERS)
    add("--peers", nargs="+", choices=PEERS, default=USUAL_PEERS, help=f"beside torch (default: {usual})")
    add("--no-forced", action="store_true", help="time only the peers and auto")
    add_random_shapes(parser, 60)
    add_modes(parser)
    add_timing(parser, seconds=0.8)


def run(options: Namespace) -> int:
    forced, failures = () if options.no_forced else FORCED, []
    sections = {
        (suite, mode): [peer for peer in SUITES[suite][1].PEERS[mode] if peer in ("torch", *options.peers)]
        for suite, mode in product(options.suite, options.mode)
    }
    named = {peer for peers in sections.values() for peer in peers}
    left_out = sorted(named.intersection(avx2.CANNOT_BE_HELD)) if options.avx2 else []
    installed_packages(named.difference(left_out))
    print(f"{machine.heading()}. {options.count} shapes from seed {options.seed}.")
    if left_out:
        print(f"Left out, for want of a way to hold it to AVX2: {', '.join(left_out)}.")
    for (suite, mode), wanted in sections.items():
        rows, peers = {}, [peer for peer in wanted if peer not in left_out]
        for workload in SUITES[suite][0].draw(options.count, options.seed):
            try:
                rows[workload] = measure(suite, workload, mode, peers, forced, options.seconds)
            except Mismatch as mismatch:
                failures.append(f"- {_label(workload, mode)}: MISMATCH in {mismatch}")
                print(failures[-1], file=sys.stderr)
        if rows:
            print(f"\n{'### ' if options.markdown else ''}Random shapes: {suite}, {mode} (ms)")
            print(f"\n{against_peers(rows, peers, options.markdown)}")
            if forced:
                print(f"\n{against_forced(rows, options.markdown)}")
    print("", LEGEND, *failures, sep="\n")
    return 1 if failures else 0
