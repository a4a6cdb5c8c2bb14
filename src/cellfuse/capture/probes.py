"""Check, on first use, what capture assumes of torch and would not notice by itself if it changed.

A probe records a tiny step and looks at the outcome. If one fails, the steps that rely on it run as the plain
loop. So a future torch can cost speed, but not correctness.
"""

import enum
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cellfuse.capture.lowering.lower import lower
from cellfuse.capture.recording import functions
from cellfuse.capture.recording.aliases import Memory
from cellfuse.capture.recording.recorder import Recorder
from cellfuse.capture.trace import facts
from cellfuse.compat import modes, private
from cellfuse.errors import Incompatibility, Refusal
from cellfuse.ir.node import Op, Role, walk

Step = Callable[[Tensor, Tensor], Tensor]


class Reliance(enum.Enum):
    """Who relies on an assumption."""

    ALL = "every kernel, the stock modules' too"
    STEPS = "steps that users write"
    TRAINING = "those of them that run with grad mode on"
    FUNCTIONS = "those that may apply a custom Function"

    __hash__ = object.__hash__  # every call looks one up, and an enum's own hash is Python code


def _ones(*shape: int) -> Tensor:
    return torch.ones(shape, dtype=torch.float32)


def _record(step: Step, kind: type[Recorder] = Recorder) -> Any:
    x, h = _ones(2, 3), _ones(2, 3)
    if kind is not Recorder:
        x, h = functions.needing_gradients([x, h])
    recorder = kind([x], [h], rows=2)
    new = recorder.watch(lambda: step(x, h))
    recorder.finish([], [new])
    return recorder


def _graph(recorder: Recorder) -> set[str | Role]:
    """The ops that the new state comes from, and the roles of their inputs."""
    return {node.role or node.op for node in walk(lower(recorder.trace).step.next)}


def _is_refused(step: Step) -> bool:
    recorder = _record(step)
    try:
        lower(recorder.trace)
        Memory(recorder.trace).check()
    except Refusal:
        return True
    return False


def _sees_operations() -> bool:
    w, expected = _ones(3, 3), {"tanh", "add", "matmul", Role.TOKEN, Role.STATE, Role.SHARED}
    graphs = []
    for is_inference in (False, True):
        with torch.inference_mode(is_inference):
            graphs.append(_graph(_record(lambda x, h: torch.tanh(x + F.linear(h, w)))))
    return all(expected <= graph for graph in graphs)


def _sees_autocast() -> bool:
    torch.set_autocast_enabled("cpu", True)
    try:
        with modes.without_autocast():
            is_off = (_ones(1, 1) @ _ones(1, 1)).dtype is torch.float32
        return is_off and modes.is_any_autocast_enabled()
    finally:
        torch.set_autocast_enabled("cpu", False)


def _sees_edits() -> bool:
    def step(x: Tensor, h: Tensor) -> Tensor:
        z = x.exp()
        z[:, 1:].mul_(h.data[:, 1:])
        return z

    return {"exp", "mul", "detach", Role.STATE} <= _graph(_record(step))


def _sees_reads() -> bool:
    scale = _ones(1)[0]
    readers: list[Callable[[Tensor], Any]] = [Tensor.item, Tensor.tolist, Tensor.numpy, bool]
    readers += [
        lambda t: torch.tensor([t]),
        lambda t: len(t.nonzero()),
        lambda t: _ones(2).tensor_split(t.long()[None]),
    ]
    for read in readers:
        recorder = _record(lambda x, h, read=read: (read(scale), x + h)[1])  # type: ignore[misc]
        if recorder.script.is_complete and lower(recorder.trace).origins is not None:
            return False
    return _is_refused(lambda x, h: x + h.tolist()[0][0]) and _is_refused(
        lambda x, h: x + h.tensor_split(x.long()[:, 0], 1)[0]
    )


def _sees_draws() -> bool:
    own = torch.Generator()
    ops = _record(lambda x, h: h.clone().bernoulli_(0.5, generator=own)).trace.ops
    return any(facts(op.func).is_random for op in ops)


