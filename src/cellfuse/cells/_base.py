"""The parameters that every library cell has, under torch's names."""

from typing import Any

import torch
from torch import Tensor, nn

from cellfuse.cells._protocol import Device, DType, check_size


class Cell(nn.Module):
    """Holds `weight_ih`, `weight_hh`, `bias_ih` and `bias_hh`, each with `gates * H` rows.

    A subclass adds its own parameters, then calls `reset_parameters`.
    """

    bias_ih: nn.Parameter | None
    bias_hh: nn.Parameter | None
    _options: tuple[str, ...] = ()  # the attributes that repr shows

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        gates: int,
        bias: bool,
        device: Device,
        dtype: DType,
        recurrent_columns: tuple[int, ...] | None = None,
    ) -> None:
        super().__init__()
        self.input_size = check_size("input_size", input_size)
        self.hidden_size = self.output_size = check_size("hidden_size", hidden_size)
        self.bias = bias
        rows = gates * hidden_size
        columns = (hidden_size,) if recurrent_columns is None else recurrent_columns
        self.weight_ih = nn.Parameter(torch.empty(rows, input_size, device=device, dtype=dtype))
        self.weight_hh = self._parameter(rows, *columns)
        self.register_parameter("bias_ih", self._parameter(rows) if bias else None)
        self.register_parameter("bias_hh", self._parameter(rows) if bias else None)

    def reset_parameters(self) -> None:
        """Uniform within 1/√H, as torch's cells; submodules start as they would alone."""
        bound = self.hidden_size**-0.5
        for parameter in self.parameters(recurse=False):
            nn.init.uniform_(parameter, -bound, bound)
        for child in self.children():
            if isinstance(child, (nn.LayerNorm, nn.Linear)):
                child.reset_parameters()

    def initial_state(
        self, batch_size: int, *, device: Device = None, dtype: DType = None, **row_inputs: Any
    ) -> Any:
        """Zeros `[B, H]`. Device and dtype default to the weights'."""
        return self._zeros(batch_size, self.hidden_size, device, dtype)

    def extra_repr(self) -> str:
        options = self._options if self.bias else (*self._options, "bias")
        shown = (f"{name}={getattr(self, name)!r}" for name in options)
        return ", ".join([str(self.input_size), str(self.hidden_size), *shown])

    def _parameter(self, *shape: int) -> nn.Parameter:
        return nn.Parameter(self.weight_ih.new_empty(shape))

    def _layer_norm(self, width: int, eps: float) -> nn.LayerNorm:
        return nn.LayerNorm(width, eps, device=self.weight_ih.device, dtype=self.weight_ih.dtype)

    def _zeros(self, rows: int, width: int, device: Device, dtype: DType) -> Tensor:
        return self.weight_ih.new_zeros(rows, width, device=device, dtype=dtype)
