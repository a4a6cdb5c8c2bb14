"""Peak resident memory of an LSTM call, in units of one layer's output, beside torch's. Linux only.

Each figure comes from a new process, and counts what the call needs beyond the weights, the input and
the output gradient. A tiny call first pays the one-off costs: compiling, and starting threads.
"""

import argparse
import gc
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch

import cellfuse
from benchmarks.fresh import call_in_new_process
from benchmarks.report import table

STEPS, ROWS, INPUT, HIDDEN = 3000, 48, 8, 192
WARM_UP_STEPS = 4
STATUS = Path("/proc/self/status")


def peak_memory(
    library: str, *, training: bool, num_layers: int = 1, recompute: bool | str = False, steps: int = STEPS
) -> float:
    """The peak of one call to the LSTM of `library` ("cellfuse" or "torch"), in outputs of one layer."""
    arguments = (library, training, num_layers, recompute, steps)
    return call_in_new_process("benchmarks.memory", "peak_in_this_process", *arguments)


def peak_in_this_process(
    library: str, training: bool, num_layers: int, recompute: bool | str, steps: int
) -> float:
    if library == "cellfuse":
        module = cellfuse.LSTM(INPUT, HIDDEN, num_layers, recompute=recompute, strict=True)
    elif library == "torch" and recompute is False:
        module = torch.nn.LSTM(INPUT, HIDDEN, num_layers)
    else:
        raise ValueError(f"no such LSTM: library={library!r}, recompute={recompute!r}")

    def data(steps: int) -> tuple[torch.Tensor, torch.Tensor | None]:
        x = torch.randn(steps, ROWS, INPUT, requires_grad=training)
        return x, torch.randn(steps, ROWS, HIDDEN) if training else None

    def run(x: torch.Tensor, output_gradient: torch.Tensor | None) -> None:
        with torch.set_grad_enabled(training):
            y, _ = module(x)
        if training:
            y.backward(output_gradient)

    run(*data(WARM_UP_STEPS))
    x, output_gradient = data(steps)
    gc.collect()
    with suppress(OSError):  # Forget earlier peaks. Where that is refused, the figure can only be too high.
        Path("/proc/self/clear_refs").write_text("5")
    before = _status_bytes("VmRSS")
    run(x, output_gradient)
    return (_status_bytes("VmHWM") - before) / (steps * ROWS * HIDDEN * x.element_size())


def _status_bytes(field: str) -> int:
    fields = dict(line.split(":", 1) for line in STATUS.read_text().splitlines())
    return 1024 * int(fields[field].split()[0])


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.memory", description=__doc__)
    parser.add_argument("--markdown", action="store_true", help="print the table as Markdown")
    options = parser.parse_args(argv)
    if not STATUS.exists():
        parser.error(f"this needs {STATUS}, which only Linux has")
    calls = {
        "training": {"training": True},
        "training, recompute=True": {"training": True, "recompute": True},
        'training, recompute="sqrt"': {"training": True, "recompute": "sqrt"},
        "three layers under no_grad": {"training": False, "num_layers": 3},
    }
    lines = []
    for name, call in calls.items():
        theirs = "-" if "recompute" in call else f"{peak_memory('torch', **call):.2f}"
        lines.append([name, f"{peak_memory('cellfuse', **call):.2f}", theirs])
    unit = f"one layer's output ({STEPS * ROWS * HIDDEN * 4 / 2**20:.0f} MiB)"
    print(f"Peak resident memory of LSTM({INPUT}, {HIDDEN}), T={STEPS}, B={ROWS}, in units of {unit}.\n")
    print(table(["call", "cellfuse", "torch"], lines, options.markdown))


if __name__ == "__main__":
    main()
