"""A repeated call notices every change, and passes that run side by side give torch's results."""

import copy
import gc
import pickle
import weakref
from unittest import mock

import pytest
import torch
from oracle import (
    ALGORITHMS,
    assert_close,
    assert_matches,
    check_module,
    gradients,
    machine,
    randn,
    random_lengths,
    random_state,
    run_torch,
    stock,
)
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.nn.utils import parametrize, prune
from torch.nn.utils.rnn import pack_padded_sequence

import cellfuse
from cellfuse.compat import likeness
from cellfuse.cpu.launch import binding, driver, prepared
from cellfuse.cpu.llvm import threads as team

needs_threads = pytest.mark.skipif(team.runtime() is None, reason="needs OpenMP")


def cores(count):
    return mock.patch.object(team, "cores", return_value=count)


@pytest.fixture
def used():
    """A module and an input that have been through enough calls of each kind for all to be cached."""
    module, x = stock("LSTM", num_layers=2), randn(6, 4, 3)
    prepared.prepare.cache_clear()
    for _ in range(2):
        check_module(module, x)
        with torch.no_grad():
            module(x)
    return module, x


@pytest.fixture
def launches():
    with mock.patch.object(
        driver.Launches, "launch", autospec=True, side_effect=driver.Launches.launch
    ) as go:
        yield go


@pytest.fixture
def short_launches(monkeypatch):
    monkeypatch.setattr(driver, "_CHUNK_WORK", 1)
    prepared.prepare.cache_clear()
    yield
    prepared.prepare.cache_clear()


# Repeated calls


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


def replace_data(module, make):
    module.weight_hh_l1.data = make(module.weight_hh_l1.data)


