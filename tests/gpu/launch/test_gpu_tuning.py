"""The layout that a call gets on a device: the quickest of those that fit, or `standard` after a refusal."""

import pytest
import torch
from oracle import assert_matches, check_module, check_scan, randn, run_torch, stock

import cellfuse
from cellfuse.gpu import planner, toolchain
from cellfuse.gpu.launch import driver, prepared, trial, tuning
from cellfuse.gpu.layouts import NAMED, Layout
from cellfuse.gpu.residency import NotResident

T, B, I, H = 2, 2, 3, 18


@pytest.fixture(autouse=True)
def used(monkeypatch, tmp_path):
    """Nothing is remembered from other tests. Gives the algorithm of each forward and backward."""
    monkeypatch.setenv("CELLFUSE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuning, "_winners", {})
    monkeypatch.setattr(tuning, "_REPEATS", 1)
    monkeypatch.setattr(prepared, "_refused", {})
    monkeypatch.setattr(trial, "fault", lambda *_: None)
    found = []
    for name in ("forward", "backward"):
        run = getattr(driver, name)
        monkeypatch.setattr(
            driver, name, lambda job, *a, run=run: found.append(job.layout.algorithm) or run(job, *a)
        )
    return found


@pytest.fixture
def timed(monkeypatch):
    """Turns timing on, with made-up times. Gives those by algorithm, and the layouts that were timed."""
    times, layouts = {"small_h": 1.0, "persistent": 0.5, "standard": 2.0}, []
    monkeypatch.setattr(tuning, "is_on", lambda _: True)
    monkeypatch.setattr(
        tuning, "_seconds", lambda _, job, __: layouts.append(job.layout) or times[job.layout.algorithm]
    )
    return times, layouts


def rnn():
    return stock("RNN", I, H, backend="triton")


def test_the_quickest_serves_forward_and_backward_and_is_remembered(timed, used):
    layouts = timed[1]
    check_module(rnn(), randn(T, B, I))
    assert used == ["persistent"] * 2
    # The static choice, and then tiles of one row, as the device has room for so many programs.
    assert [(layout.members, layout.rows) for layout in layouts] == [(1, 16), (1, 1), (2, 1), (3, 1)]
    layouts.clear()
    tuning._winners.clear()  # as in a new process
    rnn()(randn(T + 1, B, I))
    assert used[2:] == ["persistent"] and not layouts
    rnn()(randn(T, 3, I))
    assert layouts


def test_standard_is_timed_where_teams_would_take_turns(timed, monkeypatch):
    monkeypatch.setitem(NAMED, "sm_80", NAMED["sm_80"]._replace(multiprocessors=1))
    monkeypatch.setattr(toolchain, "launch", lambda *_: None)
    rnn()(randn(T, 17, I))
    assert timed[1][-1].algorithm == "standard" and {layout.rows for layout in timed[1]} == {16}


@pytest.mark.parametrize(("members", "rows"), [(1, 1), (1, 4), (2, 2), (3, 8)])
def test_tiles_of_few_rows(members, rows, monkeypatch):
    layout = Layout("persistent", members, 8, rows=rows)
    monkeypatch.setattr(planner, "choose", lambda *_: planner.Choice(layout, ()))
    cell = cellfuse.cells.LayerNormGRU(I, H, dtype=torch.float64)
    lengths = [T] * rows + [1]
    check_scan(cell, randn(T, rows + 1, I), randn(rows + 1, H), cell, backend="triton", lengths=lengths)


def test_the_static_choice_stays_without_a_clear_gain(timed, used):
    timed[0]["persistent"] = 0.99
    rnn()(randn(T, B, I))
    assert used == ["small_h"]


def test_a_winner_that_fails_its_trial_gives_way(timed, used, monkeypatch):
    monkeypatch.setattr(
        trial, "fault", lambda _, job, *rest: "differ" * (job.layout.algorithm == "persistent")
    )
    rnn()(randn(T, B, I))
    assert used == ["small_h"]


def test_each_rival_really_runs_and_one_that_fails_is_passed_over(monkeypatch, used):
    monkeypatch.setattr(tuning, "is_on", lambda _: True)
    refuse_cooperative_launches(monkeypatch)
    check_module(rnn(), randn(1, B, I))
    assert used.count("small_h") >= 8 and "persistent" in used[:-2]
    assert used[-1] == used[-2] != "persistent"


def test_timing_can_be_turned_off(monkeypatch):
    monkeypatch.delenv("CELLFUSE_TIME_LAYOUTS")
    assert tuning.is_on(NAMED["H100"])
    with monkeypatch.context() as patch:
        patch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
        assert not tuning.is_on(NAMED["H100"])
    monkeypatch.setenv("CELLFUSE_TIME_LAYOUTS", "0")
    assert not tuning.is_on(NAMED["H100"])


def refuse_cooperative_launches(monkeypatch):
    launch = toolchain.launch

    def refusing(source, *rest):
        if source.is_cooperative:
            raise NotResident("there is no room")
        launch(source, *rest)

    monkeypatch.setattr(toolchain, "launch", refusing)


def test_a_refused_launch_steps_down_for_good(timed, used, monkeypatch):
    refuse_cooperative_launches(monkeypatch)
    check_module(rnn(), randn(T, B, I))
    rnn()(randn(T, B, I))
    assert used == ["persistent", "standard", "standard", "standard"]
    assert "at its launch, there is no room" in str(cellfuse.explain(rnn(), randn(T, B, I)))


def test_a_refusal_in_backward_leaves_that_to_torch(timed, used, monkeypatch):
    module, x = rnn(), randn(T, B, I)
    y = module(x)[0]
    refuse_cooperative_launches(monkeypatch)
    with pytest.warns(cellfuse.FallbackWarning, match="no room"):
        assert_matches(lambda: y, lambda: run_torch(module, x)[0], (x, module))
    module(x)
    assert used == ["persistent", "persistent", "standard"]
