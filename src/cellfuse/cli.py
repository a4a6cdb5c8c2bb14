"""The `cellfuse` command. `cellfuse bench` times a stock module beside torch's, on this machine."""

import argparse
import math
import random
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version

import torch
from rich import box
from rich.console import Console
from rich.table import Column, Table
from torch import Tensor, nn

import cellfuse
from cellfuse.runtime.options import ALGORITHMS

CELLS = ("lstm", "gru", "rnn")
TOLERANCES = {"float32": 1e-3, "float64": 1e-9}  # of the error's norm, relative to the result's
RANDOM_BATCHES = 8
TURNS = 4


class Mismatch(Exception):
    """cellfuse and torch computed different things, so their times cannot be compared."""


@dataclass(frozen=True)
class Batch:
    x: Tensor  # [T, B, input_size]
    output_gradient: Tensor | None  # [T, B, hidden_size]; None runs forward only

    @property
    def entries(self) -> int:
        return self.x.shape[0] * self.x.shape[1]


@dataclass
class Measurement:
    entries: int = 0
    batches: int = 0
    seconds: float = 0.0

    @property
    def entries_per_second(self) -> float:
        return self.entries / self.seconds


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    try:
        _bench(options)
    except (Mismatch, ValueError, RuntimeError, MemoryError) as error:
        print(f"cellfuse bench: error: {str(error) or 'out of memory'}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="cellfuse", description=cellfuse.__doc__, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"cellfuse {version('cellfuse')}")
    bench = parser.add_subparsers(dest="command", required=True).add_parser(
        "bench",
        help="time an LSTM, GRU or RNN beside torch's",
        description="Check a cellfuse module against torch's, then print the entries per second of each: "
        "steps times rows, summed over the batches, divided by wall time. Warm-up is not counted.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
        allow_abbrev=False,
    )
    add = bench.add_argument_group("model").add_argument
    add("--cell", type=str.lower, choices=CELLS, default="lstm", help="kind of module")
    add("--input-size", type=_count, default=40, metavar="N", help="features in each input")
    add("--hidden-size", type=_count, default=800, metavar="N", help="units in each layer")
    add("--num-layers", type=_count, default=1, metavar="N", help="stacked layers")
    add("--dtype", choices=tuple(TOLERANCES), default="float32", help="type of weights and data")
    add("--algorithm", choices=ALGORITHMS, default="auto", help="how cellfuse divides the work")
    add = bench.add_argument_group("data").add_argument
    add("--batch-size", type=_count, default=128, metavar="N", help="rows in each batch")
    add("--seq-length", type=_count, default=20, metavar="N", help="steps in each batch")
    add(
        "--lengths",
        choices=("fixed", "random"),
        default="fixed",
        help="random gives each batch from 1 to --seq-length steps",
    )
    add = bench.add_argument_group("measurement").add_argument
    add("--forward-only", action="store_true", help="time inference, not forward and backward")
    add("--threads", type=_count, default=torch.get_num_threads(), metavar="N", help="for both libraries")
    add("--seconds", type=_duration, default=2.0, metavar="S", help="least time to run each library")
    return parser


def _count(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 2**31:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 to {2**31 - 1}, not {text!r}")
    return int(text)


def _duration(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise argparse.ArgumentTypeError(f"expected a number of seconds above 0, not {text!r}")
    return seconds


def _bench(options: argparse.Namespace) -> None:
    console = Console(highlight=False)
    console.print(_describe(options), soft_wrap=True)
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    ours, theirs = _modules(options)
    batches = _batches(options)
    with console.status("Compiling, and checking against torch"):
        for batch in batches:  # This is also the warm-up: every shape runs once.
            _compare(_run(ours, batch), _run(theirs, batch), TOLERANCES[options.dtype])
    # No spinner from here on: its thread would compete with the work being timed.
    console.print("Results match torch's.")
    measurements = _take_turns({"cellfuse": ours, "torch": theirs}, batches, options.seconds)
    console.print(_table(measurements))


def _modules(options: argparse.Namespace) -> tuple[nn.Module, nn.Module]:
    """Our module and torch's, with equal weights."""
    name, dtype = options.cell.upper(), getattr(torch, options.dtype)
    sizes = (options.input_size, options.hidden_size, options.num_layers)
    ours = getattr(cellfuse, name)(*sizes, dtype=dtype, algorithm=options.algorithm, strict=True)
    theirs = getattr(nn, name)(*sizes, dtype=dtype)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def _batches(options: argparse.Namespace) -> list[Batch]:
    lengths = [options.seq_length]
    if options.lengths == "random":
        lengths = random.Random(0).choices(range(1, options.seq_length + 1), k=RANDOM_BATCHES)
    training, dtype = not options.forward_only, getattr(torch, options.dtype)
    x = torch.randn(max(lengths), options.batch_size, options.input_size, dtype=dtype)
    if not training:
        return [Batch(x[:steps], None) for steps in lengths]
    gradient = torch.randn(max(lengths), options.batch_size, options.hidden_size, dtype=dtype)
    return [Batch(x[:steps].requires_grad_(), gradient[:steps]) for steps in lengths]


def _run(module: nn.Module, batch: Batch) -> dict[str, Tensor]:
    """The work that is timed. Returns its results by name."""
    with torch.set_grad_enabled(batch.output_gradient is not None):
        output, _ = module(batch.x)
    results = {"the output": output.detach()}
    if batch.output_gradient is not None:
        leaves = {"the input": batch.x, **dict(module.named_parameters())}
        gradients = torch.autograd.grad(output, list(leaves.values()), batch.output_gradient)
        results |= {f"the gradient of {name}": gradient for name, gradient in zip(leaves, gradients)}
    return results


def _compare(ours: dict[str, Tensor], theirs: dict[str, Tensor], tolerance: float) -> None:
    for name, expected in theirs.items():
        error, size = float((ours[name] - expected).norm()), float(expected.norm())
        if not error <= tolerance * size:  # NaN fails too
            raise Mismatch(f"{name} differs from torch's: its norm is {size:.3g}, the error's {error:.3g}")


def _take_turns(
    modules: dict[str, nn.Module], batches: list[Batch], seconds: float
) -> dict[str, Measurement]:
    """Alternate between the modules, so that a busy spell on the machine slows them alike."""
    measurements = {name: Measurement() for name in modules}
    for turn in range(1, TURNS + 1):
        for name, module in modules.items():
            total = measurements[name]
            while total.seconds < seconds * turn / TURNS:
                start = time.perf_counter()
                for batch in batches:
                    _run(module, batch)
                total.seconds += time.perf_counter() - start
                total.entries += sum(batch.entries for batch in batches)
                total.batches += len(batches)
    return measurements


def _describe(options: argparse.Namespace) -> str:
    sizes = f"{options.input_size}, {options.hidden_size}, num_layers={options.num_layers}"
    steps = f"T={'1..' if options.lengths == 'random' else ''}{options.seq_length}"
    work = "forward only" if options.forward_only else "forward and backward"
    return (
        f"{options.cell.upper()}({sizes}), {steps}, B={options.batch_size}, {options.dtype}, {work}, "
        f"algorithm={options.algorithm}, threads={options.threads}"
    )


def _table(measurements: dict[str, Measurement]) -> Table:
    figures = [Column(header, justify="right") for header in ("entries/s", "ms/batch", "speed-up")]
    table = Table("", *figures, box=box.SIMPLE_HEAD)
    for name, total in measurements.items():
        table.add_row(
            name,
            f"{total.entries_per_second:,.0f}",
            f"{1e3 * total.seconds / total.batches:,.3f}",
            f"{total.entries_per_second / measurements['torch'].entries_per_second:.2f}x",
        )
    return table
