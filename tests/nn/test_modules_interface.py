"""The six stock classes look like torch's from outside: parameters, copies, `skip_input`, single steps."""

import copy
import pickle

import pytest
import torch
from oracle import (
    assert_close,
    assert_matches,
    check_module,
    named_leaves,
    padded_with,
    randn,
    random_state,
    run_torch,
    stock,
)
from torch import nn

import cellfuse

GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
CELLS = ("LSTMCell", "GRUCell", "RNNCell")


@pytest.mark.parametrize(
    ("kind", "args", "settings"),
    [
        ("LSTM", (), {}),
        ("LSTM", (2, False, True, 0.5, True, 2), {}),
        ("LSTM", (), {"num_layers": 3, "proj_size": 4, "dtype": torch.float64}),
        ("GRU", (2,), {"bidirectional": True}),
        ("GRU", (), {"bias": False}),
        ("RNN", (2, "relu"), {"batch_first": True}),
        ("LSTMCell", (), {}),
        ("GRUCell", (False,), {}),
        ("RNNCell", (True, "relu"), {}),
    ],
    ids=str,
)
def test_construction_equals_torchs(kind, args, settings):
    torch.manual_seed(1)
    ours = getattr(cellfuse, kind)(3, 5, *args, **settings)
    torch.manual_seed(1)
    theirs = getattr(nn, kind)(3, 5, *args, **settings)
    assert isinstance(ours, type(theirs))
    assert list(ours.state_dict()) == list(theirs.state_dict())
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    assert ours.extra_repr() == theirs.extra_repr()


def test_loading_a_state_dict_and_changing_dtype_after_a_call():
    module, theirs = stock("LSTM", dtype=torch.float32), nn.LSTM(3, 5, dtype=torch.float64)
    check_module(module, randn(6, 4, 3, dtype=torch.float32))
    module.double().load_state_dict(theirs.state_dict())
    module.flatten_parameters()
    x = randn(6, 4, 3)
    assert_close(module(x), theirs(x))


@pytest.mark.parametrize("kind", [*GATES, *CELLS])
def test_arguments_by_torchs_names(kind):
    module, x = stock(kind), randn(3) if kind in CELLS else randn(6, 3)
    state = random_state(module)
    assert_close(module(input=x, hx=state), run_torch(module, x, state))


def test_the_torch_backend_gives_the_same_answer():
    module = cellfuse.LSTM(3, 5, 2, bidirectional=True, dtype=torch.float64, backend="torch")
    check_module(module, randn(6, 4, 3), random_state(module, 4), lengths=[2, 6, 0, 4])


@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))],
    ids=["deepcopy", "pickle"],
)
@pytest.mark.parametrize("kind", ["LSTM", "GRUCell"])
def test_a_copy_made_after_a_call_works_on_its_own_weights(kind, duplicate):
    module, x = stock(kind), randn(4, 3)
    before = module(x)
    twin = duplicate(module)
    for parameter in module.parameters():
        parameter.data.zero_()
    assert type(twin) is type(module)
    assert_close(check_module(twin, x), before)


def test_a_pickle_holds_only_weights_and_settings():
    module = stock("LSTM", recompute=True)
    fresh = pickle.dumps(module)
    y, _ = module(randn(90, 7, 3))
    assert y.requires_grad
    assert len(pickle.dumps(module)) < len(fresh) + 100  # storages are named by address, of varying length


@pytest.mark.parametrize("kind", CELLS)
@pytest.mark.parametrize("batch", [(), (1,), (7,), (67,), (0,)], ids=str)
def test_cells_match_torch(kind, batch):
    cell, x = stock(kind), randn(*batch, 3)
    check_module(cell, x)
    check_module(cell, x, random_state(cell, *batch))


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("LSTMCell", {"dtype": torch.float32}),
        ("GRUCell", {"bias": False, "dtype": torch.float32}),
        ("RNNCell", {"nonlinearity": "relu", "dtype": torch.float64}),
    ],
    ids=CELLS,
)
def test_cells_called_in_a_python_loop(kind, settings):
    cell, xs = stock(kind, 19, 33, **settings), randn(5, 7, 19, dtype=settings["dtype"])

    def unrolled(step):
        states = [None]
        for x in xs:
            states.append(step(x, states[-1]))
        return states

    assert_matches(lambda: unrolled(cell), lambda: unrolled(lambda *args: run_torch(cell, *args)), (xs, cell))


