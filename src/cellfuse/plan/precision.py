"""The number formats of a loop."""

from typing import NamedTuple

import torch


class Precision(NamedTuple):
    """State, sums and all maths are in `compute`. Tensors in a half format are converted as they are touched."""

    compute: torch.dtype
    inputs: tuple[torch.dtype, ...]  # also of their gradients
    outputs: tuple[torch.dtype, ...]
    is_paired: bool  # products round their operands to bfloat16, and take them two at a time

    @property
    def itemsize(self) -> int:
        return self.compute.itemsize

    @property
    def weight_bytes(self) -> int:
        """Of one packed weight."""
        return 2 if self.is_paired else self.itemsize

    def words(self, depth: int) -> int:
        """How many rows of packed weights a product of this depth takes."""
        return -(-depth // 2) if self.is_paired else depth
