"""Calls that a non-reentrant checkpoint repeats.

The checkpoint pairs the tensors that its two runs save by their order, so both must take the same route. A
step that fills a cache may not, as only the first run sees it change something. Where the cache makes no
difference to the step, it is filled before the call starts. Any other such call saves a marker.
"""

import torch

from cellfuse.compat.stacks import outside_checkpoints
from cellfuse.run.call import Call
from cellfuse.run.plain import PlainLoop
from cellfuse.run.tracer import Tracer
from cellfuse.run.unsteady import on_first_input
from cellfuse.run.watcher import Watcher


def fills_a_cache(watcher: Watcher, is_unsteady: bool) -> bool:
    """Whether the first step changes something that the first step of a next call would leave alone."""
    has_begun = watcher.has_effects(0)
    is_rehearsed = is_unsteady and watcher.call.needs_rows  # so none of its steps has been kept
    if not (has_begun or is_rehearsed) or not watcher.snapshot.can_undo():
        return False

    def rehearse() -> bool:
        again, effects = on_first_input(watcher.call, 1), [True] * has_begun
        try:
            while effects in ([], [True]):
                again.loop.rewind()
                again.loop.advance(again.record)
                effects.append(again.has_effects(-1))
        except Exception:  # the step may need gradients, or never meet its first state twice
            return False
        finally:
            again.undo()
        return effects == [True, False]

    with torch.no_grad():
        return outside_checkpoints(rehearse)


def fill_ahead(call: Call) -> bool:
    """Fill the step's cache, if its first two steps have the same graph. Returns whether they do."""
    tracer = Tracer(PlainLoop(call))
    try:
        tracer.run()
    except Exception:  # the call itself will raise what is an error
        tracer.undo()
        return False
    return True
