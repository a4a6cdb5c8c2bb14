"""The number formats of a loop."""

from typing import NamedTuple

import torch


class Precision(NamedTuple):
    """State, sums and maths are in `compute`. Tensors in a half format are converted as they are touched."""

    compute: torch.dtype
    inputs: tuple[torch.dtype, ...]  # also of their gradients
    outputs: tuple[torch.dtype, ...]
    products: torch.dtype  # what they round their operands to
    narrow: torch.dtype | None = None  # what large products keep their weights in, if only forward runs
    saved: torch.dtype | None = None  # what sums of products are rounded to for the tape, if they are
    repeats_sums: bool = True  # whether every kernel adds up a sum in the same order

    @property
    def is_paired(self) -> bool:
        """A CPU multiplies bfloat16 values two at a time."""
        return self.products is torch.bfloat16

    @property
    def itemsize(self) -> int:
        return self.compute.itemsize

    @property
    def weight_bytes(self) -> int:
        """Of one packed weight."""
        return self.products.itemsize

    def words(self, depth: int) -> int:
        """How many rows of packed weights a product of this depth takes."""
        return -(-depth // 2) if self.is_paired else depth
