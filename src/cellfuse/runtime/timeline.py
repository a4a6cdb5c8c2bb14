"""Which rows have which steps, in the form that kernels read."""

import copy
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence


class Timeline:
    """Kernels take the rows from longest to shortest, so those that have a step are always the first."""

    __slots__ = (
        "_copies",
        "is_packed",
        "leading",
        "order",
        "rows",
        "sorted_lengths",
        "starts",
        "steps",
        "tokens",
    )

    def __init__(self, steps: int, rows: int) -> None:
        self.steps, self.rows, self.tokens = steps, rows, steps * rows
        self.leading: tuple[int, ...] = (steps, rows)  # the first axes of a tensor of tokens
        self.is_packed = False
        self._copies: dict[tuple[str, torch.device], Tensor] = {}
        self.starts: np.ndarray | None = None  # [T + 1]: the tokens before each step
        self.order: np.ndarray | None = None
        self.sorted_lengths: np.ndarray | None = None

    @staticmethod
    def padded(steps: int, rows: int, lengths: Tensor | None) -> "Timeline":
        """`lengths` must have passed `check_lengths`."""
        timeline = Timeline(steps, rows)
        if lengths is not None and (values := lengths.numpy()).min(initial=steps) < steps:
            timeline.order = np.argsort(-values, kind="stable").astype(np.int64)
            timeline._set_counts(rows - np.cumsum(np.bincount(values, minlength=steps))[:steps])
        return timeline

    @staticmethod
    def packed(sequence: PackedSequence) -> "Timeline":
        """Nothing keeps a `PackedSequence` consistent, so all of it is checked."""
        data, sizes, order, inverse = sequence
        if sizes.dim() != 1 or sizes.dtype != torch.int64 or not len(sizes):
            raise RuntimeError("batch_sizes of a PackedSequence must be a non-empty 1-D tensor of int64")
        counts = np.array(sizes.tolist(), np.int64)
        if (
            counts.min() < 1
            or (np.diff(counts) > 0).any()
            or counts.max() > len(data)
            or counts.sum() != len(data)
        ):
            raise RuntimeError(
                "batch_sizes of a PackedSequence must be positive, never grow, "
                f"and add up to its {len(data)} tokens"
            )
        timeline = Timeline(len(counts), int(counts[0]))
        timeline.is_packed, timeline.leading = True, (len(data),)
        timeline._set_counts(counts)
        if order is not None or inverse is not None:
            rows = list(range(timeline.rows))
            forth, back = ([] if x is None or x.is_floating_point() else x.tolist() for x in (order, inverse))
            if (
                not all(isinstance(x, list) and sorted(x) == rows for x in (forth, back))
                or [forth[i] for i in back] != rows
            ):
                raise RuntimeError(
                    "sorted_indices and unsorted_indices of a PackedSequence must be inverse permutations "
                    f"of its {timeline.rows} rows"
                )
            timeline.order = np.array(forth, np.int64)
        return timeline

    def _set_counts(self, counts: np.ndarray) -> None:
        self.starts = np.concatenate([[0], np.cumsum(counts)]).astype(np.int64)
        self.tokens = int(self.starts[-1])
        self.sorted_lengths = self.steps - np.cumsum(np.bincount(counts, minlength=self.rows))[: self.rows]

    @property
    def has_padding(self) -> bool:
        return self.starts is not None and not self.is_packed

    def bounds(self, teams: int) -> list[int]:
        """Row ranges with about the same number of tokens."""
        if self.sorted_lengths is None or teams == 1:
            return [self.rows * i // teams for i in range(teams + 1)]
        middles = np.cumsum(self.sorted_lengths) - self.sorted_lengths / 2
        return [0, *np.searchsorted(middles, np.arange(1, teams) * self.tokens / teams).tolist(), self.rows]

    def lengths(self) -> Tensor | None:
        """In the caller's order of rows."""
        return None if self.sorted_lengths is None else torch.from_numpy(self.sorted_lengths[self._ranks()])

    def _ranks(self) -> np.ndarray:
        return np.arange(self.rows) if self.order is None else np.argsort(self.order)

    def _on(self, device: torch.device, name: str, make: Callable[[], np.ndarray]) -> Tensor:
        """A table, copied to each device once for all layers and directions."""
        if (name, device) not in self._copies:
            if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
                raise RuntimeError("a call with lengths or packed input cannot be captured in a CUDA graph")
            self._copies[name, device] = torch.from_numpy(make()).to(device, non_blocking=True)
        return self._copies[name, device]

    def lengths_on(self, device: torch.device) -> Tensor:
        if (lengths := self.lengths()) is None:
            return torch.full((self.rows,), self.steps, device=device)
        return self._on(device, "lengths", lengths.numpy)

    def unpacked(self) -> "Timeline":
        """The same rows and steps, for padded tensors."""
        padded = copy.copy(self)
        padded.is_packed, padded.leading = False, (self.steps, self.rows)
        return padded

    def pad(self, tokens: Tensor) -> Tensor:
        """[T, B, ...] in the caller's order of rows. What stands in the padding is arbitrary."""
        if not self.is_packed or (starts := self.starts) is None:
            return tokens
        return tokens[
            self._on(
                tokens.device, "pad", lambda: np.minimum(starts[:-1, None] + self._ranks(), self.tokens - 1)
            )
        ]

    def unpad(self, padded: Tensor) -> Tensor:
        """The inverse of `pad`."""
        if not self.is_packed or (starts := self.starts) is None:
            return padded

        def places() -> np.ndarray:
            times = np.repeat(np.arange(self.steps), np.diff(starts))
            ranks = np.arange(self.tokens) - starts[times]
            return np.stack([times, ranks if self.order is None else self.order[ranks]])

        return padded[tuple(self._on(padded.device, "unpad", places))]
