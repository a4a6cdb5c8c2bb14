"""`compare` runs each tree in a process of its own, and times nothing that is wrong."""

import pytest

from benchmarks import __main__ as runner
from benchmarks.commands import compare
from benchmarks.workloads import REPEATED, STOCK

# A release that has a public API and no harness. Its LSTM is torch's, and its GRU is wrong.
OTHER = """
import torch

print("Not a reply.")


def LSTM(*sizes, strict, algorithm, **options):
    return torch.nn.LSTM(*sizes, **options)


class GRU(torch.nn.GRU):
    def __init__(self, *sizes, strict, algorithm, **options):
        super().__init__(*sizes, **options)

    def forward(self, x, lengths):
        return super().forward(2 * x)
"""


def test_a_run_against_another_tree(tmp_path, capsys):
    (package := tmp_path / "cellfuse").mkdir()
    (package / "__init__.py").write_text(OTHER)
    (package / "cells.py").touch()
    flags = ["repeat-gru", "repeat-lstm", "--mode", "inference", "--seconds", "0.01"]
    assert runner.main(["compare", str(tmp_path), *flags]) == 1
    output = capsys.readouterr().out
    assert "over 1 rows; worst" in output and "(repeat-lstm, inference)" in output
    assert "repeat-gru: FAILED in other: Mismatch: cellfuse: y has norm" in output


def test_the_ratio_is_this_time_over_the_other():
    times = {
        ("stock", "training", STOCK[0]): {"this": 0.008, "other": 0.001},
        ("repeat", "inference", REPEATED[0]): {"this": 1e-5, "other": 2e-5},
    }
    *_, first, second, _, summary = compare.results(times, markdown=False).splitlines()
    assert first.split()[-5:] == ["8.00", "ms", "1.00", "ms", "8.00"]
    assert second.split()[-5:] == ["10.0", "µs", "20.0", "µs", "0.50"]
    assert summary.endswith("mean 2.000 and median 4.250 over 2 rows; worst 8.000 (caffe2-small, training).")


def test_a_folder_without_cellfuse_is_refused(tmp_path, capsys):
    with pytest.raises(SystemExit):
        runner.main(["compare", str(tmp_path)])
    assert "holds no cellfuse package" in capsys.readouterr().err
