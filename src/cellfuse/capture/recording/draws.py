"""Take back what a recorded step drew from torch's generator, but never another thread's draws."""

import ctypes
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from cellfuse.capture.trace import facts
from cellfuse.compat import operators, private, stacks


def default_generator(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


def _hash(state: Tensor) -> int:
    return hash(ctypes.string_at(state.data_ptr(), state.numel()))


class Draws:
    """The draws that one thread makes from a generator."""

    def __init__(self, generator: torch.Generator) -> None:
        self.generator = generator
        self.first: Tensor | None = None  # its state before them
        self._start = generator.get_state() if generator.device.type == "cpu" else None
        self._own: set[int] = set()  # hashes of the states on their way. A recorder may go back to one.
        self._is_shared = False  # whether anybody else may have drawn in between
        self._is_alone = threading.active_count() == 1

    @property
    def is_seeded(self) -> bool:
        """Whether the thread set the generator's state before it drew."""
        if self.first is None or self._start is None or not self._is_alone:
            return False
        return not torch.equal(self.first, self._start)

    def run(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run a random op."""
        before = self.generator.get_state()
        self._is_shared |= bool(self._own) and _hash(before) not in self._own
        self.first = before if self.first is None else self.first
        result = func(*args, **kwargs)
        after = self.generator.get_state()
        self._own |= {_hash(before), _hash(after)}
        self._is_alone &= threading.active_count() == 1
        if not (self._is_alone or self._is_shared or torch.equal(before, after)):
            alone = self._state_after(before, func, args, kwargs)
            self._is_shared = alone is not None and not torch.equal(alone, after)
        return result

    def _state_after(self, state: Tensor, func: Any, args: Sequence[Any], kwargs: Any) -> Tensor | None:
        """Where the op alone takes a generator. Torch lets other threads run while an op does."""
        try:
            twin = torch.Generator(self.generator.device).set_state(state)
            copies = [arg.clone() if isinstance(arg, Tensor) else arg for arg in args]
            func.overloadpacket(*copies, **kwargs | {"generator": twin})
        except RuntimeError:  # it takes no generator
            return None
        return twin.get_state()

    def rewind(self) -> None:
        if self.first is None:
            return
        is_alone = self._is_alone and threading.active_count() == 1
        if is_alone and self._start is not None:
            self.generator.set_state(self._start)
        elif is_alone or (not self._is_shared and _hash(self.generator.get_state()) in self._own):
            self.generator.set_state(self.first)


class DrawTracker(stacks.DispatchMode):
    """Notes the draws that are made under it."""

    def __init__(self) -> None:
        super().__init__()
        self.draws: dict[torch.device, Draws] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not (operators.is_overload(func) and facts(func).is_random):
            return func(*args, **kwargs)
        like = next((arg.device for arg in args if isinstance(arg, Tensor)), "cpu")
        generator = default_generator(torch.empty(0, device=kwargs.get("device") or like).device)
        return self.draws.setdefault(generator.device, Draws(generator)).run(func, args, kwargs)

    def rewind(self) -> None:
        for draws in self.draws.values():
            draws.rewind()


def without_drawing(run: Callable[[], object]) -> None:
    """Call `run`, and take its draws back."""
    if private.missing:
        run()
        return
    tracker = DrawTracker()
    try:
        stacks.under(tracker, run)
    finally:
        tracker.rewind()
