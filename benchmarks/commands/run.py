"""Time cellfuse beside its peers, after checking that all of them compute the same thing.

Training is forward and backward from a given output gradient, to the input and every parameter.
Progress goes to standard error, the tables to standard output. A row that fails, or whose results
differ, is reported and the run goes on, to end with status 1.
"""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from importlib.metadata import version
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import NamedTuple

from benchmarks import avx2, machine, report
from benchmarks.options import PEERS, UsageError, add_modes, add_timing, installed_packages
from benchmarks.suites import SUITES, select
from benchmarks.workloads import Workload
from cellfuse.cli.harness import Mismatch, take_turns


class Section(NamedTuple):
    """What one table covers."""

    suite: str
    mode: str
    workloads: list[Workload]
    peers: list[str]

    @property
    def unit(self) -> str:
        return SUITES[self.suite].UNIT

    def __str__(self) -> str:
        return f"{self.suite}, {self.mode}"


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("rows", nargs="*", help="names or patterns, as in: elman 'caffe2-*' (default: the whole suite)")
    add("--suite", nargs="+", choices=SUITES, help="default: stock")
    add("--peers", nargs="+", choices=PEERS, default=list(PEERS), help="default: all; torch is eager torch")
    add("--chart", type=Path, metavar="PATH", help="also draw the speed-ups, as an SVG file")
    add_modes(parser)
    add_timing(parser, seconds=None)


def run(options: Namespace) -> int:
    try:
        sections = _choose(options)
    except ValueError as error:
        raise UsageError(error) from None
    packages = installed_packages(peer for section in sections for peer in section.peers)
    if options.chart and not find_spec("matplotlib"):
        raise UsageError("--chart needs matplotlib, which is not installed. Use `make bench`")
    if options.chart and (options.chart.is_dir() or not options.chart.parent.is_dir()):
        raise UsageError(f"--chart: {options.chart} is not a file name in a folder that exists")

    peak = machine.fma_peak(options.threads)
    results, failures = [], []
    for section in sections:
        rows = []
        for workload in section.workloads:
            try:
                rows.append(measure(section, workload, options.seconds))
                outcome = report.times(rows[-1].seconds, section.unit)
            except Exception as error:
                outcome = _failure(error)
                failures.append(f"{section}, {workload.name}: {outcome}")
            print(f"{section}, {workload.name}: {outcome}", file=sys.stderr)
        results.append(rows)
    peak = max(peak, machine.fma_peak(options.threads))

    versions = ", ".join(f"{package} {version(package)}" for package in ["cellfuse", *packages])
    setting = f"{machine.processor()}, threads={options.threads}, FMA peak {peak / 1e9:.0f} GFLOP/s"
    print(f"\n{setting}; {versions}.")
    if left_out := _left_out(options, sections):
        print(f"Left out, for want of a way to hold it to AVX2: {', '.join(left_out)}.")
    for section, rows in zip(sections, results):
        print(f"\n{'### ' if options.markdown else ''}{str(section).capitalize()} ({section.unit})\n")
        print(report.results_table(rows, section.peers, peak, options.markdown, section.unit))
    has_flops = any(row.flops for rows in results for row in rows)
    print(f"\n{report.LEGEND}{f' {report.PEAK_LEGEND}' if has_flops else ''}\n")
    summaries = [f"{section}: {report.summary(rows, peak)}" for section, rows in zip(sections, results)]
    print("\n".join(f"- {line}" for line in summaries + failures))
    if options.chart:
        from benchmarks import chart

        titles = [f"{str(section).capitalize()}, against {', '.join(section.peers)}" for section in sections]
        chart.write(options.chart, dict(zip(titles, results)), peak, setting)
    return 1 if failures else 0


def measure(section: Section, workload: Workload, seconds: float | None) -> report.Row:
    problem = SUITES[section.suite](workload, training=section.mode == "training")
    built = {name: problem.contender(name) for name in ["cellfuse", *section.peers]}
    contenders = {name: contender for name, contender in built.items() if contender}
    problem.check_against_torch(contenders)
    times = take_turns(contenders, seconds or problem.SECONDS, batched=section.unit == "µs")
    return report.Row(workload, problem.flops(), times)


def _failure(error: Exception) -> str:
    if isinstance(error, Mismatch):
        return f"MISMATCH in {error}"
    return f"FAILED with {type(error).__name__}: {error}"


def _choose(options: Namespace) -> list[Section]:
    """The tables that the options ask for. Rows that are named are looked for in every suite."""
    chosen = select(options.suite or (list(SUITES) if options.rows else ["stock"]), options.rows)
    allowed = [peer for peer in options.peers if not (options.avx2 and peer in avx2.CANNOT_BE_HELD)]
    if not allowed:
        raise ValueError(f"{', '.join(options.peers)} cannot be held to AVX2")
    sections = []
    for suite, mode in product(chosen, options.mode):
        peers = [peer for peer in SUITES[suite].PEERS[mode] if peer in allowed]
        if chosen[suite] and peers:
            sections.append(Section(suite, mode, chosen[suite], peers))
    if not sections:
        raise ValueError("none of those peers takes part in those rows and modes")
    return sections


def _left_out(options: Namespace, sections: Sequence[Section]) -> list[str]:
    """The peers that would be in these tables but for --avx2."""
    usual = {peer for section in sections for peer in SUITES[section.suite].PEERS[section.mode]}
    return [peer for peer in avx2.CANNOT_BE_HELD if options.avx2 and peer in usual and peer in options.peers]
