"""Whole training steps of models from other packages: as they are, after `cellfuse.fuse`, and through `scan`.

A step is forward, the loss, backward and Adam. Losses and gradients are first compared with those of the
original, and a mismatch ends with status 1. `make bench-packages` installs the packages; one that is missing
is skipped.
"""

from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from importlib import metadata
from typing import NamedTuple

import torch
from torch import nn

import cellfuse
from benchmarks import machine, report
from benchmarks.options import UsageError, add_timing
from benchmarks.packages import models
from benchmarks.suites.problem import check
from cellfuse.cli.harness import Contender, take_turns

TOLERANCE = 1e-3
# Rounding can put one neuron on the other side of its threshold, which moves later spikes of its row.
SPIKING = 5e-2


class Row(NamedTuple):
    package: str
    model: type[nn.Module]
    sizes: Mapping[str, int]
    tolerance: float = TOLERANCE
    has_time_loop: bool = True


ROWS = {
    "snntorch": Row("snntorch", models.SnnTorch, dict(T=25, B=128, I=784, H=1000), SPIKING),
    "spikingjelly": Row("spikingjelly", models.SpikingJelly, dict(T=100, B=64, I=784), SPIKING),
    "spikingjelly-m": Row("spikingjelly", models.SpikingJellyMultiStep, dict(T=100, B=64, I=784), SPIKING),
    "norse": Row("norse", models.Norse, dict(T=32, B=256, I=784, H=100), SPIKING),
    "sinabs": Row("sinabs", models.Sinabs, dict(T=100, B=64, I=128, H=256), SPIKING),
    "ltc": Row("ncps", models.LTC, dict(T=48, B=1, I=2, H=8)),
    "cfc": Row("ncps", models.CfC, dict(T=32, B=32, I=256, H=64)),
    "mamba": Row("mambapy", models.Mamba, dict(T=64, B=2, H=16, layers=2)),
    "crf": Row("pytorch-crf", models.CRF, dict(T=50, B=32, I=256, tags=17)),
    "slstm": Row("xlstm", models.SLSTM, dict(T=256, B=4, H=128, heads=4)),
    "ppo": Row("sb3-contrib", models.RecurrentPPO, dict(T=32, B=4, I=4, H=256)),
    "dnc": Row("dnc", models.DNC, dict(T=21, B=16, I=6, H=64, cells=16)),
    "no-loop": Row("torch", models.Transformer, dict(T=32, B=8, H=64, layers=4), has_time_loop=False),
}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"default: all of {', '.join(ROWS)}")
    add_timing(parser, seconds=4.0)


def run(options: Namespace) -> int:
    if unknown := [name for name in options.rows if name not in ROWS]:
        raise UsageError(f"there is no row {unknown[0]!r}; the rows are {', '.join(ROWS)}")
    print(f"{machine.heading()}. Times are medians in ms, in float32.")
    lines, speed_ups = [], {}
    for name in options.rows or ROWS:
        row = ROWS[name]
        try:
            version, found = metadata.version(row.package), contenders(row)
        except ImportError as error:
            print(f"{name}: skipped, as {row.package} cannot be imported ({error})")
            continue
        expected = found["original"].results()
        for way in [*found][1:]:
            check(f"{name}, {way}", found[way].results(), expected, row.tolerance)
        times = take_turns(found, options.seconds)
        speed_up = times["original"] / times["fused"]
        if row.has_time_loop:
            speed_ups[name] = speed_up
        sizes = " ".join(f"{axis}={size}" for axis, size in row.sizes.items())
        figures = [
            report.in_unit(times[way], "ms") if way in times else "-" for way in ("original", "fused", "scan")
        ]
        beside_scan = f"{times['fused'] / times['scan']:.2f}" if "scan" in times else "-"
        lines.append([name, f"{row.package} {version}", sizes, *figures, f"{speed_up:.2f}x", beside_scan])
    header = ["model", "package", "shape", "original", "fused", "scan", "speed-up", "fused / scan"]
    print(f"\n{report.table(header, lines, options.markdown, text_columns=3)}")
    if speed_ups:
        print(f"\nWith time loops: {report.overview(speed_ups)}")
    return 0


def contenders(row: Row) -> dict[str, Contender]:
    """Each has a model of its own, with the same weights and data."""
    found = {}
    for way in ("original", "fused", *["scan"] * hasattr(row.model, "by_scan")):
        torch.manual_seed(0)
        model = row.model(**row.sizes)
        found[way] = training_step(cellfuse.fuse(model) if way == "fused" else model, way == "scan")
    return found


def training_step(model: nn.Module, is_by_scan: bool) -> Contender:
    # A rate of zero does all the work, and keeps the weights alike, however many turns each contender gets.
    optimiser = torch.optim.Adam(model.parameters(), lr=0.0)

    def step() -> torch.Tensor:
        torch.manual_seed(0)  # some draw their first state
        optimiser.zero_grad()
        loss = model.by_scan() if is_by_scan else model()
        loss.backward()
        optimiser.step()
        return loss.detach()

    def read(loss: torch.Tensor) -> dict[str, torch.Tensor]:
        # As one array, since some gradients are zero but for rounding.
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters()]
        return {"loss": loss, "gradients": torch.cat([g.flatten() for g in gradients])}

    return Contender(step, read)
