"""Change a thread's stacks of modes and hooks for the length of a call.

Ctrl-C may come between any two bytecodes, even inside an `__exit__` or a `finally`. So nothing here is a
context manager. Each change is undone by a function that can safely run twice, and runs again if anything is
raised. The modes' own `__enter__` is not used either, since it sets flags that all threads share.
"""

import collections
import functools
import itertools
import operator
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
import torch.utils.checkpoint

from cellfuse.compat import dynamo, frames
from cellfuse.compat.private import optional, query, required

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


class _Stack:
    def __init__(self, size: str, at: str, push: str, pop: Callable[[], Any]) -> None:
        self.size, self.at, self.push, self.pop = query(size, 0), required(at), required(push), pop

    def read(self) -> list[Any]:
        return [*map(self.at, range(size))] if (size := self.size()) else []

    def write(self, modes: list[Any]) -> None:
        while (size := self.size()) > len(modes) or (size and any(map(operator.is_not, self.read(), modes))):
            self.pop()
        for mode in modes[size:]:
            self.push(mode)


_pop_dispatch_mode = required("_C._pop_torch_dispatch_stack")
_functions = _Stack(
    "_C._len_torch_function_stack",
    "_C._get_function_stack_at",
    "_C._push_on_torch_function_stack",
    required("_C._pop_torch_function_stack"),
)
_dispatches = _Stack(
    "_C._len_torch_dispatch_stack",
    "_C._get_dispatch_stack_at",
    "_C._push_on_torch_dispatch_stack",
    lambda: _pop_dispatch_mode(None),
)
# The innermost pair of hooks for saved tensors, or None.
top_hooks = functools.partial(query("_C._autograd._top_saved_tensors_default_hooks", None, True), True)
_pop_hooks = required("_C._autograd._pop_saved_tensors_default_hooks")
_push_hooks = required("_C._autograd._push_saved_tensors_default_hooks")
_SELECTIVE_CHECKPOINTS = tuple(
    required(f"utils.checkpoint._{name}TorchDispatchMode", ()) for name in ("Caching", "Cached")
)
# A checkpoint ends its second run by raising this from a hook.
EARLY_STOP = required("utils.checkpoint._StopRecomputationError", ())
# With this flag of the thread set, code that `torch.compile` has compiled runs op by op.
_bypass_compiled_code = optional("_C._dynamo.guards.set_is_in_mode_without_ignore_compile_internals", bool)
_has_user_mode = optional("utils._python_dispatch.any_torch_dispatch_mode_on_stack", bool)
_optimises_scripts = optional("_C._get_graph_executor_optimize", bool)
_optimise_scripts = optional("_C._set_graph_executor_optimize", bool)


class DispatchMode(required("utils._python_dispatch.TorchDispatchMode", object)):  # type: ignore[misc]
    """A mode that sees ATen ops, in its `__torch_dispatch__`."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping it would import it, which takes seconds


class _Watched(threading.local):
    depth = 0


_watched = _Watched()


def is_watched() -> bool:
    """Whether the caller is part of a step that cellfuse watches, and so must keep to torch ops."""
    return _watched.depth > 0


def has_users_hooks() -> bool:
    """Whether saved tensors go through hooks that may change their values. Torch's own hooks don't."""
    pair = top_hooks()
    return pair is not None and not str(getattr(pair[0], "__module__", "")).startswith("torch.")


def has_saving_hooks() -> bool:
    """Whether saved tensors go through any hooks. A checkpoint's count them, and run the same code again."""
    return top_hooks() is not None


def undone(run: Callable[[], Result], undo: Callable[[], None]) -> Result:
    """Call `run` and then `undo`, which is called again if anything is raised."""
    try:
        try:
            return run()
        finally:
            undo()
    except BaseException as error:
        frames.close_context_managers(error)
        undo()
        raise


def watch(run: Callable[[], Result], function_mode: Any, dispatch_mode: Any = None) -> Result:
    """Call `run` under a `TorchFunctionMode` and, if one is given, a `DispatchMode`."""
    functions, depth = _functions.read(), _watched.depth

    def enter() -> Result:
        _watched.depth = depth + 1
        dynamo.pause(id(functions))
        _functions.push(function_mode)
        return run() if dispatch_mode is None else _seeing_every_op(run, dispatch_mode)

    def leave() -> None:
        _functions.write(functions)
        dynamo.resume(id(functions))
        _watched.depth = depth

    return undone(enter, leave)


def _seeing_every_op(run: Callable[[], Result], mode: DispatchMode) -> Result:
    is_caching, is_optimising = torch.is_autocast_cache_enabled(), _optimises_scripts()

    def enter() -> Result:
        torch.set_autocast_cache_enabled(False)  # or the cast of a weight would hide the weight
        _optimise_scripts(False)  # or TorchScript differentiates by itself, out of sight
        _bypass_compiled_code(True)
        return under(mode, run)

    def leave() -> None:
        torch.set_autocast_cache_enabled(is_caching)
        _optimise_scripts(is_optimising)
        _bypass_compiled_code(_has_user_mode())

    return outside_checkpoints(lambda: undone(enter, leave))


def under(mode: DispatchMode, run: Callable[[], Result]) -> Result:
    """Call `run` with `mode` as the innermost one."""
    modes = _dispatches.read()

    def enter() -> Result:
        _dispatches.push(mode)
        return run()

    return undone(enter, lambda: _dispatches.write(modes))


def is_checkpointed() -> bool:
    """Whether a non-reentrant checkpoint is going to repeat what runs now, or is repeating it."""
    if not (hooks := top_hooks()):
        return False
    is_selective = any(isinstance(mode, _SELECTIVE_CHECKPOINTS) for mode in _dispatches.read())
    return is_selective or "checkpoint" in (getattr(hooks[0], "__module__", None) or "")


def save_marker(*sizes: int) -> None:
    """Make the checkpoint raise an error unless its other run saves the same marker at the same point."""
    pack, unpack = top_hooks()
    packed = pack(torch.empty(0, 7, 11, *sizes, device="cpu"))  # a shape that nothing else is likely to have
    # Only what is still alive gets compared, and the hook lives as long as anything that was saved.
    getattr(unpack, "__dict__", {}).setdefault("cellfuse_markers", []).append(packed)


def outside_checkpoints(run: Callable[[], Result]) -> Result:
    """Call `run`, hidden from saved-tensor hooks and selective checkpoints.

    A checkpoint needs its second run to repeat the first, op for op. But a step is recorded in the first
    and only recognised in the second.
    """
    if not (top_hooks() or _dispatches.size()):
        return run()
    modes, hooks = _dispatches.read(), list[Any]()

    # Hooks can only be read by popping them. Each move is one call of C code, which nothing interrupts.
    def enter() -> Result:
        hooks.extend(map(operator.itemgetter(0), zip(iter(top_hooks, None), iter(_pop_hooks, 0))))
        _dispatches.write([mode for mode in modes if not isinstance(mode, _SELECTIVE_CHECKPOINTS)])
        return run()

    def leave() -> None:
        taken = map(list.pop, itertools.repeat(hooks, len(hooks)))
        collections.deque(itertools.starmap(_push_hooks, taken), maxlen=0)
        _dispatches.write(modes)

    return undone(enter, leave)


def keeps_grad_mode(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """For a function that enters `no_grad` or the like, which an interrupt can leave switched on."""

    @functools.wraps(function)
    def guarded(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        is_enabled = torch.is_grad_enabled()
        try:
            return function(*args, **kwargs)
        except BaseException:
            torch.set_grad_enabled(is_enabled)
            raise

    return guarded
