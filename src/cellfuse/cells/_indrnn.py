"""The independently recurrent network."""

from torch import Tensor, nn
from torch.nn.functional import linear

from cellfuse.cells._base import Cell
from cellfuse.cells._protocol import Device, DType, check_choice


class IndRNN(Cell):
    """An Elman cell in which each unit sees only its own past (Li et al., 2018).

    x is `[B, I]`, the state is h, `[B, H]`, and y is the new h. `weight_hh` is `[H]` and starts uniform in
    [0, 1). With ReLU, h grows exponentially once a weight passes one: clamp it after each optimiser step.
    """

    _options = ("nonlinearity",)

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        *,
        nonlinearity: str = "relu",
        bias: bool = True,
        device: Device = None,
        dtype: DType = None,
    ) -> None:
        super().__init__(input_size, hidden_size, 1, bias, device, dtype, recurrent_columns=())
        self.nonlinearity = check_choice("nonlinearity", nonlinearity, ("relu", "tanh"))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        nn.init.uniform_(self.weight_hh, 0, 1)

    def forward(self, x: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
        a = linear(x, self.weight_ih, self.bias_ih)
        z = (a if self.bias_hh is None else a + self.bias_hh) + self.weight_hh * h
        h = z.relu() if self.nonlinearity == "relu" else z.tanh()
        return h, h
