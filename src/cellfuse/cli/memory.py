"""Peak resident memory, as Linux counts it: every page that was touched, whichever allocator gave it."""

import ctypes
import gc
import json
import subprocess
import sys
from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch

import cellfuse
from cellfuse.cli.workload import Model, make_batches

STATUS = Path("/proc/self/status")
WARM_UP_STEPS = 4


def is_measurable() -> bool:
    return STATUS.exists() and "VmHWM" in STATUS.read_text()


def peak_growth(call: Callable[[], object]) -> int:
    """How many bytes above its present size this process reaches during `call`."""
    gc.collect()
    with suppress(OSError):  # Forget earlier peaks. Where that is refused, the figure can only be too high.
        Path("/proc/self/clear_refs").write_text("5")
    before = _status_bytes("VmRSS")
    call()
    return max(_status_bytes("VmHWM") - before, 0)


def _status_bytes(field: str) -> int:
    fields = dict(line.split(":", 1) for line in STATUS.read_text().splitlines())
    return 1024 * int(fields[field].split()[0])


def peak_in_new_process(library: str, options: Namespace) -> int:
    """The bytes that the longest batch needs. In this process, it would reuse what earlier ones left."""
    program = f"import sys; sys.path[:] = sys.argv[3:]; import {__name__} as m; m.report(*sys.argv[1:3])"
    command = [sys.executable, "-P", "-c", program, library, json.dumps(vars(options)), *sys.path]
    process = subprocess.run(command, capture_output=True, text=True)
    if process.returncode:
        reason = process.stderr.strip().rpartition("\n")[2] or f"status {process.returncode}"
        raise RuntimeError(f"measuring the memory of {library} failed: {reason}")
    return int(process.stdout.split()[-1])


def report(library: str, options_as_json: str) -> None:
    """What the new process runs."""
    options = Namespace(**json.loads(options_as_json))
    torch.set_num_threads(options.threads)
    model, batch = Model(library, options), max(make_batches(options), key=lambda batch: batch.entries)
    # A short call pays for loading code and starting threads. What it leaves for reuse is given back.
    model.run(batch.first(WARM_UP_STEPS))
    cellfuse.release_workspaces()
    with suppress(AttributeError):  # Only glibc has it.
        ctypes.CDLL(None).malloc_trim(0)
    print(peak_growth(lambda: model.run(batch)))
