"""LSTM variants. x is `[B, I]`, the state is `(h, c)`, both `[B, H]`, and y is the new h.

Gates are in torch's order: input, forget, cell, output. `forget_bias` is a constant added to the forget gate.
"""

from typing import Any

from torch import Tensor, nn
from torch.nn.functional import linear

from cellfuse.cells._base import Cell
from cellfuse.cells._protocol import Device, DType, check_choice

State = tuple[Tensor, Tensor]


class _LSTM(Cell):
    def __init__(
        self, input_size: int, hidden_size: int, forget_bias: float, bias: bool, device: Device, dtype: DType
    ) -> None:
        super().__init__(input_size, hidden_size, 4, bias, device, dtype)
        self.forget_bias = float(forget_bias)

    def initial_state(
        self, batch_size: int, *, device: Device = None, dtype: DType = None, **row_inputs: Any
    ) -> State:
        """Zeros for `(h, c)`. Device and dtype default to the weights'."""
        h = self._zeros(batch_size, self.hidden_size, device, dtype)
        return h, h.clone()


class MILSTM(_LSTM):
    """LSTM with multiplicative integration (Wu et al., 2016): a gate also sees its two sides' product.

    `alpha`, `beta_hh` and `beta_ih` start at one and `bias_gates` at zero; all are `[4H]`.
    """

    _options = ("forget_bias",)

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        *,
        forget_bias: float = 0.0,
        bias: bool = True,
        device: Device = None,
        dtype: DType = None,
    ) -> None:
        super().__init__(input_size, hidden_size, forget_bias, bias, device, dtype)
        self.alpha = self._parameter(4 * hidden_size)
        self.beta_hh = self._parameter(4 * hidden_size)
        self.beta_ih = self._parameter(4 * hidden_size)
        self.bias_gates = self._parameter(4 * hidden_size)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        for gain in (self.alpha, self.beta_hh, self.beta_ih):
            nn.init.ones_(gain)
        nn.init.zeros_(self.bias_gates)

    def forward(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        h, c = state
        a = linear(x, self.weight_ih, self.bias_ih)
        r = linear(h, self.weight_hh, self.bias_hh)
        z = self.alpha * a * r + self.beta_hh * r + self.beta_ih * a + self.bias_gates
        i, f, g, o = z.chunk(4, -1)
        c = (f + self.forget_bias).sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
        return h, (h, c)


class LayerNormLSTM(_LSTM):
    """LSTM with layer normalisation.

    `norm="joint"` is Caffe2's form: one norm over the sum of both sides, all 4H wide. `norm="separate"` is
    that of Ba et al. (2016): one norm for each side, and one for c on its way to h.
    """

    _options = ("norm", "forget_bias")

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        *,
        norm: str = "joint",
        eps: float = 1e-4,
        forget_bias: float = 0.0,
        bias: bool = True,
        device: Device = None,
        dtype: DType = None,
    ) -> None:
        super().__init__(input_size, hidden_size, forget_bias, bias, device, dtype)
        self.norm = check_choice("norm", norm, ("joint", "separate"))
        if norm == "joint":
            self.norm_gates = self._layer_norm(4 * hidden_size, eps)
        else:
            self.norm_ih = self._layer_norm(4 * hidden_size, eps)
            self.norm_hh = self._layer_norm(4 * hidden_size, eps)
            self.norm_c = self._layer_norm(hidden_size, eps)
        self.reset_parameters()

    def forward(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        h, c = state
        joint = self.norm == "joint"
        a = linear(x, self.weight_ih, self.bias_ih)
        r = linear(h, self.weight_hh, self.bias_hh)
        z = self.norm_gates(a + r) if joint else self.norm_ih(a) + self.norm_hh(r)
        i, f, g, o = z.chunk(4, -1)
        c = (f + self.forget_bias).sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * (c if joint else self.norm_c(c)).tanh()
        return h, (h, c)


class PeepholeLSTM(_LSTM):
    """LSTM whose gates also see c (Gers and Schmidhuber, 2000).

    `weight_peephole` is `[3H]`: input, forget, output. `cell_clip` bounds the size of c before the output
    gate reads it.
    """

    _options = ("cell_clip", "forget_bias")

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        *,
        cell_clip: float | None = None,
        forget_bias: float = 0.0,
        bias: bool = True,
        device: Device = None,
        dtype: DType = None,
    ) -> None:
        super().__init__(input_size, hidden_size, forget_bias, bias, device, dtype)
        if cell_clip is not None and not cell_clip > 0:
            raise ValueError(f"cell_clip must be positive or None, not {cell_clip!r}")
        self.cell_clip = cell_clip
        self.weight_peephole = self._parameter(3 * hidden_size)
        self.reset_parameters()

    def forward(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        h, c = state
        z = linear(x, self.weight_ih, self.bias_ih) + linear(h, self.weight_hh, self.bias_hh)
        i, f, g, o = z.chunk(4, -1)
        peep_i, peep_f, peep_o = self.weight_peephole.chunk(3)
        c = (f + peep_f * c + self.forget_bias).sigmoid() * c + (i + peep_i * c).sigmoid() * g.tanh()
        if self.cell_clip is not None:
            c = c.clamp(-self.cell_clip, self.cell_clip)
        h = (o + peep_o * c).sigmoid() * c.tanh()
        return h, (h, c)