def _sees_autograd_methods() -> bool:
    uses: list[Callable[[Tensor], Any]] = [
        lambda z: z.register_hook(print),
        lambda z: z.retain_grad(),
        lambda z: z.detach_(),
        lambda z: z.grad_fn,
        lambda z: setattr(z, "data", z.double()),
    ]
    w = _ones(3).requires_grad_()
    return all(
        _is_refused(lambda x, h, use=use: (use(z := h * w), z)[1])  # type: ignore[misc]
        for use in uses
    ) and bool(_record(lambda x, h: x if h.requires_grad else h).calls.queries)


def _sees_grad_mode() -> bool:
    def step(x: Tensor, h: Tensor) -> Tensor:
        with torch.no_grad():
            return h.exp()

    return "detach" in _graph(_record(step)) and "detach" not in _graph(_record(lambda x, h: h.exp()))


class _Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return -gradient


class _Surrogate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, name: str, x: Tensor, h: Tensor) -> Tensor:
        ctx.save_for_backward(x, y := h.exp())
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor, Tensor]:
        x, y = ctx.saved_tensors
        return None, gradient * x.sin(), gradient * y.cos()


_APPLICATIONS: list[Step] = [lambda x, h: _Surrogate.apply("", x, h), lambda x, h: _Reversal.apply(h)]


def _notices_functions() -> bool:
    return all(_record(step).calls.may_have_functions for step in _APPLICATIONS)


def _records_backwards() -> bool:
    expected: list[dict[Role, set[Any]]] = [
        {Role.TOKEN: {"sin", Role.TOKEN}, Role.STATE: {"cos", "exp", Role.STATE}},
        {Role.STATE: {"neg"}},
    ]
    for step, gradients in zip(_APPLICATIONS, expected):
        functions.add_backwards(recorder := _record(step, functions.AutogradRecorder))
        (surrogate,) = [node for node in walk(lower(recorder.trace).step.next) if node.op is Op.SURROGATE]
        pairs = zip(surrogate.args[1::2], surrogate.args[2::2])
        found = {x.role: {node.role or node.op for node in walk([g])} for x, g in pairs}
        if found.keys() != gradients.keys() or not all(gradients[x] <= found[x] for x in gradients):
            return False
    return True


PROBES: dict[Reliance, dict[str, Callable[[], bool]]] = {
    Reliance.ALL: {"see a step's operations": _sees_operations, "follow autocast": _sees_autocast},
    Reliance.STEPS: {
        "see edits through views": _sees_edits,
        "see Python read a tensor's values": _sees_reads,
        "tell which operations are random": _sees_draws,
    },
    Reliance.TRAINING: {
        "see hooks and other uses of autograd": _sees_autograd_methods,
        "see `no_grad`": _sees_grad_mode,
        "notice a custom autograd.Function": _notices_functions,
    },
    Reliance.FUNCTIONS: {"record the backward of a custom autograd.Function": _records_backwards},
}
_faults: dict[Reliance, str | None] = {}


def check(reliance: Reliance) -> None:
    """Raises `Incompatibility` if an assumption of this kind does not hold."""
    if reliance not in _faults:
        # A new thread has none of the caller's modes, hooks and settings.
        thread = threading.Thread(target=lambda: _faults.setdefault(reliance, _fault(reliance)))
        try:
            thread.start()
            thread.join()
        except RuntimeError:  # no thread can be started, as at exit
            raise Refusal("no thread can be started to check this torch") from None
    if fault := _faults[reliance]:
        remedy = "Upgrade cellfuse, or use an earlier torch."
        raise Incompatibility(f"with torch {torch.__version__} cellfuse cannot {fault}", remedy)


def _fault(reliance: Reliance) -> str | None:
    if private.missing:
        return f"find {private.missing[0]}"
    for ability, probe in PROBES[reliance].items():
        try:
            if not probe():
                return ability
        except Exception as error:
            return f"{ability} ({error!r:.200})"
    return None
