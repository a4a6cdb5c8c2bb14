"""The random shapes are repeatable and affordable, and their report picks out the right rows."""

from dataclasses import replace

import pytest
import torch

import cellfuse
from benchmarks import __main__ as runner
from benchmarks import random_cells, random_shapes
from benchmarks.commands import shapes
from benchmarks.suites.cells import RandomCellProblem
from benchmarks.workloads import Workload

TINY = Workload("1", "RNN", T=6, B=3, I=5, H=8)
ONLY_TORCH = ["shapes", "--suite", "stock", "--peers", "torch"]


@pytest.fixture
def one_tiny_shape(monkeypatch):
    monkeypatch.setattr(random_shapes, "draw", lambda count, seed: [TINY])


def tiny_cell(*design):
    return random_cells.CellWorkload("1", "cell", T=3, B=2, I=5, H=8, design=random_cells.Design(*design))


@pytest.mark.parametrize("draw", [random_shapes.draw, random_cells.draw], ids=["stock", "cells"])
def test_a_seed_decides_the_shapes(draw):
    assert draw(5, seed=1) == draw(9, seed=1)[:5] != draw(5, seed=2)


def test_every_design_of_a_cell_computes_something_else_and_uses_all_its_weights():
    designs = {workload.design for workload in random_cells.draw(1000, seed=0)}
    results = [RandomCellProblem(tiny_cell(*design), True).contender("torch").call() for design in designs]
    assert all(torch.any(gradient != 0) for result in results for gradient in result.values())
    assert len({result["y"].sum().item() for result in results}) == len(designs) == 7 * 2 * 3 * 3


def test_a_random_cell_is_checked_and_timed(monkeypatch, capsys):
    monkeypatch.setattr(
        random_cells, "draw", lambda count, seed: [tiny_cell("reset", "product", "rms", "sin")]
    )
    flags = ["--suite", "cells", "--peers", "torch", "--mode", "training", "--no-forced", "--seconds", "0.01"]
    assert runner.main(["shapes", *flags]) == 0
    assert "cells, training (ms)\n\nAgainst torch: geometric mean" in capsys.readouterr().out


@pytest.mark.usefixtures("one_tiny_shape")
def test_onnx_runtime_takes_part_in_inference(capsys):
    assert runner.main(["shapes", "--suite", "stock", "--no-forced", "--seconds", "0.01"]) == 0
    training, inference = capsys.readouterr().out.split("stock, inference")
    assert "Against torch:" in training and "Against the best of torch, onnxruntime:" in inference


def test_the_shapes_cover_their_ranges():
    drawn = random_shapes.draw(500, seed=0)
    for size, (low, high) in random_shapes.RANGES.items():
        values = [getattr(w, size) for w in drawn]
        assert min(values) == low and high / 2 < max(values) <= high
    assert len({(w.cell, w.num_layers, w.bidirectional) for w in drawn}) == 12
    assert sum(w.H % 16 == 0 for w in drawn) < 100
    assert all(map(random_shapes.is_affordable, drawn))


@pytest.mark.parametrize(
    "sizes",
    [{"T": 4096, "num_layers": 2}, {"T": 512, "B": 512, "I": 100}, {"cell": "GRU", "T": 200, "H": 1024}],
    ids=["steps", "memory", "weights"],
)
def test_costly_shapes_are_refused(sizes):
    assert not random_shapes.is_affordable(replace(TINY, **sizes))


@pytest.mark.usefixtures("one_tiny_shape")
@pytest.mark.parametrize(("flags", "forced"), [([], shapes.FORCED), (["--no-forced"], ())])
def test_each_algorithm_runs_strictly(flags, forced, monkeypatch, capsys):
    seen, forward = set(), cellfuse.RNN.forward

    def noting(self, x):
        seen.add((self.algorithm, self.strict))
        return forward(self, x)

    monkeypatch.setattr(cellfuse.RNN, "forward", noting)
    assert runner.main([*ONLY_TORCH, "--seconds", "0.01", *flags]) == 0
    assert seen == {(name, True) for name in ("auto", *forced)}
    output = capsys.readouterr().out
    assert output.count("Against torch") == 2 and output.count("over the best forced") == 2 * bool(forced)


@pytest.mark.usefixtures("one_tiny_shape")
def test_a_wrong_forced_algorithm_is_not_timed(monkeypatch, capsys):
    forward = cellfuse.RNN.forward

    def wrong(self, x):
        return forward(self, 2 * x if self.algorithm == "persistent" else x)

    monkeypatch.setattr(cellfuse.RNN, "forward", wrong)
    monkeypatch.delattr(shapes, "take_turns")
    assert runner.main([*ONLY_TORCH, "--mode", "inference"]) == 1
    assert "H=8: MISMATCH in persistent: y" in capsys.readouterr().out


@pytest.mark.parametrize(("auto", "is_timed_again"), [(1.09, False), (1.11, True)])
def test_a_row_that_seems_behind_is_timed_again(auto, is_timed_again, monkeypatch):
    first = {"torch": 9.0, "auto": auto, "small_h": 2.0, "persistent": 1.0, "standard": 3.0}
    second = {"torch": 8.0, "auto": 1.5, "persistent": 1.2}

    def take_turns(contenders, seconds):
        return {name: {1.0: first, 3.0: second}[seconds][name] for name in contenders}

    monkeypatch.setattr(shapes, "take_turns", take_turns)
    times = shapes.measure("stock", TINY, "inference", ["torch"], shapes.FORCED, 1.0)
    assert times == (second if is_timed_again else first)


def test_the_report_lists_the_five_worst_first():
    rows = {
        replace(TINY, name=name): {"torch": 9.0, "jax": 4.0, "auto": auto, "small_h": 3.0, "standard": 2.0}
        for name, auto in zip("abcdef", (2.0, 8.0, 0.5, 16.0, 1.0, 0.25))
    }
    ours = shapes.against_peers(rows, ["torch", "jax"], False).splitlines()
    forced = shapes.against_forced(rows, False).splitlines()
    assert "mean 2.24x and median 3.00x over 6 rows; worst 0.25x (row d); 2 behind" in ours[0]
    assert "mean 0.89 and median 0.75 over 6 rows; worst 8.00 (row d); 2 more than 10% behind" in forced[0]
    assert [line[0] for line in ours[4:]] == [line[0] for line in forced[4:]] == list("dbaec")
    assert forced[4].split()[-4:] == ["standard", "16000.000", "2000.000", "8.00"]
