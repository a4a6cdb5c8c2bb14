"""What else is in a training script: transforms, checkpointing, hooks, parametrisations and files."""

import copy
import warnings
from functools import partial

import pytest
import safetensors.torch
import torch
from oracle import assert_close, assert_matches, gradients, loop, randn, rows_of_kernels, weight
from subjects import either_kind, twins
from torch import func, nn
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.nn.utils import parametrizations, prune
from torch.utils import checkpoint as checkpointing

import cellfuse
from cellfuse.capture.guards import script
from cellfuse.run import tracer


@pytest.fixture(autouse=True)
def meet_every_step_anew(monkeypatch):
    """A step's first call records it and later ones recognise it. Each test gets both."""
    monkeypatch.setattr(script, "_scripts", script.Line())
    monkeypatch.setattr(tracer, "_remembered", {})


def assert_alike(run, ours, theirs):
    """`run(model, x)` gives both the same result and gradients, on a first call and on a later one."""
    for _ in range(2):
        x, found = randn(6, 4, 3), []
        for model in (ours, theirs):
            model.zero_grad()
            x.grad, y = None, run(model, x)
            y.square().sum().backward()
            found.append((y, x.grad, {name: p.grad for name, p in model.named_parameters()}))
        assert_close(*found)


@either_kind
def test_functional_call_uses_the_weights_it_is_given(kind):
    ours, theirs = twins(kind)
    x = randn(6, 4, 3)
    for _ in range(3):
        weights = {name: weight(*p.shape) for name, p in ours.named_parameters()}
        assert_matches(*(partial(func.functional_call, m, weights, x) for m in (ours, theirs)), (x, weights))


@either_kind
def test_vmap_over_weights(kind):
    pairs, x = [twins(kind) for _ in range(3)], randn(6, 4, 3).detach()
    stacked, _ = func.stack_module_state([ours for ours, _ in pairs])
    run = partial(func.functional_call, copy.deepcopy(pairs[0][0]).to("meta"))
    assert_close(func.vmap(run, (0, None))(stacked, x), torch.stack([theirs(x) for _, theirs in pairs]))
    found = func.vmap(func.grad(lambda weights: run(weights, x).sum()))(stacked)
    each = [torch.autograd.grad(theirs(x).sum(), list(theirs.parameters())) for _, theirs in pairs]
    assert_close(found, dict(zip(stacked, map(torch.stack, zip(*each)))))


@either_kind
@pytest.mark.parametrize("transform", [func.jacrev, func.jacfwd])
def test_jacobians(kind, transform):
    ours, theirs = twins(kind)
    x = randn(3, 2, 3).detach()
    assert_close(transform(ours)(x), torch.autograd.functional.jacobian(theirs, x))


def keeping_products():
    return checkpointing.create_selective_checkpoint_contexts(
        [torch.ops.aten.mm.default, torch.ops.aten.addmm.default]
    )


CHECKPOINTS = {
    "reentrant": partial(checkpointing.checkpoint, use_reentrant=True),
    "not reentrant": partial(checkpointing.checkpoint, use_reentrant=False),
    "selective": partial(checkpointing.checkpoint, use_reentrant=False, context_fn=keeping_products),
}


@either_kind
@pytest.mark.parametrize("recompute", [False, "sqrt"])
@pytest.mark.parametrize("checkpoint", CHECKPOINTS.values(), ids=CHECKPOINTS)
def test_activation_checkpointing(kind, checkpoint, recompute):
    def run(model, x):
        def block(x):
            return model(x.sin()).sin()

        # Torch's GRU edits its products in place, which spoils a selective checkpoint of it.
        return checkpoint(block, x) if model is ours else block(x)

    ours, theirs = twins(kind, recompute=recompute)
    assert_alike(run, ours, theirs)


@pytest.mark.parametrize("checkpoint", CHECKPOINTS.values(), ids=CHECKPOINTS)
@pytest.mark.parametrize("is_refused", [False, True])
def test_checkpointing_a_step_with_dropout_and_a_computed_weight(checkpoint, is_refused):
    xs, init, w = wrt = randn(6, 4, 5), randn(4, 5), weight(5, 5)

    def step(x, h):
        h = torch.tanh(nn.functional.dropout(x + h @ (w @ w).tanh(), 0.3))
        return h - h.mean(0) if is_refused else h

    def run(xs):
        return cellfuse.scan(step, xs, init, strict=not is_refused)[0]

    found = []
    for call in (partial(checkpoint, run), run):
        torch.manual_seed(1)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", cellfuse.FallbackWarning)
            call(xs).square().sum().backward()
        found.append([tensor.grad for tensor in wrt])
        xs.grad = init.grad = w.grad = None
    assert_close(*found)


