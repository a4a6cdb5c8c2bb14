"""An LSTM cell written in plain PyTorch, against `cellfuse.LSTM` with the same weights.

The first table runs the cell through `scan`. The second runs it through `Recurrent`, on workloads with two
directions, rows of different lengths, or several layers. All are first compared with torch's LSTM, and a
mismatch ends with status 1.
"""

from argparse import ArgumentParser, Namespace

from benchmarks import machine, report
from benchmarks.options import add_modes, add_timing
from benchmarks.suites.stock import StockProblem
from benchmarks.suites.user_cell import through_recurrent, through_scan
from benchmarks.workloads import STOCK, Workload
from cellfuse.cli.harness import take_turns

MODULES = {"scan": through_scan, "Recurrent": through_recurrent}
WORKLOADS = {
    "scan": (
        Workload("narrow", "LSTM", T=400, B=32, I=40, H=64),
        Workload("one-row", "LSTM", T=1000, B=1, I=256, H=256),
        Workload("medium", "LSTM", T=100, B=32, I=256, H=256),
        *(w for w in STOCK if w.name in ("policy", "hydrology", "caffe2-default")),
    ),
    "Recurrent": tuple(w for w in STOCK if w.name in ("separation", "tagger", "speaker")),
}
TARGET = 1.1  # for Recurrent's time over the module's


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--through", nargs="+", choices=MODULES, default=list(MODULES), help="default: both")
    add_modes(parser)
    add_timing(parser, seconds=2.0)


def run(options: Namespace) -> int:
    print(f"{machine.heading()}. Times are medians in ms, in float32.")
    for way in options.through:
        lines, ratios = [], {}
        for mode in options.mode:
            for w in WORKLOADS[way]:
                inputs = {f"{w.name}, lengths": True, f"{w.name}, packed": False}
                for name, is_padded in (inputs if w.ragged else {w.name: False}).items():
                    times = measure(way, StockProblem(w, mode == "training"), is_padded, options.seconds)
                    ratios[f"{name}, {mode}"] = ratio = times[way] / times["module"]
                    figures = [report.in_unit(times[column], "ms") for column in (way, "module")]
                    lines.append([name, w.describe(), mode, *figures, f"{ratio:.2f}"])
        header = ["workload", "shape", "mode", way, "module", f"{way} / module"]
        print(f"\n{report.table(header, lines, options.markdown, text_columns=3)}")
        print(f"\n{way} over the module: {report.overview(ratios, '{:.2f}', max)}.")
        if way == "Recurrent":
            met = sum(ratio <= TARGET for ratio in ratios.values())
            print(f"\n{met} of {len(ratios)} rows are within the target of {TARGET:.2f}.")
    return 0


def measure(way: str, problem: StockProblem, is_padded: bool, seconds: float) -> dict[str, float]:
    contenders = {
        way: problem.as_contender(MODULES[way](problem.workload), is_padded=is_padded),
        "module": problem.module_contender("cellfuse", is_padded=is_padded),
    }
    problem.check_against_torch(contenders)
    return take_turns(contenders, seconds)
