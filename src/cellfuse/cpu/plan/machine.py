"""What the planner knows about a processor."""

from typing import NamedTuple


def fitting(count: int) -> int:
    """The narrowest vector that holds `count` values."""
    return 1 << (count - 1).bit_length()


class Machine(NamedTuple):
    vector_bytes: int
    registers: int
    l2: int  # bytes that one core can count on

    def lanes(self, itemsize: int) -> int:
        return self.vector_bytes // itemsize

    @property
    def panel_vectors(self) -> int:
        """The width of the register tile that loads least for each multiply-add."""
        return 4 if self.registers >= 32 else 2

    @property
    def sums(self) -> int:
        """How many of a product's sums the registers hold beside its operands."""
        return self.registers * 3 // 4

    @property
    def overlap(self) -> int:
        """How many activations the registers have room for at once."""
        return self.registers // 4

    @property
    def unrolling(self) -> int:
        """How many values of k a tile takes in one turn of its loop.

        Beside a small tile the loop's own instructions count, above all where two threads share a core.
        """
        return 1 if self.registers >= 32 else 4

    @property
    def has_masks(self) -> bool:
        """Whether storing part of a vector is as quick as storing all of it."""
        return self.vector_bytes == 64

    def tile_rows(self, vectors: int, temporaries: int = 0, parts: int = 1) -> int:
        """The height of a tile, leaving registers for one row of weights and one broadcast.

        Each sum takes so many `parts`.
        """
        return max(1, min(8, (self.registers - temporaries - vectors - 1) // (vectors * parts)))