CHANGES = {
    "edited": lambda m: m.weight_hh_l1.data.mul_(2),
    "replaced": lambda m: setattr(m, "weight_hh_l1", nn.Parameter(m.weight_hh_l1.detach() * 2)),
    "transposed": lambda m: replace_data(m, lambda w: w.t().contiguous().t()),
    "negative bit": lambda m: setattr(m, "bias_hh_l1", nn.Parameter(torch._neg_view(m.bias_hh_l1.detach()))),
    "pruned": lambda m: prune.l1_unstructured(m, "weight_hh_l1", 0.5),
    "parametrised": lambda m: parametrize.register_parametrization(m, "weight_hh_l1", Doubled()),
    "shadowed": lambda m: vars(m).update(weight_hh_l1=m.weight_hh_l1.detach() * 2),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_weight_is_noticed(used, change):
    (module, x), twin = used, nn.LSTM(3, 5, 2).double()
    CHANGES[change](module)
    twin.load_state_dict({name: getattr(module, name) for name in twin.state_dict()})
    assert_matches(lambda: module(x), lambda: twin(x), x)


@pytest.mark.parametrize(("name", "value"), [("batch_first", True), ("num_layers", 1), ("bias", False)])
def test_a_changed_attribute_is_noticed(used, name, value):
    (module, x), twin = used, nn.LSTM(3, 5, **{"num_layers": 2, name: value}).double()
    setattr(module, name, value)
    twin.load_state_dict(module.state_dict(), strict=False)
    assert_matches(lambda: module(x), lambda: twin(x), x)


FAULTS = {
    "shape": (lambda m: replace_data(m, torch.t), "weight_hh_l1 must be a tensor of shape"),
    "none": (lambda m: setattr(m, "weight_hh_l1", None), "weight_hh_l1 must be a tensor of shape"),
    "dtype": (lambda m: replace_data(m, torch.Tensor.float), "one dtype"),
    "freed": (lambda m: m.weight_hh_l1.untyped_storage().resize_(0), "freed"),
    "size": (lambda m: setattr(m, "hidden_size", 6), "must be a tensor of shape"),
    "option": (lambda m: setattr(m, "recompute", 0), "recompute must be"),
}


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_reported_as_on_a_first_call(used, fault, grad):
    (module, x), (spoil, message) = used, FAULTS[fault]
    spoil(module)
    with torch.set_grad_enabled(grad), pytest.raises((RuntimeError, ValueError), match=message):
        module(x)


def test_tensors_like_earlier_ones_are_not_checked_again(used):
    module, x = used[0], randn(6, 4, 3)
    with mock.patch.object(binding, "bind", None if likeness._is_reliable() else binding.bind):
        check_module(module, x)


def test_a_torch_without_a_guard_for_tensors_checks_every_call(monkeypatch):
    monkeypatch.setattr(likeness, "_Guards", None)
    monkeypatch.setattr(likeness, "_is_reliable", likeness._is_reliable.__wrapped__)
    prepared.prepare.cache_clear()
    module, x = stock("GRU"), randn(6, 4, 3)
    with torch.no_grad(), mock.patch.object(binding, "bind", wraps=binding.bind) as bind:
        for _ in range(3):
            assert_close(module(x), run_torch(module, x))
    prepared.prepare.cache_clear()
    assert bind.call_count == 3


def test_a_freed_input_is_noticed_at_any_offset(used):
    module, x = used[0], randn(60, 4, 3).detach()[-6:]
    with torch.no_grad():
        for _ in range(2):
            module(x)
        x.untyped_storage().resize_(0)
        with pytest.raises(RuntimeError, match="freed"):
            module(x)


def test_packed_calls_of_one_size_may_differ_in_their_tokens():
    module, x = stock("LSTM"), randn(6, 4, 3).detach()
    for lengths in [[6, 5, 2, 1]] * 3 + [[6, 4, 3, 1], [6, 6, 6, 1]]:
        sequence = pack_padded_sequence(x, lengths)
        assert_matches(lambda s=sequence: module(s), lambda s=sequence: run_torch(module, s), module)


def test_strides_state_and_frozen_tensors_may_differ_from_call_to_call(used):
    module, x = used
    state = random_state(module, 4)
    check_module(module, x, state)
    check_module(module, randn(4, 6, 6).transpose(0, 1)[..., ::2], tuple(s.mT.contiguous().mT for s in state))
    for frozen in (module.weight_ih_l0, module.bias_hh_l1):
        frozen.requires_grad_(False)
        assert_matches(lambda: module(x), lambda: run_torch(module, x), x)


@pytest.mark.parametrize("layer", [0, 1, 2])
def test_a_gradient_for_one_layers_final_state(layer):
    module, x = stock("LSTM", num_layers=3), randn(6, 4, 3)
    state = random_state(module, 4)
    assert_matches(
        lambda: module(x, state)[1][1][layer], lambda: run_torch(module, x, state)[1][1][layer], (x, state)
    )


def test_the_machine_and_the_mode_are_read_on_every_call():
    module, x = stock("LSTM", 3, 64, algorithm="persistent", dtype=torch.float32), torch.randn(6, 4, 3)
    for threads, lanes in [(1, 8), (2, 8), (2, 4)] if team.runtime() else ():
        with machine(threads, lanes), torch.no_grad():
            report = cellfuse.explain(module, x)
        assert f"of {threads} thread(s)" in report and f"vectors of {lanes} " in report
    assert module(x)[0].dtype is torch.float32
    with torch.autocast("cpu"):
        assert module(x)[0].dtype is torch.bfloat16


def test_nothing_is_kept_in_the_module_or_of_it():
    module, x = stock("LSTM", num_layers=2), randn(6, 4, 3)
    before = len(pickle.dumps(module)), set(vars(module))
    gradients(module(x), module)
    assert (len(pickle.dumps(module)), set(vars(copy.deepcopy(module)))) == before
    references = [weakref.ref(item) for item in (module, module.weight_hh_l0, x)]
    del module, x
    gc.collect()
    assert not any(reference() is not None for reference in references)


def test_a_small_stack_is_one_launch_each_way(used, launches):
    module, x = used
    module(x)[0].sum().backward()
    assert launches.call_count == 2
    stream = cellfuse.Stream(module)
    stream(x)
    launches.reset_mock()
    stream(x)
    assert launches.call_count == 1


@pytest.mark.parametrize("bidirectional", [False, True])
def test_a_large_stack_frees_what_each_layer_saved_in_turn(bidirectional):
    module, x, live = stock("LSTM", num_layers=3, bidirectional=bidirectional), randn(150, 16, 3), []
    state = random_state(module, 16)
    check_module(module, x, state)
    with cellfuse.track_memory() as usage:
        y = module(x, state)[0]
        whole = usage.current["cpu"]
        module.weight_hh_l1.register_hook(lambda _: live.append(usage.current["cpu"]))
        y.sum().backward()
    assert live[0] < 0.7 * whole


# Side by side


def packed(x):
    lengths = random_lengths(*x.shape[:2], shortest=1)
    return pack_padded_sequence(x.detach(), lengths, enforce_sorted=False)


@needs_threads
@pytest.mark.parametrize(("threads", "granted"), [(2, 2), (4, 4), (5, 5), (4, 3), (2, 1)])
def test_directions_side_by_side(threads, granted):
    module, x = stock("LSTM", 3, 37, 2, bidirectional=True), randn(40, 6, 3)
    state, reset = random_state(module, 6), torch.rand(40, 6) < 0.1
    with machine(threads), cores(granted):
        assert cellfuse.explain(module, x).count("side by side") == 4
        for sequence in ({}, {"lengths": random_lengths(40, 6)}, {"reset": reset}):
            result = check_module(module, x, state, **sequence)
            with torch.no_grad():
                assert_close(module(x, state, **sequence), result)
        first, second = (gradients(module(x), (x, module)) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@needs_threads
@pytest.mark.parametrize("threads", [2, 4])
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_forced_algorithm_holds_for_both_directions(algorithm, threads):
    module, x = stock("LSTM", 3, 64, bidirectional=True, algorithm=algorithm), randn(12, 2, 3)
    with machine(threads):
        report = cellfuse.explain(module, x)
        check_module(module, x)
    assert report.count(f"{algorithm}: forced") == 2
    assert ("of 1 thread(s)" in report) == (algorithm == "small_h")


def check_wavefront(module, x, **sequence):
    state = random_state(module, x.batch_sizes[0] if isinstance(x, tuple) else x.shape[1])
    with torch.no_grad():
        assert cellfuse.explain(module, x, state, **sequence).count("wavefront") == module.num_layers
        result = module(x, state, **sequence)
        torch.testing.assert_close(module(x, state, **sequence), result, rtol=0, atol=0)
        with machine(threads=1):
            assert_close(result, run_torch(module, x, state, **sequence))


@needs_threads
@pytest.mark.parametrize(
    ("layers", "threads", "granted"), [(2, 2, 2), (3, 2, 2), (4, 3, 3), (3, 4, 4), (4, 4, 3), (2, 2, 1)]
)
def test_layers_as_a_wavefront(layers, threads, granted):
    module, x = stock("LSTM", 37, 37, layers), randn(301, 1, 37)
    with machine(threads), cores(granted):
        check_wavefront(module, x)
        check_wavefront(module, x, lengths=[250])


@needs_threads
def test_a_wavefront_on_packed_input_with_several_threads_for_each_layer():
    module = stock("LSTM", 37, 37, 3, algorithm="small_h")
    with machine(threads=6):
        check_wavefront(module, packed(randn(301, 2, 37)))


@needs_threads
def test_long_calls_side_by_side_return_to_python(short_launches, launches):
    with machine(threads=2):
        check_module(stock("LSTM", 3, 37, bidirectional=True), randn(200, 6, 3))
        assert launches.call_count > 4
        launches.reset_mock()
        check_wavefront(stock("LSTM", 37, 37, 2), randn(301, 1, 37))
        assert launches.call_count > 3 * 4


@pytest.mark.parametrize("rows", [16, 160])
@pytest.mark.parametrize("dropped", ["bias_ih", "bias_hh"])
def test_a_large_cell_with_one_bias(monkeypatch, dropped, rows):
    monkeypatch.undo()  # the thresholds that users get
    ours, theirs, x = cellfuse.GRUCell(128, 128), nn.GRUCell(128, 128), torch.randn(rows, 128)
    theirs.load_state_dict(ours.state_dict())
    for cell in (ours, theirs):
        setattr(cell, dropped, None)
    torch.testing.assert_close(ours(x), theirs(x))
    torch.testing.assert_close(torch.compile(ours, backend="eager", fullgraph=True)(x), theirs(x))


def test_a_large_cell_whose_weights_were_cut_down():
    ours, theirs = cellfuse.GRUCell(256, 256), nn.GRUCell(256, 8)
    for name, weight in theirs.named_parameters():
        setattr(ours, name, weight)
    x, h = torch.randn(64, 256), torch.randn(64, 8)
    torch.testing.assert_close(ours(x, h), theirs(x, h))


def test_real_tensors_under_a_fake_mode():
    module, x = cellfuse.GRU(3, 5), torch.randn(6, 4, 3)
    module(x)
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert module(x)[0].shape == (6, 4, 5)


def test_a_stream_refuses_a_fake_mode():
    module, x = stock("GRU", 3, 5), randn(6, 4, 3)
    stream = cellfuse.Stream(module)
    first = stream(x[:3])
    second = x[3:]
    with FakeTensorMode(allow_non_fake_inputs=True), pytest.raises(RuntimeError, match="FakeTensor"):
        stream(second)
    torch.testing.assert_close(torch.cat([first, stream(second)]), module(x)[0])


def test_a_cotangent_of_zeros_without_memory():
    module = stock("GRU", 3, 5)
    y, h = module(randn(6, 4, 3))
    expected = torch.autograd.grad(h.sum(), module.weight_hh_l0, retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(y.sgn().sum() + h.sum(), module.weight_hh_l0), expected)
