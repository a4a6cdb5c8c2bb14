"""A repeated call is recognised, not recorded. What is kept between calls must never hide a change."""

import gc
import itertools
import queue
import random
import types
import warnings
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
from oracle import assert_close, check_scan, loop, randn, weight
from torch import nn

import cellfuse
from cellfuse.capture.guards import generators
from cellfuse.capture.guards.snapshot import Snapshot
from cellfuse.run import compiled
from cellfuse.run.tracer import Tracer

T, B, H = 4, 3, 5


def twice(step, init=None):
    """The arguments of a call that has a script by now."""
    arguments = step, randn(T, B, H), randn(B, H) if init is None else init
    for _ in range(2):
        cellfuse.scan(*arguments, strict=True)
    return arguments


@pytest.mark.parametrize("name", ["LayerNormLSTM", "MILSTM", "LiGRU", "SLSTM"])
def test_a_repeated_call_records_nothing(name, monkeypatch):
    cell = getattr(cellfuse.cells, name)(H, H, dtype=torch.float64)
    arguments = twice(cell, cell.initial_state(B))
    monkeypatch.setattr(Tracer, "record", None)
    cellfuse.scan(*arguments, strict=True)


@pytest.mark.parametrize("in_place", [True, False])
@pytest.mark.parametrize("draw", [random.random, lambda: random.gauss(0, 1), np.random.rand])
def test_a_draw_is_noticed_and_undone(draw, in_place, monkeypatch):
    if not in_place:
        monkeypatch.setattr(generators, "_python_words", None)
    random.seed(0)
    random.gauss(0, 1)  # the next one is now in store, and takes no words
    snapshot = Snapshot(draw)
    assert snapshot.change() is None
    first = draw()
    assert "random" in snapshot.change()
    snapshot.restore()
    assert snapshot.change() is None
    assert draw() == first


@pytest.mark.parametrize("kind", [np.random.MT19937, np.random.PCG64])
def test_numpys_generator_may_be_replaced(kind):
    Snapshot(print)
    old = np.random.get_bit_generator()
    np.random.set_bit_generator(kind(0))
    try:
        snapshot, first = Snapshot(lambda: np.random.rand()), np.random.rand()
        assert snapshot.change() == "NumPy's random generator"
        snapshot.restore()
        assert np.random.rand() == first
    finally:
        np.random.set_bit_generator(old)


