"""`Recurrent`: layers and directions around any cell."""

import operator
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from cellfuse import tree
from cellfuse.cells._protocol import check_probability, check_size, initial_state, split_result
from cellfuse.compat.exporting import (
    EXPORT_ONE_STEP,
    check_loop,
    check_surplus,
    is_exporting,
    refuse_export,
    refuse_script,
)
from cellfuse.compat.stacks import keeps_grad_mode
from cellfuse.device.options import MODULE_OPTIONS, Options
from cellfuse.device.timeline import Timeline
from cellfuse.run import frozen
from cellfuse.run.call import Call, check_reset
from cellfuse.run.export.rows import timeline_for
from cellfuse.run.layers import Layers


class Recurrent(nn.Module):
    """What `nn.LSTM` is to `nn.LSTMCell`, for any cell.

    Each cell is `cell_type(input_size, hidden_size, **cell_kwargs)`, and is kept in
    `cells[layer * directions + direction]`. A cell may define `output_size` (default `hidden_size`) and
    `initial_state(batch_size, *, device, dtype, **row_inputs)` (default: zeros `[B, hidden_size]`, a pair
    for an `nn.LSTMCell`). `recompute`, `algorithm`, `backend` and `strict` are those of `scan`.
    """

    _frozen: dict[str, Any] | None = None

    def __init__(
        self,
        cell_type: Callable[..., nn.Module],
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        *,
        bidirectional: bool = False,
        dropout: float = 0.0,
        batch_first: bool = False,
        cell_kwargs: Mapping[str, Any] | None = None,
        recompute: bool | str = False,
        algorithm: str = "auto",
        backend: str = "auto",
        strict: bool = False,
    ) -> None:
        super().__init__()
        if isinstance(cell_type, nn.Module) or not callable(cell_type):
            raise TypeError(
                f"cell_type must be a class or a function that builds a cell, not {type(cell_type).__name__}"
            )
        self.input_size = check_size("input_size", input_size)
        self.hidden_size = check_size("hidden_size", hidden_size)
        self.num_layers = check_size("num_layers", num_layers)
        self.dropout = check_probability("dropout", dropout)
        self.bidirectional, self.batch_first = bool(bidirectional), bool(batch_first)
        options = Options(recompute, algorithm, backend, strict).checked()
        self.recompute, self.algorithm, self.backend, self.strict, *_ = options

        self.cells = nn.ModuleList()
        width = input_size
        for _ in range(num_layers):
            layer = [
                cell_type(width, hidden_size, **(cell_kwargs or {})) for _ in range(1 + self.bidirectional)
            ]
            for cell in layer:
                if not isinstance(cell, nn.Module) or isinstance(cell, nn.RNNBase):
                    raise TypeError(
                        f"cell_type must build a module that takes one step, such as nn.LSTMCell; "
                        f"it built a {type(cell).__name__}"
                    )
            self.cells.extend(layer)
            width = sum(getattr(cell, "output_size", hidden_size) for cell in layer)
        self.output_size = width

    def forward(
        self,
        x: Tensor | PackedSequence,
        state: Any = None,
        *surplus: None,
        lengths: Any = None,
        reset: Any = None,
        step_inputs: Mapping[str, Any] | None = None,
        row_inputs: Mapping[str, Any] | None = None,
    ) -> tuple[Any, Any]:
        """Returns the last layer's outputs, `[T, B, output_size]` and packed if x is, and the final state.

        Args:
            x: `[T, B, input_size]`, or a `PackedSequence`.
            state: the cell's state, with leaves `[layers × directions, B, ...]`.
            lengths: `[B]` integers, as for `scan`.
            reset: `[T, B]` booleans, true where a row goes back to the cell's initial state.
            step_inputs: keywords for every cell, each `[T, B, ...]` or packed as x is; sliced over time.
            row_inputs: keywords for every cell, each `[B, ...]`; the same at every step.

        With `batch_first`, B comes before T. Rows are in the caller's order, also when x is packed.
        """
        if surplus:
            check_surplus(surplus)
        if is_exporting():
            check_loop("Recurrent")
            if isinstance(x, PackedSequence):
                refuse_export("Recurrent with a PackedSequence", "Pass padded input with lengths.")
        elif torch.compiler.is_dynamo_compiling():
            from cellfuse.compat.untraced import call_untraced, is_fullgraph

            if not is_fullgraph() or isinstance(x, PackedSequence) or getattr(self, frozen.MARK, None):
                return call_untraced(self._forward, x, state, lengths, reset, step_inputs, row_inputs)
        return self._forward(x, state, lengths, reset, step_inputs, row_inputs)

    def __prepare_scriptable__(self) -> NoReturn:
        refuse_script("Recurrent", EXPORT_ONE_STEP)

    @keeps_grad_mode
    def _forward(
        self, x: Any, state: Any, lengths: Any, reset: Any, step_inputs: Any, row_inputs: Any
    ) -> tuple[Any, Any]:
        if self._frozen and torch.is_grad_enabled():
            with torch.no_grad():
                return self._forward(x, state, lengths, reset, step_inputs, row_inputs)
        tokens, timeline = self._check_tokens(x, lengths)
        reset = check_reset(reset, timeline.steps, timeline.rows, self.batch_first, tokens.device)
        step_inputs = {
            name: self._check_step_input(value, f"step_inputs[{name!r}]", x, timeline)
            for name, value in _keywords(step_inputs, "step_inputs").items()
        }
        row_inputs = _check_row_inputs(_keywords(row_inputs, "row_inputs"), timeline.rows)
        if both := step_inputs.keys() & row_inputs.keys():
            raise ValueError(f"{sorted(both)} cannot be in both step_inputs and row_inputs")
        layers = CellLayers(self, tokens, timeline, state, reset, step_inputs, row_inputs)
        y, finals = layers.run(tokens)
        if isinstance(x, PackedSequence):
            y = PackedSequence(y, *x[1:])
        elif self.batch_first:
            y = y.transpose(0, 1)
        return y, tree.unflatten(layers.structure, finals)

    def extra_repr(self) -> str:
        defaults = {"num_layers": 1, "bidirectional": False, "dropout": 0.0, "batch_first": False}
        defaults |= MODULE_OPTIONS
        changed = [
            f"{name}={getattr(self, name)!r}" for name in defaults if getattr(self, name) != defaults[name]
        ]
        return ", ".join([str(self.input_size), str(self.hidden_size), *changed, *frozen.describe(self)])

    @property
    def _layout(self) -> str:
        return "B, T" if self.batch_first else "T, B"

    def _check_tokens(self, x: Any, lengths: Any) -> tuple[Tensor, Timeline]:
        """Time first, or packed."""
        if isinstance(x, PackedSequence):
            if lengths is not None:
                raise ValueError("a PackedSequence has its own lengths; don't pass lengths with it")
            if x.data.shape[1:2] != (self.input_size,):
                raise ValueError(
                    f"x must be [{self._layout}, {self.input_size}]; got {list(x.data.shape)}, packed"
                )
            return x.data, Timeline.packed(x)
        if not isinstance(x, Tensor):
            raise TypeError(f"x must be a tensor or a PackedSequence, not {type(x).__name__}")
        if x.dim() < 3 or x.shape[2] != self.input_size:
            raise ValueError(f"x must be [{self._layout}, {self.input_size}]; got {list(x.shape)}")
        x = x.transpose(0, 1) if self.batch_first else x
        return x, timeline_for(x.shape[0], x.shape[1], lengths)

    def _check_step_input(self, value: Any, label: str, x: Any, timeline: Timeline) -> Any:
        """As tokens of the same `timeline` as x."""
        if isinstance(value, PackedSequence):
            if (
                isinstance(x, PackedSequence)
                and all(map(operator.is_, value[1:], x[1:]))
                and len(value.data) == timeline.tokens
            ):
                return value.data
            lengths = pad_packed_sequence(value)[1]
            if lengths.tolist() != timeline.lengths_on(lengths.device).tolist():
                raise ValueError(f"{label} is packed, so it must have the same lengths as x")
            value = pad_packed_sequence(value, self.batch_first, total_length=timeline.steps)[0]
        leaves, structure = tree.flatten(value, label)
        expected = [timeline.steps, timeline.rows][:: -1 if self.batch_first else 1]
        for leaf in leaves:
            if list(leaf.shape[:2]) != expected:
                raise ValueError(
                    f"{label} must start with [{self._layout}] = {expected}; got {list(leaf.shape)}"
                )
        leaves = [leaf.transpose(0, 1) for leaf in leaves] if self.batch_first else leaves
        return tree.unflatten(structure, map(timeline.unpad, leaves))


