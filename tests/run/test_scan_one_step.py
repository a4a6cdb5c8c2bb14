"""A call of one step runs as the plain loop, since its step would have to be recorded every time."""

import warnings

import pytest
import torch
from oracle import assert_close, assert_matches, loop, randn, rows_of_kernels, weight

import cellfuse
from cellfuse.run.tracer import Tracer

B, H = 3, 5
SEQUENCES = {
    "plain": {},
    "reverse": {"reverse": True},
    "reset": {"reset": torch.tensor([[True, False, True]])},
    "lengths": {"lengths": [1, 0, 1]},
}


@pytest.fixture(autouse=True)
def as_in_a_new_process(monkeypatch):
    monkeypatch.setattr("cellfuse.run.tracer._single_steps", set())
    with warnings.catch_warnings():
        warnings.simplefilter("error", cellfuse.FallbackWarning)
        yield


def elman():
    w = weight(H, H)
    return lambda x, h: torch.tanh(x + h @ w), w


@pytest.mark.parametrize("sequence", SEQUENCES.values(), ids=SEQUENCES)
def test_it_is_recorded_once_and_needs_no_kernel(sequence, monkeypatch):
    step, w = elman()
    arguments = step, randn(1, B, H), randn(B, H)
    with rows_of_kernels() as launches:
        for _ in range(2):
            assert_matches(
                lambda: cellfuse.scan(*arguments, **sequence),
                lambda: loop(*arguments, **sequence),
                (*arguments[1:], w),
            )
            monkeypatch.setattr(Tracer, "record", None)
    assert not launches


def test_an_earlier_and_longer_call_does_not_change_its_bits():
    (step, _), xs, init = elman(), randn(4, B, H), randn(B, H)
    for _ in range(2):
        assert torch.equal(cellfuse.scan(step, xs[:1], init)[1], step(xs[0], init))
        with rows_of_kernels() as launches:
            cellfuse.scan(step, xs, init)
        assert launches


def test_each_call_draws_once():
    def step(x, h):
        return h + x * torch.rand_like(h)

    xs, init = randn(1, B, H), randn(B, H)
    torch.manual_seed(0)
    expected = [step(xs[0], init) for _ in range(3)]
    torch.manual_seed(0)
    assert_close([cellfuse.scan(step, xs, init)[1] for _ in range(3)], expected)


@pytest.mark.parametrize("option", [{"strict": True}, {"backend": "llvm"}, {"algorithm": "small_h"}], ids=str)
def test_a_kernel_can_be_asked_for(option):
    arguments = elman()[0], randn(1, B, H), randn(B, H)
    cellfuse.scan(*arguments)
    with rows_of_kernels() as launches:
        assert_close(cellfuse.scan(*arguments, **option), loop(*arguments))
    assert launches


def test_a_frozen_model_keeps_its_kernel():
    model = cellfuse.Recurrent(cellfuse.cells.LiGRU, H, H).eval()
    x = torch.randn(1, B, H)
    expected = model(x)
    with rows_of_kernels() as launches:
        assert_close(cellfuse.freeze(model)(x), expected)
    assert launches


def test_a_step_that_edits_its_state_leaves_init_alone():
    def step(x, h):
        h += x
        return h.tanh(), h

    init = torch.zeros(B, H)
    cellfuse.scan(
        lambda x, h: (h.tanh(), h + x), torch.ones(1, B, H), init
    )  # another step, of the same sizes
    for _ in range(2):
        assert torch.equal(cellfuse.scan(step, torch.ones(1, B, H), init)[1], torch.ones(B, H))
    assert not init.any()


def test_an_obstacle_is_still_named():
    def step(x, h):
        return h + x.sum().item()

    for _ in range(2):
        with pytest.warns(cellfuse.FallbackWarning, match="item"):
            cellfuse.scan(step, torch.ones(1, B, H), torch.zeros(B, H))


def test_explain_says_why():
    arguments = elman()[0], randn(1, B, H), randn(B, H)
    cellfuse.scan(*arguments)
    assert "Runs as the plain loop: a call of one step" in cellfuse.explain(*arguments)
