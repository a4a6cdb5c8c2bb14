"""The benchmarks compare like with like, refuse wrong results and do their sums right."""

import os
import sys
from dataclasses import replace
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import cellfuse
from benchmarks import __main__ as runner
from benchmarks import report
from benchmarks.commands import first_call, gpu, lengths, memory, precision, run, user_lstm
from benchmarks.suites.cells import CellProblem
from benchmarks.suites.loss import Logits, LossProblem
from benchmarks.suites.problem import check
from benchmarks.suites.repeat import RepeatProblem
from benchmarks.suites.single_step import StepProblem
from benchmarks.suites.stock import StockProblem
from benchmarks.suites.streaming import StreamProblem
from benchmarks.suites.user_cell import UserCell
from benchmarks.workloads import CELLS, STEPS, STOCK, STREAMING, Workload
from cellfuse.cli import harness
from cellfuse.cli.harness import Mismatch

ROWS = {workload.name: workload for workload in STOCK + CELLS}


def tiny(name):
    """The same kind of row, at sizes that all differ."""
    workload = ROWS[name]
    optional = {"proj_size": 2, "memory_length": 7, "memory_size": 9}
    sizes = {field: size for field, size in optional.items() if getattr(workload, field)}
    return replace(workload, T=6, B=3, I=5, H=8, **sizes)


def skip_unless_installed(name):
    for package in run.PEERS.get(name, []):
        if not find_spec(package):
            pytest.skip(f"{package} is not installed")


def assert_agrees_with_torch(problem, name):
    skip_unless_installed(name)
    expected = problem.contender("torch").results()
    assert ("gradient of x" in expected) == problem.training
    check(name, problem.contender(name).results(), expected, problem.tolerance)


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


@pytest.mark.parametrize("workload", STEPS[::3], ids=lambda workload: workload.cell)
@pytest.mark.parametrize("training", [True, False])
def test_step_contenders_agree(workload, training):
    assert_agrees_with_torch(StepProblem(replace(workload, B=3, I=5, H=8), training), "cellfuse")


@pytest.mark.parametrize("workload", RepeatProblem.WORKLOADS, ids=lambda workload: workload.name)
def test_repeat_contenders_agree(workload):
    assert_agrees_with_torch(RepeatProblem(workload, training=True), "cellfuse")


@pytest.mark.parametrize("workload", STREAMING, ids=lambda workload: workload.name)
@pytest.mark.parametrize("name", ["cellfuse", "torch", "onnxruntime", "openvino"])
def test_every_streaming_set_up_carries_its_state(workload, name):
    skip_unless_installed(name)
    problem = StreamProblem(replace(workload, I=5, H=8, num_layers=2))
    whole = {"y": problem.module(problem.frames.flatten(0, 1))[0].flatten(1).numpy()}
    for label, set_up in problem.set_ups(name).items():
        check(label, set_up().results(), whole, problem.tolerance)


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
        check("peer", got, {"y": np.ones((2, 3))}, tolerance=1e-4)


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
    assert (
        report.summary(rows, peak=1e6)
        == "geometric mean 2.00x and median 4.25x over 2 rows; worst 0.50x (two)"
    )


def test_the_summary_gives_the_share_of_peak_where_arithmetic_is_the_limit():
    rows = [
        report.Row(Workload("row", "RNN", 1, B, 1, H), flops, {"cellfuse": 1.0, "a": 2.0})
        for B, H, flops in [
            (16, 128, 80),
            (64, 512, 79),
            (16, 256, 93),
            (15, 128, 99),
            (16, 127, 5),
            (16, 128, 0),
        ]
    ]
    assert report.summary(rows, peak=100).endswith(
        "; 79% to 93% of peak where B >= 16 and H >= 128, with 2 of 3 rows at 80% or more"
    )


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


