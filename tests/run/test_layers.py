"""Custom cells and stock modules take one route, so each gets what the other has."""

import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from oracle import (
    assert_close,
    assert_matches,
    gradients,
    machine,
    padded_with,
    randn,
    random_lengths,
    run_torch,
    stock,
)
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

import cellfuse
from cellfuse.cpu.backend import CpuBackend
from cellfuse.cpu.llvm import threads
from cellfuse.device.timeline import Timeline
from cellfuse.run.tracer import Tracer
from cellfuse.stock.layers import StockLayers

I, H = 3, 16
needs_threads = pytest.mark.skipif(threads.runtime() is None, reason="needs OpenMP")


class UserLSTM(nn.LSTMCell):
    def forward(self, x, state, gain=1, offset=0):
        h, c = state
        z = F.linear(x * gain, self.weight_ih, self.bias_ih) + F.linear(h, self.weight_hh, self.bias_hh)
        i, f, g, o = (z + offset).chunk(4, 1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        return o.sigmoid() * c.tanh(), c


def recurrent(cell=UserLSTM, depth=1, **settings):
    return cellfuse.Recurrent(cell, I, H, depth, strict=True, **settings).double()


def as_torch(module, *arguments):
    """Torch's LSTM on the cells' own weights."""
    twin = nn.LSTM(I, H, module.num_layers, bidirectional=module.bidirectional).double()
    weights = dict(zip(dict(twin.named_parameters()), module.parameters(), strict=True))
    return torch.func.functional_call(twin, weights, arguments)


def plainly(module, *arguments, **keywords):
    twin = copy.copy(module)
    twin.backend = "torch"
    return twin(*arguments, **keywords)


@pytest.fixture
def networks():
    """The layers and directions of each network that is launched."""
    found, prepare = [], CpuBackend.prepare

    def noting(backend, network, *rest):
        found.append((network.depth, network.directions))
        return prepare(backend, network, *rest)

    with mock.patch.object(CpuBackend, "prepare", noting):
        yield found


@needs_threads
def test_the_directions_of_a_custom_cell_run_side_by_side(networks):
    module, x = recurrent(depth=2, bidirectional=True), randn(300, 1, I)
    state = randn(4, 1, H), randn(4, 1, H)
    assert_matches(
        lambda: module(x, state), lambda: as_torch(module, x, state), (x, state, module), threads=2
    )
    assert networks == [(1, 2)] * 2
    with machine(threads=2):
        assert cellfuse.explain(module, x).count("side by side with the other direction") == 4


@needs_threads
@torch.no_grad()
def test_the_layers_of_a_custom_cell_run_as_a_wavefront(networks):
    module, x = recurrent(depth=3), randn(3000, 1, I)
    with machine(threads=2):
        first = module(x)
        assert networks == [(3, 1)] and cellfuse.explain(module, x).count("as a wavefront") == 3
        with mock.patch.object(
            Tracer, "record", None
        ):  # a repeated call records nothing, and gives the same bits
            torch.testing.assert_close(module(x), first, rtol=0, atol=0)
    assert_close(first, as_torch(module, x))


@pytest.mark.parametrize("bidirectional", [False, True])
@pytest.mark.parametrize("is_training", [False, True])
def test_packed_input_of_a_custom_cell_is_never_padded(bidirectional, is_training, monkeypatch):
    module, x, lengths = (
        recurrent(depth=2, bidirectional=bidirectional),
        randn(9, 5, I),
        random_lengths(9, 5, 1),
    )

    def run(function):
        y, state = function(pack_padded_sequence(x, lengths, enforce_sorted=False))
        return y.data, state

    monkeypatch.delattr(Timeline, "pad")
    with torch.set_grad_enabled(is_training):
        assert_matches(lambda: run(module), lambda: run(lambda p: as_torch(module, p)), (x, module))


@pytest.mark.parametrize("form", ["padded", "packed alike", "packed in another order"])
def test_packed_input_with_resets_and_other_inputs(form):
    module, lengths = recurrent(depth=2, bidirectional=True), torch.tensor([4, 7, 4, 1])
    x, gain, offset, reset = randn(7, 4, I), randn(7, 4, 1), randn(4, 1), torch.rand(7, 4) < 0.3

    def run():
        packed, given = (
            pack_padded_sequence(x, lengths, enforce_sorted=False),
            padded_with(torch.nan, gain, lengths),
        )
        if form == "packed alike":
            given = PackedSequence(
                pack_padded_sequence(gain, lengths, enforce_sorted=False).data, *packed[1:]
            )
        elif form != "padded":
            order = packed.sorted_indices[[0, 2, 1, 3]]
            given = PackedSequence(*pack_padded_sequence(gain[:, order], lengths[order])[:2], order)
        y, state = module(packed, reset=reset, step_inputs={"gain": given}, row_inputs={"offset": offset})
        return pad_packed_sequence(y)[0], state

    keywords = {
        "lengths": lengths,
        "reset": reset,
        "step_inputs": {"gain": gain},
        "row_inputs": {"offset": offset},
    }
    assert_matches(run, lambda: plainly(module, x, **keywords), (x, offset, module))


class Accumulating(UserLSTM):
    """It needs torch before and after its loop."""

    def forward(self, x, state):
        h, c = super().forward(x.logcumsumexp(1), state)
        return h.cummax(1)[0], (h, c)


def test_packed_input_of_a_cell_with_ops_outside_its_loop(networks):
    module, x, lengths = recurrent(Accumulating, 2, bidirectional=True), randn(6, 3, I), [3, 6, 1]

    def run():
        y, state = module(pack_padded_sequence(x, lengths, enforce_sorted=False))
        return pad_packed_sequence(y)[0], state

    assert_matches(run, lambda: plainly(module, x, lengths=lengths), (x, module))
    assert networks == [(1, 1)] * 4


def test_second_derivatives_through_directions_that_share_a_network():
    module, x = recurrent(bidirectional=True), randn(4, 2, I)

    def first(run):
        return gradients(run(x), (x, module), create_graph=True)

    assert_matches(lambda: first(module), lambda: first(lambda x: as_torch(module, x)), (x, module))


def test_each_direction_draws_masks_of_its_own():
    class Dropping(nn.RNNCell):
        def forward(self, x, h):
            return F.dropout(torch.ones_like(h), 0.5) + 0 * h

    forward, backward = recurrent(Dropping, bidirectional=True)(randn(20, 4, I))[0].chunk(2, 2)
    assert 0.4 < (forward == backward).double().mean() < 0.6


@torch.no_grad()
def test_an_upper_layer_that_is_refused_sees_only_its_real_input(networks):
    class Noting(UserLSTM):
        def forward(self, x, state):
            if self.input_size == H:
                seen.append(x.clone())
            return super().forward(x, state)

    seen, module, x = [], recurrent(Noting, 2), randn(5, 2, I)
    module.strict = False
    with pytest.warns(cellfuse.FallbackWarning) as caught:
        result = module(x)
    found, seen = seen, []
    assert_close((result, found), (plainly(module, x), seen))
    assert networks == [(1, 1)] and len(caught) == 1


@pytest.mark.parametrize("kind", ["LSTM", "GRU", "LSTMCell", "RNNCell"])
@pytest.mark.parametrize("has_state", [False, True])
def test_a_usual_call_of_a_stock_module_takes_the_short_cut(kind, has_state, networks):
    module, x = (stock(kind), randn(4, 3)) if "Cell" in kind else (stock(kind, num_layers=2), randn(6, 4, 3))
    state = module(x) if "Cell" in kind else module(x)[1]
    networks.clear()
    with mock.patch.object(StockLayers, "__init__", None):
        module(x, state if has_state else None)
    assert networks == [(1 if "Cell" in kind else 2, 1)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_the_short_cut_serves_the_gpu_back_end_too(dtype):
    triton = pytest.importorskip("triton")
    device = "cpu" if triton.knobs.runtime.interpret else "cuda"
    module = stock("GRU", num_layers=2, dtype=dtype, backend="triton", device=device)
    x, state = (torch.randn(shape, dtype=dtype, device=device) for shape in [(2, 4, 3), (2, 4, 5)])
    with torch.no_grad():
        with mock.patch.object(StockLayers, "__init__", None):
            result = module(x, state)
        tolerance = 8 * torch.finfo(dtype).eps
        torch.testing.assert_close(result, run_torch(module, x, state), rtol=0, atol=tolerance)
        with pytest.raises(RuntimeError, match="Expected hidden"):
            module(x, state.reshape(2, 5, 4))
        module.weight_hh_l1.data = module.weight_hh_l1.data.t()
        with pytest.raises(RuntimeError, match="weight_hh_l1 must be a tensor of shape"):
            module(x, state)


@pytest.mark.parametrize(
    ("steps", "bidirectional", "expected"),
    [(6, True, [(1, 2)] * 3), (200, False, [(1, 1), (2, 1)]), (400, False, [(1, 1)] * 3)],
)
@pytest.mark.parametrize("has_state", [False, True])
def test_layers_that_do_not_join_take_the_short_cut_too(steps, bidirectional, expected, has_state, networks):
    twin, x = nn.LSTM(I, H, 3, bidirectional=bidirectional).double(), randn(steps, 4, I)
    module = cellfuse.LSTM(I, H, 3, bidirectional=bidirectional, strict=True).double()
    weights, passes = dict(module.named_parameters()), 3 + 3 * bidirectional
    state = (randn(passes, 4, H), randn(passes, 4, H)) if has_state else None
    with mock.patch.object(StockLayers, "__init__", None):
        assert_matches(
            lambda: module(x, state),
            lambda: torch.func.functional_call(twin, weights, (x, state)),
            (x, *(state or ()), module),
        )
    assert networks == expected
    with pytest.raises(RuntimeError, match="Expected hidden"):
        module(x, (randn(passes + 2, 4, H), randn(passes + 2, 4, H)))


def test_the_final_state_of_a_plain_pass_is_a_tensor_of_its_own():
    module, state = recurrent(nn.RNNCell, backend="torch"), torch.ones(1, 2, H, dtype=torch.float64)
    module(randn(0, 2, I), state)[1].detach_().zero_()
    y, h = module(randn(3, 2, I), state)
    h[:, 0] = 0
    (y.sum() + h.sum()).backward()
    assert state.all()


@torch.no_grad()
def test_a_hook_on_an_upper_layer_keeps_its_real_input():
    module, x, kept = recurrent(depth=2), randn(5, 2, I), {}
    module.cells[1].register_forward_pre_hook(lambda _, given: (kept.setdefault("x", given[0]), None)[1])
    module(x)
    assert_close(kept["x"], module.cells[0](x[0], (x.new_zeros(2, H),) * 2)[0])


@pytest.mark.filterwarnings("ignore::cellfuse.FallbackWarning")
@torch.no_grad()
def test_an_upper_layer_with_a_generator_of_its_own_draws_what_the_loop_draws():
    class Noisy(UserLSTM):
        def forward(self, x, state):
            noise = torch.rand(x.shape, generator=generator) if self.input_size == H else 0
            return super().forward(x + noise, state)

    module, x, generator = recurrent(Noisy, 2), randn(5, 2, I), torch.Generator().manual_seed(0)
    expected, module.strict = plainly(module, x), False
    generator.manual_seed(0)
    assert_close(module(x), expected)


@pytest.mark.filterwarnings("ignore::cellfuse.FallbackWarning")
@torch.no_grad()
def test_the_forward_direction_runs_before_a_plain_reverse_one_edits_the_input():
    class Editing(UserLSTM):
        def forward(self, x, state):
            return super().forward(x.relu_() * float(x.sum() > -1), state)

    module, x = recurrent(bidirectional=True), randn(5, 2, I)
    module.cells[1], module.strict = Editing(I, H).double(), False
    assert_close(module(x.clone()), plainly(module, x.clone()))


def test_a_seed_gives_packed_and_padded_input_the_same_dropout():
    module, x, lengths = recurrent(depth=2, dropout=0.5), randn(4, 3, I), [2, 4, 1]
    torch.manual_seed(0)
    expected = module(x, lengths=lengths)[0]
    torch.manual_seed(0)
    assert_close(
        pad_packed_sequence(module(pack_padded_sequence(x, lengths, enforce_sorted=False))[0])[0], expected
    )


def test_a_stream_of_a_cell_without_state():
    class Stateless(nn.Linear):
        def initial_state(self, rows, **_):
            return ()

        def forward(self, x, state):
            return super().forward(x), ()

    module, x = recurrent(Stateless), randn(4, 2, I)
    stream = cellfuse.Stream(module)
    assert_close(torch.cat([stream(x[:1]), stream(x[1:])]), F.linear(x, *module.parameters()))