class CellLayers(Layers):
    """A call of a `Recurrent`. Each pass has a cell of its own."""

    def __init__(
        self,
        module: Recurrent,
        x: Tensor,
        timeline: Timeline,
        state: Any,
        reset: Tensor | None,
        step_inputs: dict[str, Any],
        row_inputs: dict[str, Any],
    ) -> None:
        cells, width = [*module.cells][: module.num_layers * (1 + module.bidirectional)], module.hidden_size
        self._steps = [_as_step(cell, width, row_inputs) for cell in cells]
        self._reset, self._step_inputs = reset, step_inputs
        self._defaults = [
            initial_state(cell, timeline.rows, width, x.device, x.dtype, row_inputs) for cell in cells
        ]
        if state is None:
            self._starts, (leaves, self.structure) = self._defaults, stacked(self._defaults)
        else:
            leaves, self.structure = _check_state(state, self._defaults, declares_state(cells[0]))
            by_cell = [leaf.unbind() for leaf in leaves]
            self._starts = [
                tree.unflatten(self.structure, [leaf[k] for leaf in by_cell]) for k in range(len(cells))
            ]
        options = Options(module.recompute, module.algorithm, module.backend, module.strict).checked()
        sizes = module.num_layers, 1 + module.bidirectional, module.dropout if module.training else 0
        super().__init__(timeline, frozen.for_module(module, options), leaves, True, *sizes)

    def _drop(self, x: Tensor) -> Tensor:
        """A seed gives packed input the masks that it gives padded input."""
        if not (self.dropout and self.timeline.is_packed):
            return super()._drop(x)
        return x * self.timeline.unpad(super()._drop(x.new_ones(*self.timeline.extent[:2], *x.shape[1:])))

    def call(self, number: int, x: Tensor) -> Call:
        start, reset = self._starts[number], self._reset
        reset_to = None if reset is None else _cast_like(self._defaults[number], start)
        xs, reverse = (x, self._step_inputs), number % self.directions == 1
        return Call.of(self._steps[number], xs, start, self.timeline, reset, reset_to, reverse)