@pytest.mark.parametrize("place", ["library module", "class"])
def test_an_attribute_that_is_added_later_is_watched(place):
    class Cell(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(H, H).double()

        def forward(self, x, h):
            getattr(self, "log", getattr(self.linear, "log", [])).append(1)
            return torch.tanh(x + self.linear(h))

    arguments = twice(cell := Cell())
    (Cell if place == "class" else cell.linear).log = log = []
    with pytest.warns(cellfuse.FallbackWarning):
        cellfuse.scan(*arguments)
    assert len(log) == T


def test_the_same_calls_may_return_something_else():
    def step(x, h):
        new = torch.tanh(x + h)
        return pack(x, new)

    packs = [
        lambda x, h: h,
        lambda x, h: (x, h),
        lambda x, h: (h, x),
        lambda x, h: ({"a": x, "b": h}, h),
        lambda x, h: ({"b": x, "a": h}, h),
        lambda x, h: ([x, h], h),
        lambda x, h: ((x, h), h),
    ]
    kept = {}

    def pack(x, h):
        return packs[kept["index"]](x, h)

    xs, init = randn(T, B, H), randn(B, H)
    for kept["index"] in 2 * [*range(len(packs))]:
        ys, expected = (
            cellfuse.scan(step, xs, init, strict=True),
            cellfuse.scan(step, xs, init, backend="torch"),
        )
        assert type(ys[0]) is type(expected[0])
        torch.testing.assert_close(ys, expected)


def test_invariants_are_computed_again_in_their_own_grad_mode():
    def step(x, h):
        with torch.no_grad():
            scale = w.abs().sum(0)
        a, b = torch.cat([w, w.exp()]).chunk(2)
        return torch.tanh(x @ b + h @ a / scale)

    w = weight(H, H)
    arguments = twice(step)
    w.data.mul_(-0.5)
    check_scan(*arguments, (w,))


WEIGHTS = {
    "edited": lambda w: w.detach().mul_(2),
    "another": lambda w: weight(H, H),
    "transposed": lambda w: w.detach().t(),
    "negative bit": lambda w: torch._neg_view(w.detach()),
    "broadcast": lambda w: weight(1, H).expand(H, H),
}


@pytest.mark.parametrize("change", WEIGHTS)
def test_a_changed_weight_is_noticed(change):
    w = weight(H, H)
    arguments = twice(lambda x, h: torch.tanh(x + h @ w))
    cellfuse.scan(*arguments, strict=True)
    w = WEIGHTS[change](w)
    check_scan(*arguments)


@pytest.mark.filterwarnings("ignore:Sparse CSR")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_weight_that_becomes_sparse_is_noticed(layout):
    w = torch.ones((), dtype=torch.float64).expand(H, H)  # with the strides that a sparse tensor reports
    arguments = twice(lambda x, h: torch.tanh(x + (w @ h.t()).t()))
    w = weight(H, H).detach().to_sparse(layout=layout)
    with pytest.warns(cellfuse.FallbackWarning):
        assert_close(cellfuse.scan(*arguments), loop(*arguments))


def test_a_function_whose_code_is_replaced_is_watched_anew():
    def quiet(x, h):
        return torch.tanh(x + h)

    def counting(x, h):
        global calls
        calls += 1
        return torch.tanh(x + h)

    step = types.FunctionType(quiet.__code__, scope := {"torch": torch, "calls": 0, "__name__": __name__})
    arguments = twice(step)
    step.__code__ = counting.__code__
    cellfuse.scan(*arguments)
    assert scope["calls"] == T


def test_a_step_with_numbers_needs_no_torch_ops_around_its_kernel():
    def step(x, h):
        return torch.tanh(x + scale * h)

    xs, init = torch.randn(T, B, H), torch.randn(B, H)
    for scale in (0.3, 0.3, 0.3, 0.7, 0.3):  # noqa: B007
        with mock.patch.object(compiled, "assemble", None):
            result = cellfuse.scan(step, xs, init, strict=True)
        assert_close(result, loop(step, xs, init))


def test_a_step_is_not_kept_alive():
    cell = nn.GRUCell(H, H).double()
    twice(cell)
    references = weakref.ref(cell), weakref.ref(cell.weight_hh)
    del cell
    gc.collect()
    assert [reference() for reference in references] == [None, None]


@pytest.mark.parametrize("kind", [queue.SimpleQueue, queue.Queue])
def test_a_step_takes_each_item_of_a_queue_once(kind):
    items = kind()
    for item in (2.0, 2.0, 2.0, 3.0, 4.0, 4.0, 5.0):
        items.put(item)

    def total(steps):
        step = lambda x, h: x * items.get_nowait() + h  # noqa: E731
        return cellfuse.scan(step, torch.ones(steps, 1, 1), torch.zeros(1, 1))[1].item()

    with warnings.catch_warnings(action="ignore", category=cellfuse.FallbackWarning):
        assert [total(steps) for steps in (2, 1, 1, 3)] == [4, 2, 3, 13]


def test_single_steps_with_effects_that_no_snapshot_sees_each_run_once():
    counts, kept, x, h = np.zeros(1000), dict.fromkeys(range(1000)), randn(1, B, H), randn(B, H)

    def step(x, h):
        counts[0] += 1
        kept[0] = torch.atan(x - h).cosh() * max(1.0, float(counts[0]) - 2)
        return kept[0]

    for factor in (1, 1, 1, 2, 3):
        expected = torch.atan(x[0] - h).cosh() * factor
        assert_close((cellfuse.scan(step, x, h, strict=True)[1], kept[0]), (expected, expected))


def alone():
    """Other tests may have left threads behind."""
    return mock.patch("threading.active_count", return_value=1)


def yielding(rates):
    yield from rates


def counting(rates):
    i = 0
    while True:
        yield rates[i]
        i += 1


@pytest.mark.parametrize(
    "make",
    [
        yielding,
        counting,
        itertools.cycle,
        lambda rates: map(float, rates),
        lambda rates: (rates[i] for i in itertools.count()),
        lambda rates: (rates[i] for i in range(2**64)),
        lambda rates: itertools.chain(yielding(rates)),
    ],
)
def test_a_generator_whose_first_items_are_equal_is_noticed(make):
    def step_with(rates):
        return lambda x, h: torch.tanh(x + h * next(rates))

    rates, x, h = [0.3, 0.3, 0.7, 0.9], randn(T, B, H), randn(B, H)
    with alone(), pytest.warns(cellfuse.FallbackWarning, match="an iterator"):
        got = cellfuse.scan(step_with(make(rates)), x, h)
    assert_close(got, loop(step_with(make(rates)), x, h))


def test_a_single_step_may_take_an_item_of_a_generator():
    rates, x, h = yielding([0.3, 0.3, 0.3, 0.7]), randn(1, B, H), randn(B, H)
    for rate in (0.3, 0.3, 0.3, 0.7):
        final = cellfuse.scan(lambda x, h: x + h * next(rates), x, h, strict=True)[1]
        assert_close(final, x[0] + h * rate)


def holding(item):
    while True:
        yield item


@pytest.mark.parametrize(
    "make",
    [lambda: counting([1, 2]), lambda: itertools.repeat(1), lambda: holding(weakref.proxy(nn.Tanh()))],
)
def test_an_iterator_that_the_step_leaves_alone_is_harmless(make):
    model = types.SimpleNamespace(batches=make(), w=weight(H, H))
    next(model.batches)
    check_scan(lambda x, h: torch.tanh(x + h @ model.w), randn(T, B, H), randn(B, H), [model.w])


@pytest.mark.parametrize("steps", [1, T])
def test_a_step_that_seeds_a_forked_generator_leaves_the_real_one_alone(steps):
    def step(x, h):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            return torch.tanh(x + h * torch.rand_like(h))

    x, h = randn(steps, B, H), randn(B, H)
    before = torch.get_rng_state()
    with alone(), pytest.warns(cellfuse.FallbackWarning):
        got = cellfuse.scan(step, x, h)
    assert torch.equal(torch.get_rng_state(), before)
    assert_close(got, loop(step, x, h))
