"""Every form of kernel gives the right answer, also at sizes for which the planner would choose another."""

import random
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from oracle import check_module, check_scan, machine, padded_with, randn, random_lengths, random_state, stock
from oracle import weight as random_weight
from random_steps import SEEDS, check_random_step

import cellfuse
from cellfuse.cpu.launch import kernels, prepared
from cellfuse.cpu.launch.loops import CpuLoop
from cellfuse.cpu.llvm import target


@contextmanager
def forcing(in_place=False, **settings):
    """Overrule the planner, on `in_place` and on fields of `Variant`. Some call must be planned meanwhile."""
    plan = CpuLoop.plan
    planned = []

    def overruled(loop, problem):
        planned.append(chosen := plan(loop, problem))
        variant = chosen.variant._replace(**settings)
        rows = -(-chosen.group_rows // variant.bundle) * variant.bundle
        return chosen._replace(variant=variant, group_rows=rows, in_place=in_place)

    prepared.prepare.cache_clear()
    try:
        with mock.patch.object(CpuLoop, "plan", overruled):
            yield
    finally:
        prepared.prepare.cache_clear()
    assert planned


@pytest.mark.parametrize("seed", range(1000, 1000 + SEEDS // 4))
def test_a_random_step_in_a_random_variant(seed):
    draw = random.Random(-seed)
    with forcing(bundle=draw.choice([1, 2, 4, 8]), hoist=draw.random() < 0.5):
        check_random_step(seed, ["small_h", "persistent"], lengths=[3, 9])


@pytest.mark.parametrize(
    ("kind", "hidden", "lanes", "bundle"),
    [
        ("GRU", 1, 16, 8),
        ("GRU", 3, 16, 8),
        ("LSTM", 6, 16, 4),
        ("RNN", 22, 16, 4),
        ("LSTM", 11, 8, 4),
        ("GRU", 7, 4, 2),
    ],
)
def test_rows_that_share_a_vector_stay_apart(kind, hidden, lanes, bundle):
    module = stock(kind, 5, hidden, dtype=torch.float32)
    lengths = random_lengths(9, 19)
    x = padded_with(torch.nan, randn(9, 19, 5, dtype=torch.float32), lengths)
    with forcing(bundle=bundle):
        check_module(module, x, random_state(module, 19), threads=1, lanes=lanes, lengths=lengths)
        x = torch.randn(9, 19, 5)
        spoilt = x.clone()
        spoilt[2, 1], spoilt[4, 6] = torch.nan, torch.inf
        with machine(threads=1, lanes=lanes):
            clean, dirty = module(x)[0], module(spoilt)[0]
    others = [row for row in range(19) if row not in (1, 6)]
    assert torch.equal(clean[:, others], dirty[:, others]) and dirty[2:, 1].isnan().all()


@pytest.mark.parametrize(("algorithm", "lanes"), [("small_h", 16), ("persistent", 8), ("persistent", 4)])
def test_a_brief_call_reads_weights_in_place(algorithm, lanes):
    module = stock("LSTM", 67, 131, algorithm=algorithm, proj_size=70, dtype=torch.float32)
    for steps, rows in ((1, 1), (3, 7)):
        x = randn(steps, rows, 67, dtype=torch.float32)
        with forcing(in_place=True):
            check_module(module, x, random_state(module, rows), threads=2, lanes=lanes)
    with machine(threads=2, lanes=lanes):
        assert "read in place" in cellfuse.explain(module, x[:1, :1])
        assert "read in place" not in cellfuse.explain(module, torch.randn(200, 7, 67))


@pytest.mark.parametrize(("algorithm", "lanes"), [("small_h", 16), ("persistent", 8)])
def test_tall_products_prefetch_weights_that_exceed_the_cache(algorithm, lanes):
    """With a small cache, each product also takes several passes along k."""
    module = stock("GRU", 70, 75, algorithm=algorithm, dtype=torch.float32)
    small = target.host()._replace(machine=target.host().machine._replace(l2=16 << 10))
    loading = mock.patch.object(kernels, "load", wraps=kernels.load)
    with mock.patch.object(target, "host", lambda: small), forcing(hoist=True), loading as load:
        check_module(module, randn(3, 41, 70, dtype=torch.float32), threads=2, lanes=lanes)
    assert any("_ahead" in call.args[0] for call in load.call_args_list)


def test_weights_in_place_may_lie_either_way_or_strided():
    rows, columns, strided = random_weight(102, 102), random_weight(102, 102), random_weight(204, 204)

    def step(x, h):
        return torch.tanh(x + (h @ rows).sin() + (h @ columns.t()).cos() + (h @ strided[::2, ::2]).tanh())

    with forcing(in_place=True):
        check_scan(step, randn(3, 5, 102), randn(5, 102), [rows, columns, strided])


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    "lengths", [None, [0] * 60 + [5], [1] * 30 + [70] + [2] * 30], ids=["full", "one", "uneven"]
)
@pytest.mark.parametrize("bidirectional", [False, True])
def test_weight_gradients_over_many_groups_and_empty_blocks(threads, lengths, bidirectional):
    """A team's first block starts the sums and its last may write the gradient, even if they are empty."""
    module = stock("RNN", 8, 35, algorithm="small_h", bidirectional=bidirectional)
    check_module(module, randn(80, 61, 8), threads=threads, lanes=16, lengths=lengths)
