"""Take each op of a trace through its rule, and follow its views and writes."""

import itertools
from collections.abc import Callable

import torch

from cellfuse.capture import trace as events
from cellfuse.capture.lowering import checks, surrogates
from cellfuse.capture.lowering.casts import (
    COMPARING,
    HALVES,
    computing_dtype,
    converted,
    is_integer,
    truth,
    with_casts,
)
from cellfuse.capture.lowering.context import Context, NoRule, View
from cellfuse.capture.lowering.foreign import lower_foreign
from cellfuse.capture.lowering.integers import Integers
from cellfuse.capture.lowering.obstacles import Obstacles
from cellfuse.capture.lowering.rows import Value
from cellfuse.capture.lowering.rules import RULES, VIEWS, is_understood
from cellfuse.capture.lowering.unseen import UnseenEdits
from cellfuse.capture.trace import Op, Slot, Trace, facts, fill_of, slot, written
from cellfuse.compat.operators import overload_name
from cellfuse.errors import Refusal
from cellfuse.ir import build
from cellfuse.ir.node import Node, Shape

FLOATS = (torch.float32, torch.float64, *HALVES)
_PRODUCTS = ("mm", "bmm", "mv", "dot", "addmm", "baddbmm", "addmv")
_PLAIN_STATE = "Carry everything that changes in `state`."


