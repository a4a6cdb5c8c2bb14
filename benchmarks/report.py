"""Tables of results, for the terminal or as Markdown."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from benchmarks.workloads import Workload

LEGEND = (
    "Times are medians, in float32 but for the int8 suite; a dash is a peer that cannot run the row. "
    "speed-up: the best peer's time over ours."
)
PEAK_LEGEND = (
    "ceiling: the speed-up if the matrix products ran at the FMA peak and the rest were free. of peak: our "
    "rate in those products, as a share of the peak."
)
UNITS = {"ms": (1e3, ".2f"), "µs": (1e6, ",.1f")}
BOUND_B, BOUND_H = 16, 128  # from these sizes on, arithmetic is what limits a row
NEAR_PEAK = 0.8


@dataclass(frozen=True)
class Row:
    workload: Workload
    flops: int
    seconds: dict[str, float]  # by contender; a peer that cannot run the row is left out

    @property
    def speed_up(self) -> float | None:
        peers = [seconds for name, seconds in self.seconds.items() if name != "cellfuse"]
        return min(peers) / self.seconds["cellfuse"] if peers else None

    def of_peak(self, peak: float) -> float:
        return self.flops / self.seconds["cellfuse"] / peak

    def ceiling(self, peak: float) -> float | None:
        return self.speed_up / self.of_peak(peak) if self.speed_up and self.flops else None


def in_unit(seconds: float, unit: str) -> str:
    factor, style = UNITS[unit]
    return format(factor * seconds, style)


def times(seconds: Mapping[str, float], unit: str = "ms") -> str:
    return ", ".join(f"{name} {in_unit(time, unit)} {unit}" for name, time in seconds.items())


def results_table(
    rows: Sequence[Row], peers: Sequence[str], peak: float, markdown: bool, unit: str = "ms"
) -> str:
    names, has_flops = ["cellfuse", *peers], any(row.flops for row in rows)
    lines = []
    for row in rows:
        figures = [in_unit(row.seconds[name], unit) if name in row.seconds else "-" for name in names]
        figures.append(f"{row.speed_up:.2f}x" if row.speed_up else "-")
        if has_flops:
            ceiling = row.ceiling(peak)
            figures += [f"{ceiling:.1f}x" if ceiling else "-", f"{row.of_peak(peak):.0%}"]
        lines.append([row.workload.name, row.workload.describe(), *figures])
    header = ["workload", "shape", *names, "speed-up", *(["ceiling", "of peak"] if has_flops else [])]
    return table(header, lines, markdown, text_columns=2)


def summary(rows: Sequence[Row], peak: float) -> str:
    shares = [
        row.of_peak(peak)
        for row in rows
        if row.flops and row.workload.B >= BOUND_B and row.workload.H >= BOUND_H
    ]
    if not shares:
        return _speed_ups(rows)
    return (
        f"{_speed_ups(rows)}; {min(shares):.0%} to {max(shares):.0%} of peak where B >= {BOUND_B} and "
        f"H >= {BOUND_H}, with {sum(share >= NEAR_PEAK for share in shares)} of {len(shares)} rows at "
        f"{NEAR_PEAK:.0%} or more"
    )


def _speed_ups(rows: Sequence[Row]) -> str:
    ratios = {row.workload.name: row.speed_up for row in rows if row.speed_up}
    return overview(ratios) if ratios else "no row has a peer"


def overview(ratios: Mapping[str, float], style: str = "{:.2f}x", worst_of: Callable = min) -> str:
    """Of the rows' ratios, by their names. A few large ones lift the mean, but not the median."""
    worst, values = worst_of(ratios, key=ratios.get), ratios.values()
    mean, median = (style.format(middle(values)) for middle in (statistics.geometric_mean, statistics.median))
    return (
        f"geometric mean {mean} and median {median} over {len(ratios)} rows; "
        f"worst {style.format(ratios[worst])} ({worst})"
    )


def table(header: list[str], lines: list[list[str]], markdown: bool, text_columns: int = 1) -> str:
    """The first `text_columns` are set to the left, and the figures after them to the right."""
    widths = [max(3, *map(len, column)) for column in zip(header, *lines)]
    rule = [
        "-" * (width - 1) + (":" if markdown and n >= text_columns else "-") for n, width in enumerate(widths)
    ]

    def render(line: list[str]) -> str:
        cells = [
            text.ljust(widths[n]) if n < text_columns else text.rjust(widths[n])
            for n, text in enumerate(line)
        ]
        return f"| {' | '.join(cells)} |" if markdown else "  ".join(cells)

    return "\n".join(map(render, [header, rule, *lines]))