@pytest.mark.parametrize("kind", CELLS)
def test_cells_pass_gradcheck(kind):
    cell, x = stock(kind), randn(2, 3)
    state = random_state(cell, 2)
    assert torch.autograd.gradcheck(lambda *_: cell(x, state), tuple(named_leaves((x, state, cell)).values()))


@pytest.mark.parametrize("per_gate", [False, True], ids=["shared input", "a slice per gate"])
@pytest.mark.parametrize("kind", GATES)
def test_skip_input(kind, per_gate):
    size = 5 * GATES[kind] if per_gate else 5
    module = stock(kind, size, 5, num_layers=2, bidirectional=True, skip_input=True)
    removed = {"weight_ih_l0", "bias_ih_l0", "weight_ih_l0_reverse", "bias_ih_l0_reverse"}
    stock_keys = getattr(nn, kind)(size, 5, num_layers=2, bidirectional=True).state_dict()
    assert list(module.state_dict()) == [key for key in stock_keys if key not in removed]
    x, lengths = randn(6, 4, size), [2, 6, 0, 4]
    check_module(module, x)
    check_module(module, padded_with(torch.nan, x, lengths), random_state(module, 4), lengths=lengths)
    check_module(copy.deepcopy(module), x[:, 0])


def test_skip_input_without_bias_and_with_a_projection():
    module = stock("LSTM", 20, 5, bias=False, proj_size=2, skip_input=True)
    assert list(module.state_dict()) == ["weight_hh_l0", "weight_hr_l0"]
    packed = nn.utils.rnn.PackedSequence(randn(6, 20), torch.tensor([2, 2, 1, 1]))
    check_module(module, packed)


@pytest.mark.parametrize("per_gate", [False, True], ids=["shared input", "a slice per gate"])
@pytest.mark.parametrize("kind", GATES)
def test_skip_input_on_cells(kind, per_gate):
    size = 5 * GATES[kind] if per_gate else 5
    cell = stock(f"{kind}Cell", size, 5, skip_input=True)
    assert list(cell.state_dict()) == ["weight_hh", "bias_hh"]
    check_module(cell, randn(4, size), random_state(cell, 4))


@pytest.mark.parametrize("kind", [*GATES, *CELLS])
def test_skip_input_refuses_other_sizes(kind):
    with pytest.raises(ValueError, match="skip_input"):
        stock(kind, 10, 5, skip_input=True)


@pytest.mark.parametrize("kind", ["LSTMCell", "GRUCell", "RNNCell"])
@pytest.mark.parametrize(("rows", "is_fused"), [(2, False), (160, True), (1024, True)])
def test_only_a_large_step_runs_as_a_kernel(monkeypatch, kind, rows, is_fused):
    monkeypatch.undo()  # the thresholds that users get
    cell = stock(kind, 128, 96)
    with cellfuse.track_memory() as usage:
        check_module(cell, randn(2 * rows if kind == "RNNCell" else rows, 128))  # it needs twice the work
    assert bool(usage.buffers) == is_fused


def test_a_frozen_cell_of_medium_size_lets_its_input_be_edited(monkeypatch):
    monkeypatch.undo()
    cell, x, h = stock("GRUCell", 128, 96).requires_grad_(False), randn(50, 128).detach(), randn(50, 96)
    (expected,) = torch.autograd.grad(run_torch(cell, x, h).sum(), h)
    y = cell(x, h)
    x.zero_()
    assert_close(torch.autograd.grad(y.sum(), h)[0], expected)
