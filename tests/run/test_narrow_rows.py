"""Many narrow rows lie in the lanes of the vectors, and give what they give one by one."""

import pytest
import torch
import torch.nn.functional as F
from oracle import RECOMPUTE_MODES, assert_rate, check_scan, padded_with, randn, random_lengths, weight
from random_steps import check_random_step

import cellfuse
from cellfuse.cpu.plan import lanes

T = 7


@pytest.fixture
def on_any_processor(monkeypatch):
    """Two float64 values fill half a vector of AVX2, which the planner would find enough."""
    monkeypatch.setattr(lanes, "_MAX_OCCUPANCY", 1)
    lanes.rows_in_lanes.cache_clear()
    yield
    lanes.rows_in_lanes.cache_clear()


def check_in_lanes(step, xs, init, *weights, **options):
    assert "lie in the lanes" in cellfuse.explain(step, xs, init)
    return check_scan(step, xs, init, weights, **options)


@pytest.mark.parametrize("rows", [16, 37, 512, 600])
def test_one_number_a_row(rows):
    discount = randn(1)

    def step(x, total):
        reward, is_done = x
        return reward + discount.sigmoid() * ~is_done * total

    xs = randn(T, rows), torch.rand(T, rows) < 0.2
    ys, _ = check_in_lanes(step, xs, randn(rows), discount, reverse=True)
    assert ys.is_contiguous()


@pytest.mark.parametrize("recompute", RECOMPUTE_MODES)
@pytest.mark.parametrize("reverse", [False, True])
def test_padding_reaches_no_result_or_gradient(reverse, recompute, on_any_processor):
    rows, matrix, left, gain = 21, weight(2, 2), weight(2, 2), randn(2)

    def step(x, state, own):
        h, m = state
        m = torch.tanh(left @ m @ m.mT + x[..., None] * own[:, None])
        h = (F.linear(h, matrix) * gain + (x * x).sqrt().log() + m.sum(1)).sin()
        return (h, m.amax(2)), (h, m)

    lengths, init = random_lengths(T, rows), (randn(rows, 2), randn(rows, 2, 2))
    xs = padded_with(torch.nan, randn(T, rows, 2), lengths)
    options = {
        "lengths": lengths,
        "reverse": reverse,
        "recompute": recompute,
        "per_row": {"own": randn(rows, 2)},
    }
    options |= {"reset": torch.rand(T, rows) < 0.2, "reset_to": (randn(rows, 2), randn(rows, 2, 2))}
    assert "lie in the lanes" in cellfuse.explain(lambda x, s: step(x, s, init[0]), xs, init, lengths=lengths)
    check_scan(step, xs, init, (matrix, left, gain), **options)


def test_a_surrogate_gradient_and_a_table():
    table = randn(5, 2, dtype=torch.float32)

    def step(x, h):
        return F.softplus(h * x) * table[(x[:, 0] * h[:, 1].sign()).abs().clamp(max=4).long()].tanh()

    xs, init = randn(T, 40, 2, dtype=torch.float32), randn(40, 2, dtype=torch.float32)
    check_in_lanes(step, xs, init, table, batch_first=False)


def test_each_row_draws_its_own_numbers():
    def step(x, h):
        return (torch.rand_like(h) < 0.3).float() + 0 * h

    xs, init = torch.zeros(50, 1000), torch.zeros(1000)
    assert "lie in the lanes" in cellfuse.explain(step, xs, init)
    ys = cellfuse.scan(step, xs, init, strict=True)[0].bool()
    assert_rate(ys, 0.3)
    for shift, axis in ((1, 0), (1, 1), (16, 1), (128, 1)):
        assert_rate(ys & ys.roll(shift, axis), 0.09)


def test_a_module_of_narrow_cells(on_any_processor):
    rnn = cellfuse.Recurrent(torch.nn.GRUCell, 2, 2, strict=True).double()
    x, state = randn(T, 32, 2), randn(1, 32, 2)
    assert "lie in the lanes" in cellfuse.explain(rnn, x, state)
    y, final = rnn(x, state)
    expected = check_scan(rnn.cells[0], x, state[0])
    torch.testing.assert_close((y, final[0]), expected)


@pytest.mark.parametrize("seed", range(900, 906))
def test_random_steps(seed, monkeypatch):
    monkeypatch.setattr("cellfuse.cpu.backend.CpuBackend.rows_in_lanes", lambda *_: 2 + seed % 3)
    check_random_step(seed, ["auto"], [5, 9])


def test_a_wide_input_keeps_its_rows_out_of_the_lanes():
    """Transposing it would take longer than the whole step."""

    def report(width):
        w = torch.randn(width, 1)
        return cellfuse.explain(
            lambda x, h: torch.tanh(x @ w + h), torch.randn(T, 32, width), torch.zeros(32, 1)
        )

    assert "lie in the lanes" in report(2)
    assert "lie in the lanes" not in report(300)
