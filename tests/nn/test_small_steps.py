"""A small step of a Cell class goes straight to torch's operator, and must do what torch's class does."""

import re
from unittest import mock

import pytest
import torch
from oracle import gradients
from torch import nn
from torch.nn.utils import parametrizations, prune

import cellfuse
from cellfuse.cpu.backend import CpuBackend

KINDS = [
    ("LSTMCell", {}),
    ("GRUCell", {"bias": False}),
    ("RNNCell", {}),
    ("RNNCell", {"nonlinearity": "relu"}),
]


@pytest.fixture(autouse=True)
def fuse_every_step():
    """In place of the fixture of that name, so that these tests have the thresholds that users get."""


@pytest.fixture(params=KINDS, ids=str)
def cells(request):
    kind, settings = request.param
    ours, theirs = (getattr(library, kind)(3, 5, **settings) for library in (cellfuse, nn))
    theirs.load_state_dict(ours.state_dict())
    return ours, theirs


def state_for(cell, *shape):
    return (torch.randn(shape), torch.randn(shape)) if isinstance(cell, nn.LSTMCell) else torch.randn(shape)


@pytest.mark.parametrize("rows", [(), (0,), (4,)])
@pytest.mark.parametrize("has_state", [False, True])
def test_results_and_gradients_are_torchs(cells, rows, has_state):
    (ours, theirs), x = cells, torch.randn(*rows, 3)
    state = state_for(ours, *rows, 5) if has_state else None
    with mock.patch.object(type(theirs), "forward", None):
        result = ours(x, state)
    expected = theirs(x, state)
    assert type(result) is type(expected)
    torch.testing.assert_close(result, expected, rtol=0, atol=0)
    torch.testing.assert_close(gradients(result, ours), gradients(expected, theirs), rtol=0, atol=0)


CHANGES = {
    "pruned": lambda cell: prune.l1_unstructured(cell, "weight_hh", 0.5),
    "parametrised": lambda cell: parametrizations.weight_norm(cell, "weight_ih"),
    "shadowed": lambda cell: vars(cell).update(weight_hh=cell.weight_hh.detach() * 2),
}


@pytest.mark.parametrize("change", CHANGES)
def test_weights_are_found_where_torch_finds_them(cells, change):
    x, state = torch.randn(4, 3), state_for(cells[0], 4, 5)
    for cell in cells:
        CHANGES[change](cell)
    torch.testing.assert_close(*(cell(x, state) for cell in cells), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("x", "state"), [((2, 4, 3), (4, 5)), ((4, 3), (1, 4, 5)), ((4, 2), (4, 5)), ((4, 3), (2, 5))]
)
def test_errors_are_torchs(cells, x, state):
    (ours, theirs), arguments = cells, (torch.randn(x), state_for(cells[0], *state))
    with pytest.raises((ValueError, RuntimeError)) as expected:
        theirs(*arguments)
    with pytest.raises(expected.type, match=re.escape(str(expected.value))):
        ours(*arguments)


@pytest.mark.parametrize(
    ("rows", "needs", "has_kernel"),
    [(1, "nothing", True), (1, "weights", False), (4, "weights", True), (4, "input", False)],
)
def test_what_needs_a_gradient_decides_whether_a_kernel_pays(rows, needs, has_kernel):
    ours, theirs = cellfuse.LSTMCell(512, 512).requires_grad_(needs == "weights"), nn.LSTMCell(512, 512)
    theirs.load_state_dict(ours.state_dict())
    x = torch.randn(rows, 512, requires_grad=needs == "input")
    with mock.patch.object(CpuBackend, "prepare", autospec=True, side_effect=CpuBackend.prepare) as prepare:
        torch.testing.assert_close(ours(x), theirs(x))
    assert prepare.called == has_kernel


@pytest.mark.parametrize(
    ("kind", "rows", "has_kernel"), [("GRUCell", 12, True), ("RNNCell", 36, False), ("RNNCell", 72, True)]
)
def test_a_cell_without_gates_needs_twice_the_work(kind, rows, has_kernel):
    ours, theirs = (getattr(library, kind)(256, 256) for library in (cellfuse, nn))
    theirs.load_state_dict(ours.state_dict())
    x = torch.randn(rows, 256)
    with mock.patch.object(CpuBackend, "prepare", autospec=True, side_effect=CpuBackend.prepare) as prepare:
        torch.testing.assert_close(ours(x), theirs(x))
    assert prepare.called == has_kernel


@pytest.mark.parametrize("kind", ["LSTMCell", "GRUCell", "RNNCell"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_large_step_has_torchs_dtype_under_autocast(kind, dtype):
    ours, theirs = (getattr(library, kind)(64, 64) for library in (cellfuse, nn))
    theirs.load_state_dict(ours.state_dict())
    x, h = torch.randn(2, 2000 if kind == "RNNCell" else 1000, 64)
    state = (h.to(dtype), (100 * h).to(dtype)) if kind == "LSTMCell" else h.to(dtype)
    spy = mock.patch.object(CpuBackend, "prepare", autospec=True, side_effect=CpuBackend.prepare)
    with torch.autocast("cpu", torch.bfloat16), spy as prepare:
        result, expected = ours(x, state), theirs(x, state)
    assert prepare.called
    torch.testing.assert_close(result, expected, rtol=0.05, atol=0.05)
