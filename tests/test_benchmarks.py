"""The benchmarks compare like with like, refuse wrong results and do their sums right."""

import sys
from dataclasses import replace
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import pytest
from torch.utils.flop_counter import FlopCounterMode

import cellfuse
from benchmarks import __main__ as runner
from benchmarks import contest, first_call, memory, report
from benchmarks.cells import CellProblem
from benchmarks.contest import Contender, Mismatch
from benchmarks.stock import StockProblem
from benchmarks.workloads import CELLS, STOCK, Workload

ROWS = {workload.name: workload for workload in STOCK + CELLS}


def tiny(name):
    """The same kind of row, at sizes that all differ."""
    workload = ROWS[name]
    optional = {"proj_size": 2, "memory_length": 7, "memory_size": 9}
    sizes = {field: size for field, size in optional.items() if getattr(workload, field)}
    return replace(workload, T=6, B=3, I=5, H=8, **sizes)


def assert_agrees_with_torch(problem, name):
    for package in runner.PEERS.get(name, []):
        if not find_spec(package):
            pytest.skip(f"{package} is not installed")
    expected = problem.contender("torch").results()
    assert ("gradient of x" in expected) == problem.training
    contest.check(name, problem.contender(name).results(), expected, problem.tolerance)


@pytest.mark.parametrize("row", ["forecast", "tagger", "tiny-denoiser", "elman"])
@pytest.mark.parametrize(
    ("name", "training"),
    [("cellfuse", True), ("cellfuse", False), ("onnxruntime", False), ("openvino", False)],
)
def test_stock_contenders_agree(row, name, training):
    assert_agrees_with_torch(StockProblem(replace(tiny(row), num_layers=2), training), name)


@pytest.mark.parametrize("row", ["layer-norm-lstm-1", "mi-lstm", "li-gru", "s-lstm", "attention"])
@pytest.mark.parametrize(("name", "training"), [("cellfuse", True), ("cellfuse", False), ("jax", True)])
def test_cell_contenders_agree(row, name, training):
    assert_agrees_with_torch(CellProblem(tiny(row), training), name)


@pytest.mark.parametrize(
    ("kind", "row"),
    [
        (StockProblem, "projected"),
        (StockProblem, "tagger"),
        (StockProblem, "denoiser"),
        (CellProblem, "s-lstm"),
    ],
)
def test_operations_are_those_that_torch_counts(kind, row):
    problem = kind(tiny(row), training=False)
    with FlopCounterMode(display=False) as counter:
        problem.contender("torch").call()
    assert problem.flops() == counter.get_total_flops()


@pytest.mark.parametrize(
    "got",
    [{"y": np.full((2, 3), 1.001)}, {"y": np.full((2, 3), np.nan)}, {"y": np.ones(3)}, {}],
    ids=["value", "nan", "shape", "missing"],
)
def test_check_refuses(got):
    with pytest.raises(Mismatch):
        contest.check("peer", got, {"y": np.ones((2, 3))}, tolerance=1e-4)


def test_turns_alternate_and_leave_their_first_call_untimed(monkeypatch):
    now, log = [0.0], []

    def contender(name, seconds):
        def call():
            now[0] += 1.0 if log[-1] == "settle" else seconds
            log.append(name)

        return Contender(call)

    monkeypatch.setattr(contest, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    monkeypatch.setattr(contest, "settle", lambda: log.append("settle"))
    assert contest.take_turns({"a": contender("a", 2), "b": contender("b", 4)}, 1.0) == {"a": 2, "b": 4}
    assert log == ["settle", "a", "a", "settle", "b", "b"] * contest.MIN_ROUNDS


def test_settle_waits_until_the_process_is_idle(monkeypatch):
    naps = []
    clock = SimpleNamespace(sleep=naps.append, process_time=lambda: sum(naps[:3]))  # busy for three naps
    monkeypatch.setattr(contest, "time", clock)
    contest.settle()
    assert len(naps) == 4


def test_report_compares_with_the_best_peer_that_ran():
    rows = [
        report.Row(Workload("one", "RNN", 1, 1, 1, 1), 500, {"cellfuse": 0.001, "a": 0.008, "b": 0.016}),
        report.Row(Workload("two", "RNN", 1, 1, 1, 1), 400, {"cellfuse": 0.004, "b": 0.002}),
    ]
    lines = report.results_table(rows, ["a", "b"], peak=1e6, markdown=True).splitlines()
    assert [line.replace("|", " ").split()[-6:] for line in lines[2:]] == [
        ["1.00", "8.00", "16.00", "8.00x", "16.0x", "50%"],
        ["4.00", "-", "2.00", "0.50x", "5.0x", "10%"],
    ]
    assert report.summary(rows) == "geometric mean 2.00x over 2 rows; worst 0.50x (two)"


@pytest.fixture
def tiny_stock_suite(monkeypatch):
    monkeypatch.setattr(StockProblem, "WORKLOADS", [tiny("projected"), tiny("elman")])


@pytest.mark.usefixtures("tiny_stock_suite")
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_a_whole_run(capsys):
    assert runner.main(["--peers", "torch", "onnxruntime", "--seconds", "0.01"]) == 0
    output = capsys.readouterr().out
    training, inference = (line.split() for line in output.splitlines() if line.startswith("projected"))
    assert "-" not in training and "-" in inference  # ONNX has no projection
    assert "stock, inference: geometric mean" in output


@pytest.mark.usefixtures("tiny_stock_suite")
def test_a_wrong_gradient_fails_the_run(monkeypatch, capsys):
    class Wrong(cellfuse.RNN):
        def forward(self, x):
            y, state = super().forward(x)
            return 2 * y - y.detach(), state

    monkeypatch.setattr(cellfuse, "RNN", Wrong)
    assert runner.main(["elman", "--mode", "training", "--seconds", "0.01"]) == 1
    assert "elman: MISMATCH in cellfuse: gradient of x" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("elmann", "no row matches"),
        ("--mode training --peers openvino", "none of those"),
        ("--threads 0", "above 0"),
    ],
)
def test_a_bad_choice_is_explained(flags, message, capsys):
    with pytest.raises(SystemExit):
        runner.main(flags.split())
    assert message in capsys.readouterr().err


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_counts_the_output():
    assert memory.peak_memory("torch", training=False, steps=1000) >= 1


def test_first_call_uses_a_cache_of_its_own(monkeypatch, tmp_path):
    monkeypatch.setenv("CELLFUSE_CACHE_DIR", str(tmp_path))
    first_call.measure("demo", training=False)
    assert not any(tmp_path.iterdir())