def test_the_short_suites_as_markdown(monkeypatch, capsys):
    monkeypatch.setattr(LossProblem, "WORKLOADS", [Logits("tiny", 3, 11)])
    monkeypatch.setattr(StreamProblem, "WORKLOADS", [replace(STREAMING[0], I=5, H=8)])
    monkeypatch.setattr(StepProblem, "WORKLOADS", STEPS[:1])
    flags = "--suite streaming loss step --peers torch --seconds 0.01 --markdown"
    assert runner.main(flags.split()) == 0
    output = capsys.readouterr().out
    assert [line for line in output.splitlines() if line.startswith("###")] == [
        "### Streaming, inference (µs)",
        "### Loss, training (ms)",
        "### Loss, inference (ms)",
        "### Step, training (µs)",
        "### Step, inference (µs)",
    ]
    assert "| tiny " in output and "of peak" not in output


def test_precision_runs_each_column_in_its_own_type(monkeypatch, capsys):
    seen, forward = set(), cellfuse.LSTM.forward

    def noting(self, x):
        seen.add((x.dtype, self.weight_hh_l0.dtype, torch.is_autocast_enabled("cpu")))
        return forward(self, x)

    monkeypatch.setattr(cellfuse.LSTM, "forward", noting)
    monkeypatch.setattr(precision, "WIDE", [tiny("caffe2-small")])
    assert runner.main(["precision", "--seconds", "0.01", "--markdown"]) == 0
    assert capsys.readouterr().out.count("| LSTM T=6") == 2
    single, half = torch.float32, torch.bfloat16
    assert seen == {(single, single, False), (half, half, False), (single, single, True)}


def test_the_user_lstm_is_compared_with_the_module(monkeypatch, capsys):
    monkeypatch.setattr(user_lstm, "WORKLOADS", {"scan": [tiny("policy")]})
    monkeypatch.setattr(user_lstm, "take_turns", lambda contenders, seconds: {"scan": 0.003, "module": 0.002})
    assert runner.main(["user-lstm", "--through", "scan"]) == 0
    assert [line.split()[-4:] for line in capsys.readouterr().out.splitlines()[-4:-2]] == [
        [mode, "3.00", "2.00", "1.50"] for mode in ("training", "inference")
    ]


def test_recurrent_is_compared_with_the_module_on_padded_and_packed_input(monkeypatch, capsys):
    seen = set()

    def noting(forward):
        def noted(self, x, **keywords):
            seen.add((type(self).__name__, type(x).__name__, "lengths" in keywords))
            return forward(self, x, **keywords)

        return noted

    times = iter([0.0021, 0.003, 0.002] * 2)
    monkeypatch.setattr(user_lstm, "WORKLOADS", {"Recurrent": [tiny("tagger"), tiny("speaker")]})
    monkeypatch.setattr(user_lstm, "take_turns", lambda *_: {"Recurrent": next(times), "module": 0.002})
    for kind in (cellfuse.Recurrent, cellfuse.LSTM):
        monkeypatch.setattr(kind, "forward", noting(kind.forward))
    assert runner.main(["user-lstm", "--through", "Recurrent"]) == 0
    output = capsys.readouterr().out
    rows = [(line.split("  ")[0], line.split()[-1]) for line in output.splitlines() if "T=" in line]
    assert rows == [("tagger, lengths", "1.05"), ("tagger, packed", "1.50"), ("speaker", "1.00")] * 2
    assert "4 of 6 rows are within the target of 1.10" in output
    inputs = [("Tensor", True), ("PackedSequence", False), ("Tensor", False)]
    assert seen == {(kind, *given) for kind in ("Recurrent", "LSTM") for given in inputs}


def test_a_wrong_user_lstm_is_not_timed(monkeypatch, capsys):
    step = UserCell.forward
    monkeypatch.setattr(UserCell, "forward", lambda self, x, state: step(self, x, state[::-1]))
    monkeypatch.setattr(user_lstm, "WORKLOADS", {"scan": [tiny("policy")]})
    monkeypatch.delattr(user_lstm, "take_turns")
    assert runner.main(["user-lstm", "--through", "scan", "--mode", "inference"]) == 1
    assert "MISMATCH in scan: y" in capsys.readouterr().err


