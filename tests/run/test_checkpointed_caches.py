"""A step that fills a cache does so in a checkpoint's first run, and not in its second."""

import warnings
from functools import partial
from itertools import product

import pytest
import torch
from oracle import assert_close, gradients, loop, randn, weight
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import cellfuse

H = 4  # and as many rows, so that the checkpoint cannot tell the saved tensors apart by their shapes
CHECKPOINTS = {
    "whole": partial(checkpoint, use_reentrant=False),
    "selective": partial(
        checkpoint,
        use_reentrant=False,
        context_fn=partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default]),
    ),
}


class Passing(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs or {})


class Lazy(nn.Module):
    def __init__(self, input_size=H, hidden_size=H, branches=False):
        super().__init__()
        self.u, self.w = nn.Parameter(weight(input_size, H)), nn.Parameter(weight(hidden_size, H))
        self.mask, self.branches = None, branches

    def forward(self, x, h):
        if self.mask is None:
            self.mask = torch.linspace(0.5, 1, H, dtype=x.dtype)
        h = torch.tanh(x @ self.u + h @ self.w) * self.mask
        return h / 2 if self.branches and h.abs().sum() < 1e9 else h


@pytest.fixture(autouse=True)
def quietly():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", cellfuse.FallbackWarning)
        yield


def check(wrap, run, reference, wrt):
    """The sine's backward needs the call recomputed."""
    expected = reference().sin()
    wanted = gradients(expected, wrt)
    for _ in range(3):
        found = wrap(lambda: run().sin())
        assert_close(found, expected)
        assert_close(gradients(found, wrt), wanted, "gradient")


def check_after_the_first(wrap, run, reference, wrt):
    first = wrap(lambda: run().sin())
    try:
        found = gradients(first, wrt)
    except RuntimeError as error:
        assert "checkpoint" in str(error)
    else:
        assert_close(found, gradients(reference().sin(), wrt), "gradient")
    check(wrap, run, reference, wrt)


@pytest.fixture(params=product([1, 2, 5], ["plain", "lengths", "reset"], [False, True]), ids=str)
def lazy_call(request):
    """A cell, its scan, the same as a loop, and what gets gradients."""
    steps, sequence, branches = request.param
    cell, xs, init = Lazy(branches=branches), randn(steps, H, H), randn(H, H)
    sequences = {"lengths": {"lengths": [steps, 1, steps, 1]}, "reset": {"reset": torch.rand(steps, H) < 0.4}}
    options = sequences.get(sequence, {})
    falls_back = branches or (steps == 1 and options)  # no second step shows that the mask is a cache
    return (
        cell,
        lambda: cellfuse.scan(cell, xs, init, strict=not falls_back, **options)[0],
        lambda: loop(cell, xs, init, **options)[0],
        (xs, init, cell),
    )


@pytest.mark.parametrize("wrap", CHECKPOINTS.values(), ids=CHECKPOINTS)
def test_the_call_that_fills_it_is_right_or_refused(wrap, lazy_call):
    _, run, reference, wrt = lazy_call
    check_after_the_first(wrap, run, reference, wrt)


@pytest.mark.parametrize("wrap", CHECKPOINTS.values(), ids=CHECKPOINTS)
def test_a_cache_beside_a_log(wrap):
    cell, xs, init, log = Lazy(), randn(8, H, H), randn(H, H), []

    def step(x, h):
        log.append(len(log))
        return cell(x, h)

    check_after_the_first(
        wrap, lambda: cellfuse.scan(step, xs, init)[0], lambda: loop(step, xs, init)[0], (xs, init, cell)
    )


@pytest.mark.parametrize("branches", [False, True])
def test_one_call_beforehand_is_enough(branches):
    cell, xs, init = Lazy(branches=branches), randn(5, H, H), randn(H, H)

    def run():
        return cellfuse.scan(cell, xs, init, strict=not branches)[0]

    run()
    check(CHECKPOINTS["whole"], run, lambda: loop(cell, xs, init)[0], (xs, init, cell))


def test_a_step_may_store_its_latest_value():
    w, xs, init, kept = weight(H, H), randn(5, H, H), randn(H, H), {}

    def step(x, h):
        kept["last"] = torch.tanh(x + h @ w)
        return kept["last"]

    def reference():
        ys = loop(step, xs, init)[0]
        kept.clear()
        return ys

    check(CHECKPOINTS["whole"], lambda: cellfuse.scan(step, xs, init, strict=True)[0], reference, (xs, w))


@pytest.mark.parametrize("wrap", CHECKPOINTS.values(), ids=CHECKPOINTS)
def test_a_cache_that_is_emptied_inside_the_checkpoint(wrap, lazy_call):
    cell, run, reference, wrt = lazy_call

    def emptied():
        cell.mask = None
        return run()

    check(wrap, emptied, reference, wrt)


def test_a_first_step_that_differs_only_in_its_gradient():
    w, xs, init, flags = weight(H, H), randn(5, H, H), randn(H, H), {}

    def step(x, h):
        if flags["seen"] is None:
            flags["seen"], h = torch.ones(()), h.detach()
        return torch.tanh(x + h @ w)

    def run(scan):
        flags["seen"] = None
        return scan(step, xs, init)[0]

    fused = partial(cellfuse.scan, strict=True)
    check(CHECKPOINTS["whole"], partial(run, fused), partial(run, loop), (xs, init, w))


def test_a_mismatch_is_noticed_though_the_results_are_detached():
    cell, xs, init, w = Lazy(), randn(1, H, H), randn(H, H), weight(H, H)
    y = CHECKPOINTS["whole"](lambda: (cellfuse.scan(cell, xs, init, strict=True)[1].detach() @ w).sin())
    with pytest.raises(RuntimeError, match="checkpoint"):
        y.sum().backward()


def test_a_selective_checkpoint_around_another_mode():
    w, xs, init = weight(H, H), randn(5, H, H), randn(H, H)

    def step(x, h):
        return torch.tanh(x + h @ w) * 0.75

    def run():
        with Passing():
            return cellfuse.scan(step, xs, init, strict=True)[0][-1] @ w

    check(CHECKPOINTS["selective"], run, lambda: loop(step, xs, init)[0][-1] @ w, (xs, init, w))


@pytest.mark.parametrize("empty", [range(4), [1], [3]], ids=str)
def test_any_cell_of_a_recurrent_may_have_the_cache_to_fill(empty):
    model, x = cellfuse.Recurrent(Lazy, H, H, 2, bidirectional=True, strict=True), randn(5, H, H)

    def reference():
        model.backend, model.strict = "torch", False
        y = model(x)[0]
        model.backend, model.strict = "auto", True
        return y

    reference()
    for number in empty:
        model.cells[number].mask = None
    check_after_the_first(CHECKPOINTS["whole"], lambda: model(x)[0], reference, (x, model))


def test_kept_state_that_is_reset_inside_the_checkpoint():
    w, xs, init, kept = weight(H, H), randn(5, H, H), randn(H, H), {}

    def step(x, h):
        kept["v"] = torch.tanh(x @ w + kept["v"])
        return h.sin() + kept["v"]

    def run(scan):
        kept["v"] = 0.0
        return scan(step, xs, init)[0] + kept["v"]

    fused = partial(cellfuse.scan, strict=True)
    check(CHECKPOINTS["whole"], partial(run, fused), partial(run, loop), (xs, init, w))
