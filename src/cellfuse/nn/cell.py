"""`LSTMCell`, `GRUCell` and `RNNCell`. Pickles name these classes by this module, so they stay here."""

import math
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from cellfuse.compat.exporting import is_exporting, refuse_script
from cellfuse.compat.modes import autocast_dtype, is_functorch_active
from cellfuse.compat.modules import cell_weights
from cellfuse.compat.quantization import WarnsOfQuantization
from cellfuse.deploy import operators
from cellfuse.device.options import MODULE_OPTIONS, Options
from cellfuse.device.timeline import Timeline
from cellfuse.run import frozen
from cellfuse.stock import shortcut
from cellfuse.stock.layers import StockLayers, check_alike
from cellfuse.stock.spec import GATES, LayerSpec, StackSpec, check_skip_input, read_weights
from cellfuse.stock.steps import STEPS

# Python has to set a kernel up, and for one step that pays only with enough arithmetic (rows × weights);
# torch's own cell takes the rest. A call that cannot take the short cut needs more, and may have to pack.
MIN_USUAL_WORK = 2_000_000
MIN_TRAINING_WORK = 5_000_000
MIN_TRAINING_ROWS = 2  # for one row, the weights' gradients are only writes to memory
MIN_ROWS = 32
MIN_WORK = 15_000_000
_GATE_WORK = 128  # torch's pointwise ops take as long for a gate as this many weights do
_OPTIONS = Options()