class OpLowering:
    """The values of a trace's tensors, op by op. Those of its inputs and states are set beforehand."""

    def __init__(self, trace: Trace, guess: int, buffers: set[Slot]) -> None:
        """`buffers` are results of factories such as `zeros` that count as varying from the start."""
        self.buffers = buffers
        self.trace, self.cx = trace, Context(trace, guess)
        is_wide = self.cx.is_wide
        self.dtype = torch.float64 if is_wide else torch.float32
        # Half precision that the caller chose is a floor. A cast inside a float32 step asks for the rounding.
        given = [*map(slot, range(trace.inputs + trace.states)), *trace.outside]
        self.takes_halves = not is_wide and (trace.autocast or any(self.cx.dtype(x) in HALVES for x in given))
        self.product_dtypes: set[torch.dtype] = set()
        self.integers = Integers(self.cx, self.dtype)
        self.made_with_grad: set[Slot] = set()
        self.unwritable: set[Slot] = set()  # memory with an alias that we don't follow
        self.unavailable: set[Slot] = set()
        self.cotangents: list[Node] = []
        self.is_random = False
        self.unseen = UnseenEdits(self.cx)
        self.only_checked = checks.only_checked(trace)
        self.is_in_backward = False  # of a custom Function

    def follow_ops(self) -> None:
        """Raises one `Refusal` for all the ops that are in the way."""
        trace, cx = self.trace, self.cx
        obstacles = Obstacles(cx)
        for index, (op, place) in enumerate(zip(trace.ops, trace.places)):
            cx.op = op
            try:
                self._event(op) if isinstance(op.func, str) else self._op(op, str(place))
            except Refusal as refusal:
                obstacles.add(index, refusal)
                self.unavailable.difference_update(op.outs)
            except Exception:
                if not obstacles.are_upstream(op):
                    raise
                obstacles.pass_over(op)
            obstacles.follow(op)
        obstacles.raise_any()

    def _op(self, op: Op, where: str) -> None:
        cx, about = self.cx, facts(op.func)
        operands, targets = list(op.operands()), written(op.func, op.args, op.kwargs)
        if not self.unavailable.isdisjoint(operands):
            if about.is_view:  # autograd saving it
                self.unavailable.update(filter(None, op.outs))
                return
            raise Refusal("uses an op's internal result", "Compute that value with other operations.")
        if about.name in checks.ASSERTIONS and not self.is_in_backward:
            checks.require(cx, op.args[0], checks.ASSERTIONS[about.name])
            return
        for root in map(cx.invariants.root, targets):
            if root in self.trace.outside and root not in self.trace.fresh():
                raise Refusal("changes a tensor from outside the step", _PLAIN_STATE)
        if any(map(self._is_resized, targets)):
            raise Refusal("resizes a tensor", "Make a new tensor instead.")
        if op.grad and not targets:
            self.made_with_grad.update(filter(None, op.outs))
        self.unseen.note(op)
        if about.is_view:
            self._link_views(op)
        is_sized_like = about.name.startswith("new_") and fill_of(op) is not None
        if not about.is_random and (is_sized_like or not any(map(cx.varies, operands))):
            for target in () if targets and cx.invariants.refill(op) else targets:
                cx.invariants.edit(target)
            if not targets:
                cx.invariants.add(op)
            for out in self.buffers.intersection(op.outs if fill_of(op) is not None else ()):
                batch = cx.guessed(cx.shape(out))
                cx.values[out] = Value(cx.invariants.place(out, batch), batch, cx.shape(out))
            return

        self._check_varying(op)
        if about.is_view and _view_rule(op):
            for out in filter(None, op.outs):
                cx.invariants.bases[out] = op.args[0]
                cx.value(out)  # refuses now what it would refuse later, at this op's line
            return
        self._check_writes(op, targets)
        results = self._apply_rule(op, operands, where)
        for out, value in ((out, value) for out, value in zip(op.outs, results) if out):
            if value is None:
                self.unavailable.add(out)
            elif targets:
                self._write(op, out, self._finished(op, out, value))
            else:
                cx.values[out] = self._finished(op, out, value)
                if about.is_view:
                    self.unwritable |= {out, cx.invariants.root(op.args[0])}

    def _check_varying(self, op: Op) -> None:
        about = facts(op.func)
        if self.cx.is_selection(op):
            raise Refusal(
                "selects by a mask, which gives a shape that depends on values",
                "Assign it through the same mask, as in `x[m] = f(h[m])`, or use `torch.where`.",
            )
        if about.reads_values:
            raise Refusal(
                "hands a tensor's values to Python, or gives a shape that depends on them",
                "Keep tensors of fixed shapes, with a mask for the entries that count.",
            )
        if not any(op.outs) and (about.name not in RULES or self.is_in_backward):
            raise Refusal("has an effect, and returns nothing", "Do that before or after `scan`.")
        if any(isinstance(arg, torch.Generator) for arg in (*op.args, *dict(op.kwargs).values())):
            raise Refusal("draws from a generator of its own", "Use torch's default generator.")
        self.is_random |= about.is_random
        for out in filter(None, op.outs):
            dtype = self.cx.dtype(out)
            if dtype.is_complex or (dtype.is_floating_point and dtype not in FLOATS):
                raise Refusal(f"computes in {dtype}", "Use float32 or float64.")
            if dtype in HALVES and not self.takes_halves:
                raise Refusal(f"rounds to {dtype} in a step of higher precision", "Use autocast instead.")
        if dict(op.kwargs).get("layout") not in (None, torch.strided):
            raise Refusal("makes a tensor that is not dense", "Keep it dense.")
        if about.name in _PRODUCTS:
            self.product_dtypes.add(self.cx.result_dtype())
        if (device := dict(op.kwargs).get("device")) and device.type != self.trace.device.type:
            raise Refusal("moves data to another device", "Return the tensor in y, and move the result.")

    def _is_resized(self, target: Slot) -> bool:
        """A slot has one shape. The recorded tensor shows whether `out=` or `resize_` gave it another."""
        if target.index >= len(self.trace.tensors):
            return False
        now, shape = self.trace.tensors[target.index].shape, self.cx.shape(target)
        about = facts(self.cx.op.func)
        return now != shape and (about.written != ("self",) or about.name.startswith(("resize", "set_")))

    def _check_writes(self, op: Op, targets: list[Slot]) -> None:
        cx, root, about = self.cx, self.cx.invariants.root, facts(op.func)
        inputs = op._replace(kwargs=tuple(pair for pair in op.kwargs if pair[0] not in about.written))
        sources = list(filter(cx.varies, inputs.operands()))
        if targets and not sources and not about.is_random:
            raise Refusal("has an `out` that depends on more than its operands do", "Leave out `out=`.")
        for target, source in itertools.product(targets, sources):
            if (
                source is not target
                and root(source) is root(target)
                and cx.reads_what_it_wrote(target, source)
            ):
                raise Refusal("overwrites elements that it has yet to read", "Clone the source first.")

    def _link_views(self, op: Op) -> None:
        """Keep the way from a base to each view, for reading it after the base has changed."""
        cx, rule = self.cx, _view_rule(op)

        def link(i: int, shape: Shape) -> View:
            def follow(base: Value) -> Value:
                if rule is None:
                    raise Refusal("uses a kind of view that has no rule")
                if 0 in shape:
                    return Value(build.const(0, shape), base.batch, shape)
                return self._in_grad_mode(op, rule(cx, base, op, i, shape))

            return follow

        cx.views.update({out: link(i, cx.shape(out)) for i, out in enumerate(op.outs) if out})

    def _apply_rule(self, op: Op, operands: list[Slot], where: str) -> list[Value | None]:
        cx, about = self.cx, facts(op.func)
        name = about.name if about.name in RULES else about.name.removesuffix("_")
        problem = f"`{about.name}` has no rule"
        # Assigning to `x[tensor(False)]` makes an empty index.
        checked = operands[:1] if name in ("index_put", "index_fill") else operands
        if name not in ("cat", "stack") and any(0 in cx.shape(x) for x in checked):
            raise Refusal("works on an empty tensor")
        if not self.trace.interleaved.isdisjoint(() if name == "stack" else (*operands, *op.outs)):
            return lower_foreign(cx, op, f"{problem} for complex numbers", where)
        if not self.only_checked.isdisjoint(op.outs) and (joined := checks.over_rows(cx, op)):
            return [joined]
        if name in RULES:
            try:
                return self._by_rule(op, name)
            except NoRule as error:
                problem += f" for {error.args[0] if error.args else 'these arguments'}"
        if about.written == ("self",) and hasattr(
            getattr(torch.ops.aten, name, None), overload_name(op.func)
        ):
            op = op._replace(func=getattr(getattr(torch.ops.aten, name), overload_name(op.func)))
        return lower_foreign(cx, op, problem, where)

    def _by_rule(self, op: Op, name: str) -> list[Value | None]:
        """The op's results, with the casts that torch implies on the way in and on the way out."""
        cx = self.cx
        if not is_understood(op, name):
            raise NoRule
        if not any(op.outs):  # it only checks its operands
            RULES[name](cx, *op.args, **dict(op.kwargs))
            return []
        cx.computing_dtype = dtype = computing_dtype(self.trace, op, name)
        is_comparison, result_dtype = name in COMPARING, cx.result_dtype()
        if dtype and not is_comparison and dtype.is_floating_point != result_dtype.is_floating_point:
            raise NoRule("integers or booleans with a floating-point `out`")
        has_integers = self.integers.are_involved(op, name)
        if has_integers and not self.integers.can_follow(op, name):
            raise NoRule("integers")
        args, kwargs = with_casts(self.trace, op, dtype)
        result = RULES[name](cx, *args, **kwargs)
        results = [result] if isinstance(result, Value) else list(result)
        if has_integers:
            self.integers.guard_results(name, args, results[0].node)

        def stored(value: Value, out: Slot) -> Value:
            node, dtypes = value.node, (None if is_comparison else dtype, cx.dtype(out))
            if torch.float32 in dtypes:
                node = converted(node, torch.float64, torch.float32, cx.is_wide)
            is_mask = dtypes[0] is torch.bool and out is op.outs[0]  # a second result holds indices
            return value._replace(node=truth(node) if is_mask else node)

        return [stored(value, out) if value and out else None for value, out in zip(results, op.outs)]

    def _in_grad_mode(self, op: Op, value: Value) -> Value:
        if op.grad or not self.trace.grad:
            return value
        return value._replace(node=build.pointwise("detach", value.node))

    def _finished(self, op: Op, out: Slot, value: Value) -> Value:
        """A rule's result in the shape and grad mode of the tensor that torch made."""
        cx = self.cx
        if value.shape != cx.shape(out):
            value = cx.reshaped(value, cx.shape(out))
        return self._in_grad_mode(op, value) if cx.dtype(out).is_floating_point else value

    def _write(self, op: Op, target: Slot, value: Value) -> None:
        root = self.cx.invariants.root(target)
        if root in self.unwritable:
            raise Refusal("writes to memory that has another view", "Make a new tensor instead.")
        if self.unseen.is_unseen(target):
            self.unseen.write(target, value)
            return
        if self.trace.grad and not op.grad and root in self.made_with_grad:
            if target is not root or not self.cx.varies(root) or self.trace.has_functions:
                raise Refusal("changes a tensor behind autograd's back", "Make a new tensor instead.")
            g = build.cotangent(-1, value.node.shape)  # autograd saw no change, so gradients pass as they are
            value = value._replace(
                node=build.surrogate(value.node, g, [(self.cx.place(root, value.batch), g)])
            )
        if op.grad:
            self.made_with_grad.add(root)
        if not op.grad and self.trace.grad and target is not root:
            raise Refusal("writes through a view under no_grad", "Make a new tensor instead.")
        self.cx.write(target, value)
        if target is not root and is_integer(self.cx.dtype(root)):  # its parts are joined as floats
            self.integers.guard(self.cx.value(root).node, torch.int64)

    def _event(self, op: Op) -> None:
        cx = self.cx
        if op.func == events.UNSUPPORTED:
            raise Refusal(*op.args)
        if op.func == events.READ and cx.varies(op.args[0]):
            raise Refusal(
                f"`{op.args[1]}` hands a tensor's values or history to Python", "Keep to torch operations."
            )
        if op.func == events.CHECK:
            checks.require(cx, *op.args)
        if op.func == events.REBOUND:
            (tensor, data), (new,) = op.args, filter(None, op.outs)
            if tensor in cx.invariants.bases or not cx.varies(tensor):
                raise Refusal(
                    "it assigns to the `data` of a view or a constant", "Make a new tensor instead."
                )
            cx.values[new] = self.unseen.rebound(tensor, data)
            self.unwritable |= {new, cx.invariants.root(data)}
        if op.func in (events.BACKWARD, events.GRADIENTS):
            self.is_in_backward = op.func == events.BACKWARD
        if op.func == events.RECOMPUTED and cx.varies(op.args[0]):
            cx.wrap(op.args[0], lambda node: build.pointwise("recomputed", node))
        if op.func == events.BACKWARD:
            self.cotangents.append(surrogates.open_backward(cx, op, len(self.cotangents)))
        if op.func == events.GRADIENTS:
            for name, value in surrogates.close_backward(cx, op, self.cotangents[-1]).items():
                if name in cx.invariants.bases:
                    self.unwritable |= {name, cx.invariants.root(name)}
                    del cx.invariants.bases[name]
                cx.values[name] = value
                self.made_with_grad.add(name)


def _view_rule(op: Op) -> Callable[[Context, Value, Op, int, Shape], Value] | None:
    name = facts(op.func).name.rstrip("_")
    return VIEWS.get(name) if is_understood(op, name) else None
