"""`explain`: what the compiler makes of a call, for people to read."""

from collections.abc import Iterable
from typing import Any

import torch

from cellfuse.backends.llvm import kernel
from cellfuse.capture.watch import Snapshot
from cellfuse.errors import Refusal
from cellfuse.ir.node import Node, walk
from cellfuse.ir.text import show
from cellfuse.nn.recurrent import Recurrent
from cellfuse.plan.kernel import Blueprint
from cellfuse.plan.schedule import Phase
from cellfuse.runtime import observer
from cellfuse.runtime.bridge import saved_sizes
from cellfuse.runtime.driver import Job
from cellfuse.runtime.pipeline import Mode
from cellfuse.runtime.scan import scan


class Report(str):
    """Text that shows itself unquoted at a prompt."""

    def __repr__(self) -> str:
        return str(self)


def explain(module_or_step: Any, /, *args: Any, **kwargs: Any) -> str:
    """Make a call, and report how it ran instead of its result.

    Give a cellfuse module with the arguments of its `forward`, or a step with those that `scan` takes
    after it. The report tells what runs before, in and after the loop, the algorithm and why the others
    lost, what is saved for backward, and at its end the generated source. Its layout may change.
    """
    is_module = isinstance(module_or_step, (torch.nn.RNNBase, Recurrent))
    snapshot = Snapshot(module_or_step)
    with observer.listening() as events, torch.random.fork_rng(devices=[]):
        module_or_step(*args, **kwargs) if is_module else scan(module_or_step, *args, **kwargs)
    lines, count = [], 0
    sources: dict[str, tuple[str, str]] = {}
    for event in events:
        if isinstance(event, Refusal):
            lines += ["Runs as the plain loop: " + str(event), ""]
        elif isinstance(event, observer.Outside):
            for when, nodes in (("Before", event.before), ("After", event.after)):
                if nodes:
                    lines += [f"{when} the loop, by torch, for the whole sequence: {_torch_ops(nodes)}", ""]
        elif isinstance(event, tuple):
            job, mode = event
            count += 1
            lines += _loop(count, job, mode, sources)
        elif callable(event):
            event()
            snapshot.restore()
    for blueprint_text, (title, source) in sources.items():
        lines += [f"Graph of {title}:", blueprint_text, "", f"LLVM source of {title}:", source]
    return Report("\n".join(lines or ["Runs in torch's own operations; no kernel is used."]))


def _torch_ops(roots: Iterable[Node]) -> str:
    names = [str(node.attr.op.func) for node in walk(roots) if node.op == "foreign"]
    return ", ".join(dict.fromkeys(names)) or "a copy of an input"


def _loop(number: int, job: Job, mode: Mode, sources: dict[str, tuple[str, str]]) -> list[str]:
    plan, timeline, loop = job.plan, job.timeline, job.loop
    lines = [
        f"Loop {number}: T={timeline.steps}, B={timeline.rows}, {loop.dtype}{', in reverse' * job.reverse}",
        f"  Algorithm: {plan.algorithm}; {plan.teams} team(s) of {plan.variant.members} thread(s), "
        f"blocks of {plan.block_steps} steps × {plan.group_rows} rows, "
        f"vectors of {loop.target.machine.lanes(loop.dtype.itemsize)} on {loop.target.cpu}",
        *(f"    {reason}" for reason in plan.reasons),
    ]
    kernels = {"forward": mode.blueprint(plan.variant)}
    if any(mode.differentiable):
        kernels["backward"] = mode.blueprint(plan.variant, mode.differentiable)
    for name, blueprint in kernels.items():
        lines += [f"  {name.capitalize()}:", *_stages(blueprint)]
        if (text := show(blueprint.program)) not in sources:
            sources[text] = f"loop {number}, {name}", str(kernel.emit(blueprint, loop.target))
    return [*lines, *_saved(job, mode), ""]


def _stages(blueprint: Blueprint) -> list[str]:
    replay = "replay of the " if blueprint.is_backward else ""
    titles = {"before": "before the loop", "loop": f"in the {replay}loop", "after": "after the loop"}
    titles["gradient loop"] = "in the gradient loop"
    lines = []
    for stage in blueprint.schedule.stages:
        lines.append(f"    {titles.get(stage.name, stage.name)}:")
        lines += [f"      {line}" for phase in stage.phases for line in _phase(phase)]
    if sums := blueprint.accumulators:
        lines.append(
            "    weight gradients, for each block: " + ", ".join(f"{a.matrix.k}×{a.matrix.n}" for a in sums)
        )
    return lines


def _phase(phase: Phase) -> list[str]:
    lines = ["barrier"] * phase.barrier
    for product in phase.products:
        widths = " + ".join(str(part.attr[0].n) for part in product.parts)
        lines.append(f"product {product.depth} → {widths}")
    for sweep in phase.sweeps:
        ops = [node.op for node in sweep.nodes] + [w.combine for w in sweep.writes if w.axis >= 0]
        counted = [f"{op} ×{ops.count(op)}" if ops.count(op) > 1 else op for op in dict.fromkeys(ops)]
        lines.append(f"over {list(sweep.shape)}: {', '.join(counted) or 'copy'}")
    return lines


def _saved(job: Job, mode: Mode) -> list[str]:
    itemsize, (tape, checkpoints) = job.loop.dtype.itemsize, saved_sizes(job, mode)
    if not tape + checkpoints:
        return ["  Saved for backward: nothing"]
    lines = [f"  Saved for backward: {(tape + checkpoints) * itemsize:,} bytes"]
    for node in mode.tape:
        size = node.size * job.timeline.tokens * itemsize
        lines.append(f"    {node.op} {list(node.shape)}, for every token: {size:,} bytes")
    for node in mode.checkpointed:
        size = checkpoints // mode.checkpoint_size * node.size * itemsize
        lines.append(
            f"    {node.attr} {list(node.shape)}, every {job.plan.block_steps} steps: {size:,} bytes"
        )
    return lines