class _FusedCell(nn.RNNCellBase):
    skip_input: bool = False  # on the class too, for cells that `convert` has adopted
    _frozen: dict[str, Any] | None = None
    _gates: int

    def __init__(self, *args: Any, skip_input: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.skip_input = bool(skip_input)
        if skip_input:
            check_skip_input(self._mode(), self.input_size, self.hidden_size)
            del self.weight_ih, self.bias_ih

    def _mode(self) -> str:
        if isinstance(self, nn.RNNCell):
            if self.nonlinearity not in ("tanh", "relu"):
                raise RuntimeError(f"Unknown nonlinearity: {self.nonlinearity}")
            return "RNN_" + self.nonlinearity.upper()
        return "LSTM" if isinstance(self, nn.LSTMCell) else "GRU"

    def extra_repr(self) -> str:
        return ", ".join(
            [super().extra_repr(), *["skip_input=True"] * self.skip_input, *frozen.describe(self)]
        )

    def _work(self, input: Tensor) -> int:
        size, hidden = self.input_size, self.hidden_size
        gate = _GATE_WORK + hidden + (0 if self.skip_input else size)
        work = size and input.numel() // size * self._gates * hidden * gate
        return work if self._gates > 1 else work // 2  # without gates, torch has fewer operators to call

    def _least_work(self, input: Tensor, hx: Any) -> float:
        """From which a kernel pays, with grad mode on."""
        weights = cell_weights(self)
        if weights is None or getattr(weights[1], "requires_grad", True):
            return MIN_TRAINING_WORK if input.numel() >= MIN_TRAINING_ROWS * self.input_size else math.inf
        for leaf in (input, *hx) if isinstance(hx, tuple) else (input, hx):
            if getattr(leaf, "requires_grad", False):
                return 2 * MIN_WORK  # with frozen weights, backward does half the work and has no short cut
        return MIN_USUAL_WORK

    def _pays(self, input: Tensor) -> bool:
        """On a GPU torch's cells are fused already."""
        is_large = input.numel() >= MIN_ROWS * self.input_size and self._work(input) >= MIN_WORK
        return is_large and input.is_cpu and self._is_as_declared()

    def _is_as_declared(self) -> bool:
        """Torch's cells also run with one bias of the two, and with weights of another `hidden_size`."""
        return self.skip_input or (
            (self.bias_ih is None) == (self.bias_hh is None)
            and self.weight_hh.size(0) == self._gates * self.hidden_size
        )

    def forward(self, input: Tensor, hx: Any = None) -> Any:
        is_narrow = self._frozen and self._frozen["precision"]  # only a kernel has that, whatever the work
        if is_compiling():
            if is_exporting() or not is_narrow:
                return self._trace(input, hx)
            from cellfuse.compat.untraced import call_untraced

            return call_untraced(_FusedCell.forward, self, input, hx)
        if self._frozen and torch.is_grad_enabled():
            with torch.no_grad():
                return _FusedCell.forward(self, input, hx)
        is_large = is_narrow or (
            (work := self._work(input)) >= MIN_USUAL_WORK
            and (not torch.is_grad_enabled() or work >= self._least_work(input, hx))
        )
        if not (is_large or self.skip_input):
            return self._in_torch(input, hx)
        is_usual = is_large and type(self) in _OWN_CLASSES and input.dim() == 2 and input.is_cpu
        if is_usual and shortcut.is_usual(input) and self._is_as_declared():
            settings, timeline = (
                (1, False, *self._spec(), *_OPTIONS[: len(MODULE_OPTIONS)]),
                Timeline(1, input.shape[0]),
            )
            if usual := shortcut.run(self, settings, input.unsqueeze(0), hx, timeline):
                return _as_given(input, usual[1:])
        pays = self._is_as_declared() if is_narrow else is_large and self._pays(input)
        if not (pays or self.skip_input):
            return self._in_torch(input, hx)
        spec = self._spec()
        x, state = self._check(spec, input, hx)
        weights = read_weights(self, spec, "")
        check_alike(x, [*state, *weights.values()])
        if pays or x.is_cuda:
            layers = StockLayers(
                StackSpec(spec, 1, 1, frozen.for_module(self, _OPTIONS)),
                [weights],
                Timeline(1, len(x)),
                state,
                is_stacked=False,
            )
            # Under autocast on a CPU, torch's gated cells keep the wider dtype of their state.
            narrow = autocast_dtype(x) if x.is_cpu and self._gates > 1 else None
            layers.narrows_state = not narrow
            if results := layers.try_compiled(x[None], is_covered=True):
                dtype = narrow and torch.promote_types(narrow, state[-1].dtype)
                return _as_given(input, [leaf.to(dtype) for leaf in results[1]] if dtype else results[1])
        return _as_given(input, STEPS[spec.mode](x, tuple(state), weights))

    def _in_torch(self, input: Tensor, hx: Any) -> Any:
        """Torch's own operator. Finding the weights directly wins back the time that `forward` has spent."""
        kind = type(self)
        if kind not in _OWN_CLASSES or not (weights := cell_weights(self)):
            return super().forward(input, hx)
        operator, rank = _OPERATORS.get(self.nonlinearity if kind is RNNCell else kind), input.dim()
        if operator is None or rank not in (1, 2):
            return super().forward(input, hx)
        x = input if rank == 2 else input.unsqueeze(0)
        if hx is None:
            zeros = torch.zeros(x.size(0), self.hidden_size, dtype=x.dtype, device=x.device)
            hx = (zeros, zeros) if kind is LSTMCell else zeros
        elif kind is LSTMCell:
            if type(hx) is not tuple or len(hx) != 2 or not hx[0].dim() == hx[1].dim() == rank:
                return super().forward(input, hx)
            hx = hx if rank == 2 else (hx[0].unsqueeze(0), hx[1].unsqueeze(0))
        elif hx.dim() != rank:
            return super().forward(input, hx)
        elif rank == 1:
            hx = hx.unsqueeze(0)
        new = operator(x, hx, *weights)
        if rank == 2:
            return new
        return (new[0].squeeze(0), new[1].squeeze(0)) if kind is LSTMCell else new.squeeze(0)

    def __prepare_scriptable__(self) -> NoReturn:
        remedy = "Use torch.jit.trace." if self.skip_input else "Call cellfuse.revert(model) first."
        refuse_script(type(self).__name__, remedy)

    def _spec(self) -> LayerSpec:
        has_bias = self.bias_hh is not None
        return LayerSpec(self._mode(), self.input_size, self.hidden_size, 0, has_bias, self.skip_input)

    def _trace(self, input: Tensor, hx: Any) -> Any:
        """For `torch.compile` and `torch.export`: our operator where it pays, else the equations."""
        spec = self._spec()
        x, state = self._check(spec, input, hx)
        found = {name: getattr(self, name, None) for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")}
        weights = {name: weight for name, weight in found.items() if weight is not None}
        check_alike(x, [*state, *weights.values()])
        keeps_dtype = self._gates > 1 and torch.is_autocast_enabled("cpu")  # which the operator would not
        if is_exporting() or is_functorch_active() or keeps_dtype or not self._pays(x):
            return _as_given(input, STEPS[spec.mode](x, tuple(state), weights))
        stack, state = StackSpec(spec, 1, 1, _OPTIONS), [leaf[None] for leaf in state]
        _, *finals = operators.run(stack, x[None], state, list(weights.values()))
        return _as_given(input, [leaf[0] for leaf in finals])

    def _check(self, spec: LayerSpec, input: Tensor, hx: Any) -> tuple[Tensor, list[Tensor]]:
        """The input and the state, batched. The messages are torch's, which programs match."""
        is_pair, name = spec.mode == "LSTM", spec.mode.partition("_")[0] + "Cell"
        state = [] if hx is None else list(hx) if is_pair else [hx]
        labels = ["input", *(f"hx[{i}]" if is_pair else "hidden" for i in range(len(state)))]
        for label, tensor in zip(labels, (input, *state)):
            if tensor.dim() not in (1, 2):
                raise ValueError(f"{name}: Expected {label} to be 1D or 2D, got {tensor.dim()}D instead")
        if input.dim() == 1:
            input, state = input.unsqueeze(0), [leaf.unsqueeze(0) for leaf in state]
        rows, width = input.shape
        if width != self.input_size:
            raise RuntimeError(f"input has inconsistent input_size: got {width} expected {self.input_size}")
        if hx is None:
            return input, [input.new_zeros(rows, self.hidden_size)] * len(spec.state_sizes)
        if len(state) != len(spec.state_sizes):
            raise RuntimeError("lstm_cell expects two hidden states")
        for i, leaf in enumerate(state):
            if leaf.size(0) != rows:
                raise RuntimeError(f"Input batch size {rows} doesn't match hidden{i} batch size {len(leaf)}")
            if leaf.shape[1:] != (self.hidden_size,):
                found = leaf.shape[1] if leaf.dim() == 2 else list(leaf.shape[1:])
                raise RuntimeError(
                    f"hidden{i} has inconsistent hidden_size: got {found}, expected {self.hidden_size}"
                )
        return input, state


def _as_given(input: Tensor, state: Sequence[Tensor]) -> Any:
    state = state if input.dim() == 2 else [leaf.squeeze(0) for leaf in state]
    return tuple(state) if len(state) == 2 else state[0]


class LSTMCell(_FusedCell, nn.LSTMCell):  # type: ignore[misc]
    """`torch.nn.LSTMCell`, with the keyword `skip_input` of `cellfuse.LSTM`."""

    _gates = GATES["LSTM"]
    qconfig = WarnsOfQuantization()


class GRUCell(_FusedCell, nn.GRUCell):  # type: ignore[misc]
    """`torch.nn.GRUCell`, with the keyword `skip_input` of `cellfuse.LSTM`."""

    _gates = GATES["GRU"]
    qconfig = WarnsOfQuantization()


class RNNCell(_FusedCell, nn.RNNCell):  # type: ignore[misc]
    """`torch.nn.RNNCell`, with the keyword `skip_input` of `cellfuse.LSTM`."""

    _gates = GATES["RNN_TANH"]
    qconfig = WarnsOfQuantization()


_OWN_CLASSES = (LSTMCell, GRUCell, RNNCell)  # a subclass may find its weights in its own way
_OPERATORS: dict[Any, Any] = {
    LSTMCell: torch.lstm_cell,
    GRUCell: torch.gru_cell,
    "tanh": torch.rnn_tanh_cell,
    "relu": torch.rnn_relu_cell,
}
