"""GRU variants. x is `[B, I]`, the state is h, `[B, H]`, and y is the new h.

Gates are in torch's order: reset, update, new. An update gate near one keeps the old h.
`recurrent_mask`, `[B, H]`, multiplies h where the recurrent weights read it, and not where h is carried on.
"""

from torch import Tensor
from torch.nn.functional import linear

from cellfuse.cells._base import Cell
from cellfuse.cells._protocol import Device, DType


class ResetBeforeGRU(Cell):
    """The GRU of Cho et al. (2014): it resets h before the recurrent product, and `nn.GRUCell` after.

    This is ONNX's `linear_before_reset=0` and Keras's `reset_after=False`.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        *,
        bias: bool = True,
        device: Device = None,
        dtype: DType = None,
    ) -> None:
        super().__init__(input_size, hidden_size, 3, bias, device, dtype)
        self.reset_parameters()

    def forward(self, x: Tensor, h: Tensor, *, recurrent_mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        read = h if recurrent_mask is None else h * recurrent_mask
        widths = [2 * self.hidden_size, self.hidden_size]
        a = linear(x, self.weight_ih, self.bias_ih)
        a_gates, a_new = (a if self.bias_hh is None else a + self.bias_hh).split(widths, -1)
        weight_gates, weight_new = self.weight_hh.split(widths)
        reset, update = (a_gates + linear(read, weight_gates)).sigmoid().chunk(2, -1)
        new = (a_new + linear(reset * read, weight_new)).tanh()
        h = new + update * (h - new)
        return h, h


class LayerNormGRU(Cell):
    """GRU with layer normalisation (Ba et al., 2016).

    Each side has two norms: one over the reset and update gates together, and one over the new value.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        *,
        eps: float = 1e-4,
        bias: bool = True,
        device: Device = None,
        dtype: DType = None,
    ) -> None:
        super().__init__(input_size, hidden_size, 3, bias, device, dtype)
        self.norm_ih_gates = self._layer_norm(2 * hidden_size, eps)
        self.norm_hh_gates = self._layer_norm(2 * hidden_size, eps)
        self.norm_ih_new = self._layer_norm(hidden_size, eps)
        self.norm_hh_new = self._layer_norm(hidden_size, eps)
        self.reset_parameters()

    def forward(self, x: Tensor, h: Tensor, *, recurrent_mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        read = h if recurrent_mask is None else h * recurrent_mask
        widths = [2 * self.hidden_size, self.hidden_size]
        a_gates, a_new = linear(x, self.weight_ih, self.bias_ih).split(widths, -1)
        r_gates, r_new = linear(read, self.weight_hh, self.bias_hh).split(widths, -1)
        reset, update = (self.norm_ih_gates(a_gates) + self.norm_hh_gates(r_gates)).sigmoid().chunk(2, -1)
        new = (self.norm_ih_new(a_new) + reset * self.norm_hh_new(r_new)).tanh()
        h = new + update * (h - new)
        return h, h


class LiGRU(Cell):
    """The light GRU of Ravanelli et al. (2018): no reset gate, and ReLU for tanh. Gates: update, new.

    The paper batch-normalises the input side, which mixes rows and so cannot be part of a compiled step.
    `layer_norm=True` puts a layer norm there.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        *,
        layer_norm: bool = False,
        eps: float = 1e-4,
        bias: bool = True,
        device: Device = None,
        dtype: DType = None,
    ) -> None:
        super().__init__(input_size, hidden_size, 2, bias, device, dtype)
        self.norm_ih = self._layer_norm(2 * hidden_size, eps) if layer_norm else None
        self.reset_parameters()

    def forward(self, x: Tensor, h: Tensor, *, recurrent_mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        read = h if recurrent_mask is None else h * recurrent_mask
        a = linear(x, self.weight_ih, self.bias_ih)
        if self.norm_ih is not None:
            a = self.norm_ih(a)
        update, new = (a + linear(read, self.weight_hh, self.bias_hh)).chunk(2, -1)
        new = new.relu()
        h = new + update.sigmoid() * (h - new)
        return h, h
