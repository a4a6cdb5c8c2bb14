"""`LSTM`, `GRU` and `RNN`. Pickles name these classes by this module, so they stay here."""

import functools
import operator
from collections.abc import Sequence
from typing import Any, Literal, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from cellfuse.compat import dynamo, modules
from cellfuse.compat.exporting import check_loop, check_surplus, is_exporting, refuse_export, refuse_script
from cellfuse.compat.modes import is_functorch_active, is_transforming
from cellfuse.compat.quantization import WarnsOfQuantization
from cellfuse.compat.stacks import is_watched
from cellfuse.deploy import traced
from cellfuse.device.options import Options
from cellfuse.device.timeline import Timeline
from cellfuse.run import frozen
from cellfuse.run.call import check_reset
from cellfuse.stock import cudnn, shortcut
from cellfuse.stock.layers import StockLayers, check_alike
from cellfuse.stock.spec import SETTINGS, LayerSpec, check_skip_input, read_weights, spec_of

_settings = operator.attrgetter(*shortcut.SETTINGS)


class _Fused(nn.RNNBase):
    # Defaults on the class serve modules that `convert` has adopted without calling `__init__`.
    skip_input: bool = False
    recompute: bool | str = False
    algorithm: str = "auto"
    backend: str = "auto"
    strict: bool = False
    _frozen: dict[str, Any] | None = None

    def __init__(
        self,
        *args: Any,
        skip_input: bool = False,
        recompute: bool | Literal["sqrt"] = False,
        algorithm: str = "auto",
        backend: str = "auto",
        strict: bool = False,
        **kwargs: Any,
    ) -> None:
        options = Options(recompute, algorithm, backend, strict).checked()
        super().__init__(*args, **kwargs)
        self.recompute, self.algorithm, self.backend, self.strict, *_ = options
        self.skip_input = bool(skip_input)
        if skip_input:
            check_skip_input(self.mode, self.input_size, self.hidden_size)
            names = [f"{kind}_ih_l0{suffix}" for kind in ("weight", "bias") for suffix in ("", "_reverse")]
            modules.drop_weights(self, names)

    def flatten_parameters(self) -> None:
        if not self.skip_input:  # cuDNN's layout has a place for the missing matrix
            super().flatten_parameters()

    def extra_repr(self) -> str:
        changed = [
            f"{name}={getattr(self, name)!r}" for name in SETTINGS if getattr(self, name) != SETTINGS[name]
        ]
        return ", ".join([super().extra_repr(), *changed, *frozen.describe(self)])

    def forward(
        self, input: Any, hx: Any = None, *surplus: None, lengths: Any = None, reset: Any = None
    ) -> tuple[Any, Any]:
        """As torch's. `lengths` and `reset` are those of `scan`; a reset sets the state to zeros."""
        if surplus:
            check_surplus(surplus)
        if is_exporting():
            return self._export(input, hx, lengths, reset)
        if not torch.compiler.is_dynamo_compiling():
            return self._forward(input, hx, lengths, reset)
        if isinstance(input, PackedSequence) or is_functorch_active() or self._frozen:
            from cellfuse.compat.untraced import call_untraced

            return call_untraced(self._forward, input, hx, lengths, reset)
        return self._trace(input, hx, lengths, reset)

    def __prepare_scriptable__(self) -> NoReturn:
        remedy = "Use torch.jit.trace." if self.skip_input else "Call cellfuse.revert(model) first."
        refuse_script(type(self).__name__, remedy)

    def _export(self, input: Any, hx: Any, lengths: Any, reset: Any) -> tuple[Any, Any]:
        is_packed, is_covered = isinstance(input, PackedSequence), lengths is None and reset is None
        if not is_covered:
            check_loop("a call with lengths or reset")
        if is_packed and not is_covered:
            refuse_export("lengths or reset with a PackedSequence", "Pass padded input with lengths.")
        if is_packed and self.skip_input:
            refuse_export("skip_input with a PackedSequence", "Export with a plain tensor.")
        if is_packed or (torch.jit.is_tracing() and not (self.skip_input or self.proj_size)):
            return super().forward(input, hx)
        return self._trace(input, hx, lengths, reset)

    def _trace(self, input: Tensor, hx: Any, lengths: Any, reset: Any) -> tuple[Any, Any]:
        """The values of `lengths` are not known yet; the operator checks them."""
        is_batched = input.dim() == 3
        x, timeline, reset = self._check_input(input, None, reset)
        spec = spec_of(self)
        state = None if hx is None else self._check_state(hx, spec.first, timeline, is_batched)
        if is_exporting():
            lengths = (
                lengths[None]
                if isinstance(lengths, Tensor) and not (is_batched or lengths.dim())
                else lengths
            )
        elif lengths is not None:
            lengths = torch.as_tensor(lengths) if is_batched else torch.atleast_1d(torch.as_tensor(lengths))
        return self._as_given(input, *traced.run(self, spec, x, state, lengths, reset))

    def _forward(self, input: Any, hx: Any, lengths: Any, reset: Any) -> tuple[Any, Any]:
        if self._frozen and torch.is_grad_enabled():
            with torch.no_grad():
                return self._forward(input, hx, lengths, reset)
        if reset is None and type(self) in _OWN_CLASSES and (usual := self._run_usual(input, hx, lengths)):
            return usual
        is_packed, spec = isinstance(input, PackedSequence), spec_of(self)
        weights = [read_weights(self, layer, suffix) for layer, suffix in spec.passes]
        is_covered = lengths is None and reset is None and not self.skip_input  # by torch's own module
        may_use_torch = is_covered and not (is_watched() or is_transforming())
        is_cudnns = may_use_torch and cudnn.has_first_claim(spec.options, input.data if is_packed else input)
        if is_cudnns and not cudnn.may_be_timed():  # before our checks, which would wait for the device
            return super().forward(input, hx)
        is_batched = is_packed or input.dim() == 3
        x, timeline, reset = self._check_input(input, lengths, reset)
        state = None if hx is None else self._check_state(hx, spec.first, timeline, is_batched)
        layers = StockLayers(spec, weights, timeline, state, reset, self.dropout if self.training else 0)
        check_alike(x, layers.tensors)

        if is_cudnns:
            key = spec, x.dtype, timeline.steps.bit_length(), timeline.rows.bit_length()
            theirs = functools.partial(super().forward, input, hx)
            if not cudnn.is_beaten(key, lambda: layers.run_compiled(x), theirs, [x, *layers.tensors]):
                return theirs()

        results = layers.try_compiled(x, is_covered)
        if results is None and may_use_torch:
            return super().forward(input, hx)
        return self._as_given(input, *(results or layers.run(x)))

    def _run_usual(self, input: Any, hx: Any, lengths: Any) -> tuple[Any, Any] | None:
        """The results of a batched call, if it can take the short cut."""
        is_packed = type(input) is PackedSequence
        if self.training and self.dropout and self.num_layers > 1:
            return None
        if not shortcut.is_usual(tokens := input.data if is_packed else input) or not (
            is_packed or input.dim() == 3
        ):
            return None
        is_for_gpu = not tokens.is_cpu or self.backend == "triton"
        if is_for_gpu and lengths is None and not self.skip_input:  # torch's own module covers it
            options = Options(self.recompute, self.algorithm, self.backend, self.strict)
            if cudnn.has_first_claim(frozen.for_module(self, options), tokens):
                return None
        if is_packed or lengths is not None:
            x, timeline, _ = self._check_input(input, lengths, None)
        else:
            x = input.transpose(0, 1) if self.batch_first else input
            steps, rows, _ = x.shape
            timeline = Timeline(steps, rows)
        results = shortcut.run(self, _settings(self), x, hx, timeline)
        return None if results is None else self._as_given(input, results[0], results[1:])

    def _as_given(self, input: Any, y: Any, finals: Sequence[Tensor]) -> tuple[Any, Any]:
        """The results, in the layout of `input`."""
        if isinstance(input, PackedSequence):
            y = PackedSequence(y, *input[1:])
        elif input.dim() == 2:
            y, finals = y.squeeze(1), [final.squeeze(1) for final in finals]
        elif self.batch_first:
            y = y.transpose(0, 1)
        return y, tuple(finals) if self.mode == "LSTM" else finals[0]

    def _check_input(self, input: Any, lengths: Any, reset: Any) -> tuple[Tensor, Timeline, Tensor | None]:
        """The tokens and the resets, time first."""
        batch_first = self.batch_first
        if isinstance(input, PackedSequence):
            if lengths is not None:
                raise ValueError("a PackedSequence has its own lengths; don't pass lengths with it")
            x = input.data
            self._check_tokens(x, input.batch_sizes)
            timeline = Timeline.packed(input)
        else:
            if input.dim() not in (2, 3):
                found = f"{input.dim()}D tensor" if self.mode.startswith("RNN") else f"{input.dim()}D"
                raise ValueError(
                    f"{self.mode.partition('_')[0]}: Expected input to be 2D or 3D, got {found} instead"
                )
            if input.dim() == 2:
                input, batch_first = input.unsqueeze(1), False
                lengths = lengths if lengths is None else torch.atleast_1d(torch.as_tensor(lengths))
                reset = reset if reset is None else torch.as_tensor(reset).unsqueeze(-1)
            self._check_tokens(input, None)
            x = input.transpose(0, 1) if batch_first else input
            steps, rows, _ = x.shape
            if not steps:
                raise RuntimeError("Expected sequence length to be larger than 0 in RNN")
            timeline = Timeline.padded(steps, rows, lengths)
        return x, timeline, check_reset(reset, timeline.steps, timeline.rows, batch_first, x.device)

    def _check_tokens(self, x: Tensor, batch_sizes: Tensor | None) -> None:
        modules.refresh_weights(self, x.dtype)
        self.check_input(x, batch_sizes)

    def _check_state(self, hx: Any, spec: LayerSpec, timeline: Timeline, is_batched: bool) -> list[Tensor]:
        """The leaves, each [layers × directions, B, size]. The messages are torch's, which programs match."""
        is_pair = self.mode == "LSTM"
        state = list(hx) if is_pair else [hx]
        if len(state) != len(spec.state_sizes) or not all(isinstance(leaf, Tensor) for leaf in state):
            raise RuntimeError(f"hx must be {'a pair of tensors, (h_0, c_0)' if is_pair else 'a tensor'}")
        rank = 3 if is_batched else 2
        if not timeline.is_packed and any(leaf.dim() != rank for leaf in state):
            ranks = ", ".join(f"{leaf.dim()}-D" for leaf in state)
            names, found = ("hx and cx", f"({ranks}) tensors") if is_pair else ("hx", f"{ranks} tensor")
            kind = "batched 3-D" if is_batched else "unbatched 2-D"
            raise RuntimeError(f"For {kind} input, {names} should also be {rank}-D but got {found}")
        state = state if is_batched else [leaf.unsqueeze(1) for leaf in state]
        for i, (leaf, size) in enumerate(zip(state, spec.state_sizes)):
            message = f"Expected hidden{f'[{i}]' if is_pair else ''} size {{}}, got {{}}"
            self.check_hidden_size(
                leaf, (self.num_layers * (1 + self.bidirectional), timeline.rows, size), message
            )
        return state


dynamo.admit(_Fused)


class LSTM(_Fused, nn.LSTM):  # type: ignore[misc]
    """`torch.nn.LSTM`, as one fused kernel for each layer and direction.

    It takes all of torch's arguments and, by keyword, `skip_input` and the `recompute`, `algorithm`,
    `backend` and `strict` of `scan`. With `skip_input` the first layer has no input matrix or input bias:
    an input of size H is added to every gate, and one of size 4H gives each gate its slice.
    """

    qconfig = WarnsOfQuantization()


class GRU(_Fused, nn.GRU):  # type: ignore[misc]
    """`torch.nn.GRU`, with the additions of `cellfuse.LSTM`."""

    qconfig = WarnsOfQuantization()


class RNN(_Fused, nn.RNN):  # type: ignore[misc]
    """`torch.nn.RNN`, with the additions of `cellfuse.LSTM`."""


_OWN_CLASSES = (LSTM, GRU, RNN)  # a subclass may check its arguments or find its weights in its own way