@pytest.mark.parametrize("checkpoint", CHECKPOINTS.values(), ids=CHECKPOINTS)
def test_checkpointing_the_first_calls_of_one_step(checkpoint):
    w, xs, init = weight(4, 4), randn(1, 3, 4), randn(3, 4)

    def step(x, h):
        return torch.tanh(x + h @ w)

    def run(xs):
        return cellfuse.scan(step, xs, init)[1].sin()  # whose backward needs the call recomputed

    (expected,) = torch.autograd.grad(step(xs[0], init).sin().sum(), w)
    for _ in range(2):
        w.grad = None
        with rows_of_kernels() as launches:
            checkpoint(run, xs).sum().backward()
        assert_close(w.grad, expected)
        assert launches


def test_checkpointing_inside_a_step():
    xs, init, w = wrt = randn(6, 4, 5), randn(4, 5), weight(5, 5)

    def step(x, h):
        return CHECKPOINTS["not reentrant"](lambda h: torch.tanh(x + h @ w), h)

    for _ in range(2):
        assert_matches(lambda: cellfuse.scan(step, xs, init, strict=True), lambda: loop(step, xs, init), wrt)


@either_kind
@pytest.mark.parametrize(
    "hooks",
    [
        save_on_cpu,
        partial(saved_tensors_hooks, lambda t: t.detach().numpy().copy(), torch.from_numpy),
        partial(saved_tensors_hooks, lambda t: torch.stack([t, t], -1).detach(), lambda t: t[..., 1]),
    ],
    ids=["save_on_cpu", "through numpy", "other strides"],
)
def test_saved_tensor_hooks(kind, hooks):
    def run(model, x):
        with hooks():
            return model(x)

    assert_alike(run, *twins(kind))


@either_kind
def test_a_hook_that_unpacks_too_little_raises(kind):
    with saved_tensors_hooks(torch.Tensor.detach, lambda t: t[:-1] if t.numel() > 100 else t):
        y = kind()(randn(6, 4, 3))
    with pytest.raises(RuntimeError, match="cellfuse expected"):
        y.sum().backward()


@either_kind
def test_inference_mode_before_and_after_training(kind):
    ours, theirs = twins(kind)
    for _ in range(2):
        with torch.inference_mode():
            x = torch.randn(6, 4, 3, dtype=torch.float64)
            assert_close([ours(x), copy.deepcopy(ours)(x)], [theirs(x)] * 2)
        assert_alike(lambda model, x: model(x), ours, theirs)


@either_kind
def test_built_and_run_on_meta_and_then_filled(kind):
    theirs = kind(is_fused=False)
    with torch.device("meta"):
        ours = kind()
        y = ours(torch.empty(6, 4, 3, dtype=torch.float64))
        y.sum().backward()
    assert y.is_meta and y.shape == (6, 4, 5)
    ours.to_empty(device="cpu").load_state_dict(theirs.state_dict())
    assert_alike(lambda model, x: model(x), ours, theirs)


@either_kind
def test_the_default_device_does_not_matter(kind):
    def run(model, x):
        with torch.device("meta"):
            return model(x)

    assert_alike(run, *twins(kind))


@either_kind
@pytest.mark.parametrize(
    "change",
    [
        partial(prune.l1_unstructured, amount=0.5),
        parametrizations.weight_norm,
        partial(parametrizations.orthogonal, orthogonal_map="householder", use_trivialization=False),
        lambda module, name: parametrizations.spectral_norm(module, name).eval(),
    ],
    ids=["pruned", "weight norm", "orthogonal", "spectral norm in eval"],
)
def test_parametrisations(kind, change):
    models = twins(kind)
    for model in models:
        torch.manual_seed(1)
        change(model.core, kind.RECURRENT)

    def run(model, x):
        for parameter in model.parameters():
            parameter.data.mul_(1.1)
        return model(x)

    assert_alike(run, *models)


@either_kind
def test_hooks_that_change_inputs_outputs_and_gradients(kind):
    def halve(module, args, y):
        return (y[0] / 2, y[1]) if isinstance(y, tuple) else y / 2

    models = twins(kind)
    assert_alike(lambda model, x: model(x), *models)
    for model in models:
        model.core.register_forward_pre_hook(lambda module, args: (args[0].sin(), *args[1:]))
        model.core.register_forward_hook(halve)
        model.register_full_backward_hook(lambda module, inputs, outputs: (inputs[0] * 3,))
        getattr(model.core, kind.RECURRENT).register_hook(torch.neg)
    assert_alike(lambda model, x: model(x), *models)


@either_kind
def test_safetensors_and_changes_of_dtype(kind, tmp_path):
    ours, theirs, x = kind(), kind(is_fused=False), randn(6, 4, 3)
    ours(x)
    safetensors.torch.save_model(ours, str(tmp_path / "ours"))
    safetensors.torch.load_model(theirs, tmp_path / "ours")
    ours.load_state_dict(safetensors.torch.load_file(tmp_path / "ours"), assign=True)
    for dtype in (torch.float64, torch.float32, torch.float64):
        actual, expected = (model.to(dtype)(x.to(dtype)) for model in (ours, theirs))
        assert_close((actual, gradients(actual, ours)), (expected, gradients(expected, theirs)))