def declares_state(cell: nn.Module) -> bool:
    return hasattr(cell, "initial_state") or isinstance(cell, nn.RNNCellBase)


def _check_state(state: Any, defaults: list[Any], is_declared: bool) -> tuple[list[Tensor], tree.Structure]:
    """It must fit the cells' `initial_state`, if they say what that is."""
    likes, structure = tree.flatten(defaults[0] if is_declared else state, "state")
    leaves = tree.match(structure, state)
    if leaves is None:
        raise ValueError(f"state must be built as {structure}; got {tree.flatten(state, 'state')[1]}")
    for leaf, like in zip(leaves, likes):
        expected = [len(defaults), *(like.shape if is_declared else (defaults[0].shape[0], *leaf.shape[2:]))]
        if list(leaf.shape) != expected:
            raise ValueError(
                f"state must hold [layers × directions, B, ...] = {expected}; got {list(leaf.shape)}"
            )
    return leaves, structure


def _as_step(cell: nn.Module, hidden_size: int, row_inputs: dict[str, Any]) -> Callable[..., Any]:
    width = getattr(cell, "output_size", hidden_size)

    def step(inputs: tuple[Tensor, dict[str, Any]], state: Any) -> tuple[Tensor, Any]:
        x, step_inputs = inputs
        y, state = split_result(cell(x, state, **step_inputs, **row_inputs), state)
        if not isinstance(y, Tensor) or y.shape[1:2] != (width,):
            found = list(y.shape) if isinstance(y, Tensor) else type(y).__name__
            raise ValueError(
                f"{type(cell).__name__}'s y must be one tensor [B, {width}]; got {found}. "
                "Give the cell an output_size if its width is not hidden_size."
            )
        return y, state

    return step


def _keywords(inputs: Any, name: str) -> dict[str, Any]:
    if inputs is None:
        return {}
    if not isinstance(inputs, Mapping) or not all(isinstance(key, str) for key in inputs):
        raise TypeError(f"{name} must be a dict from the cell's keywords to tensors")
    return dict(inputs)


def _check_row_inputs(inputs: dict[str, Any], rows: int) -> dict[str, Any]:
    for name, value in inputs.items():
        if isinstance(value, Tensor) and value.shape[:1] != (rows,):
            raise ValueError(f"row_inputs[{name!r}] must be [B, ...] with B={rows}; got {list(value.shape)}")
    return inputs


def _cast_like(default: Any, start: Any) -> Any:
    """The target of resets in the dtypes of the caller's state, which under autocast need not be x's."""
    likes, structure = tree.flatten(start, "state")
    leaves = tree.match(structure, default)
    if leaves is None or any(leaf.shape != like.shape for leaf, like in zip(leaves, likes)):
        raise ValueError(
            "reset needs a cell with an initial_state method, unless its state is [B, hidden_size]"
        )
    return tree.unflatten(structure, [leaf.to(like.dtype) for leaf, like in zip(leaves, likes)])


def stacked(states: list[Any]) -> tuple[list[Tensor], tree.Structure]:
    """The leaves of the cells' states, each as [cells, B, ...]."""
    leaves, structures = zip(*[tree.flatten(state, "state") for state in states])
    if any([leaf.shape for leaf in other] != [leaf.shape for leaf in leaves[0]] for other in leaves[1:]):
        raise ValueError("the cells' states must have the same shapes in every layer, so that they can stack")
    return [torch.stack(same) for same in zip(*leaves)], structures[0]