def test_lengths_divides_entries_by_time(monkeypatch, capsys):
    """On a clock where every step takes a second, and every call two more."""
    now = [0.0]

    def tick(module, arguments):
        now[0] += len(arguments[0]) + 2

    monkeypatch.setattr(harness, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    monkeypatch.setattr(harness, "settle", lambda: None)
    monkeypatch.setattr(lengths, "WORKLOADS", [replace(tiny("elman"), T=8)])
    assert sorted(lengths.random_lengths(8)) == [1, 2, 3, 4, 5, 6, 7, 8]
    with torch.nn.modules.module.register_module_forward_pre_hook(tick):
        runner.main(["lengths"])
    assert capsys.readouterr().out.split()[-2:] == [f"{36 / 52 / (8 / 10):.0%}", f"{36 / 52 / (4 / 6):.0%}"]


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


@pytest.mark.parametrize("command", runner.COMMANDS)
def test_every_command_has_help(command, capsys):
    with pytest.raises(SystemExit) as stop:
        runner.main([command, "--help"])
    assert stop.value.code == 0 and f"usage: python -m benchmarks {command} " in capsys.readouterr().out


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_counts_the_output():
    assert memory.peak_memory("torch", training=False, steps=1000) >= 1


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_reports_the_time_that_recomputing_adds(monkeypatch, capsys):
    def take_turns(contenders, seconds):
        for contender in contenders.values():
            contender.call()
        return dict(zip(contenders, (0.2, 0.25, 0.3)))

    monkeypatch.setattr(memory, "take_turns", take_turns)
    monkeypatch.setattr(memory, "peak_memory", lambda library, **call: 1.0)
    runner.main(["memory", "--steps", "4"])
    lines = capsys.readouterr().out.splitlines()[-4:]
    assert [line.split()[-2:] for line in lines] == [
        ["200", "-"],
        ["250", "+25%"],
        ["300", "+50%"],
        ["-", "-"],
    ]


interpreted = pytest.mark.skipif(
    not (find_spec("triton") and os.environ.get("TRITON_INTERPRET")), reason="needs Triton's interpreter"
)


@pytest.fixture
def run_on_gpu(monkeypatch, capsys):
    """Gives the status and the output. Its worker is forked, so it has the test's patches."""
    times = {"cellfuse": 1, "cuDNN": 2, "eager": 3, "compiled": 4}
    monkeypatch.setattr("cellfuse.cli.worker._START_METHOD", "fork")
    monkeypatch.setattr("cellfuse.gpu.launch.trial.fault", lambda *_: None)
    monkeypatch.setattr(gpu, "take_turns", lambda contenders, seconds: times)
    return lambda words: (
        runner.main(f"gpu --interpret --threads 1 {words}".split()),
        capsys.readouterr().out,
    )


@interpreted
def test_the_gpu_benchmark_in_the_interpreter(run_on_gpu):
    status, output = run_on_gpu("ragged attention --markdown")
    assert status == 0 and "training, ragged, cuDNN: 2000.00 ms" in output
    lines = [line.replace("|", " ").split() for line in output.splitlines() if "T=" in line]
    stock, cell = "1000.00 2000.00 3000.00 - - 2.00x", "1000.00 - 3000.00 - 4000.00 3.00x"
    assert [" ".join(line[-6:]) for line in lines] == [stock, cell] * 2


@interpreted
def test_the_gpu_benchmark_times_no_wrong_result_and_goes_on(run_on_gpu, monkeypatch):
    forward = cellfuse.LSTM.forward
    monkeypatch.setattr(cellfuse.LSTM, "forward", lambda self, x: (2 * forward(self, x)[0], None))
    status, output = run_on_gpu("flash-float16 --mode inference")
    assert status == 1 and "flash-float16, cellfuse: Mismatch: cellfuse: y has norm" in output
    assert "1000.00" not in output and "cuDNN: 2000.00 ms" in output


@interpreted
def test_the_gpu_benchmark_keeps_to_its_budget(run_on_gpu):
    status, output = run_on_gpu("--budget 1e-9")
    assert status == 0 and output.count("not run, as the time budget is spent") == 2 * 3 * len(gpu.USUAL_ROWS)


def test_the_gpu_benchmark_says_that_it_needs_a_gpu(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit):
        runner.main(["gpu"])
    assert "needs an NVIDIA GPU" in capsys.readouterr().err


def test_first_call_uses_a_cache_of_its_own(monkeypatch, tmp_path):
    monkeypatch.setenv("CELLFUSE_CACHE_DIR", str(tmp_path))
    first_call.measure("demo", training=False)
    assert not any(tmp_path.iterdir())
