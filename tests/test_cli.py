"""`cellfuse bench`, as a user types it."""

import itertools
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

import cellfuse
from cellfuse import cli

SMALL = "bench --input-size 3 --hidden-size 5 --batch-size 7 --seq-length 6 --seconds 0.01"


@pytest.fixture(autouse=True)
def keep_thread_count():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def entries_per_second(output):
    rows = re.findall(r"^\s*(cellfuse|torch)\s+([\d,]+)\s", output, re.MULTILINE)
    return {name: int(figure.replace(",", "")) for name, figure in rows}


@pytest.mark.parametrize(
    ("flags", "heading"),
    [
        ("", "LSTM(3, 5, num_layers=1), T=6, B=7, float32, forward and backward"),
        ("--cell GRU --num-layers 2 --dtype float64", "GRU(3, 5, num_layers=2), T=6, B=7, float64"),
        ("--cell rnn --forward-only --lengths random", "T=1..6, B=7, float32, forward only"),
        ("--algorithm standard --threads 1", "algorithm=standard, threads=1"),
    ],
)
def test_prints_both_rates(flags, heading, capsys):
    assert cli.main(f"{SMALL} {flags}".split()) == 0
    output = capsys.readouterr().out
    assert heading in output
    assert entries_per_second(output).keys() == {"cellfuse", "torch"}


@pytest.mark.parametrize("lengths", ["fixed", "random"])
def test_rate_is_entries_over_time_without_warm_up(lengths, monkeypatch, capsys):
    """On a clock where a step of 7 rows takes an eighth of a second, and the very first call an hour."""
    now, seen, delays = [0.0], set(), itertools.chain([3600], itertools.repeat(0))

    def tick(module, arguments):
        seen.add(len(arguments[0]))
        now[0] += len(arguments[0]) / 8 + next(delays)

    monkeypatch.setattr(cli, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    with torch.nn.modules.module.register_module_forward_pre_hook(tick):
        assert cli.main(f"{SMALL} --lengths {lengths}".split()) == 0
    assert entries_per_second(capsys.readouterr().out) == {"cellfuse": 56, "torch": 56}
    assert (seen == {6}) == (lengths == "fixed")


@pytest.mark.parametrize(
    ("spoil", "named"),
    [
        (lambda y: 1.01 * y, "the output"),
        (lambda y: y * torch.nan, "the output"),
        (lambda y: 2 * y - y.detach(), "the gradient of the input"),
    ],
)
def test_wrong_results_are_not_timed(spoil, named, monkeypatch, capsys):
    class Wrong(cellfuse.LSTM):
        def forward(self, x):
            y, state = super().forward(x)
            return spoil(y), state

    monkeypatch.setattr(cellfuse, "LSTM", Wrong)
    assert cli.main(SMALL.split()) == 1
    captured = capsys.readouterr()
    assert f"{named} differs from torch's" in captured.err
    assert not entries_per_second(captured.out)


@pytest.mark.parametrize(
    "flags",
    [
        "--hidden-size 0",
        "--batch-size -3",
        "--seq-length 2.5",
        "--num-layers two",
        "--input-size 99999999999999999999",
        "--threads 0",
        "--seconds nan",
        "--seconds soon",
        "--cell transformer",
        "--dtype int8",
        "--algorithm fastest",
        "--lengths 20",
        "--hidden 8",
    ],
)
def test_a_bad_option_is_named(flags, capsys):
    with pytest.raises(SystemExit) as stop:
        cli.main(["bench", *flags.split()])
    assert stop.value.code == 2
    message = capsys.readouterr().err.splitlines()[-1]
    assert all(word in message for word in flags.split())


def test_runs_as_a_module():
    command = [sys.executable, "-m", "cellfuse", *SMALL.split()]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert entries_per_second(output).keys() == {"cellfuse", "torch"}
