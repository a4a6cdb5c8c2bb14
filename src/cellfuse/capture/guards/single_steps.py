"""Confirm the script of a call that has only one step.

A script is trusted once two steps in a row have agreed, since that shows state which no snapshot sees. A call
of one step has no second, so its step is compared with that of the call before.
"""

import weakref
from collections.abc import Hashable, Iterable

from torch import Tensor, nn

from cellfuse.capture.guards.snapshot import Snapshot

MAX_OPENINGS = 512
_last: dict[Hashable, tuple[Hashable, list["weakref.ref[Tensor]"]]] = {}


def repeats_last(opening: Hashable, calls: Hashable, outside: Iterable[Tensor], snapshot: Snapshot) -> bool:
    """Whether the last step with this `opening` made the same `calls`.

    Those of its `outside` tensors that come from where the `snapshot` cannot look must be the same too.
    """
    in_tuples = (item for nest in snapshot.objects if isinstance(nest, tuple) for item in nest)
    seen = {*map(id, snapshot.tensors()), *map(id, in_tuples)}
    unseen = [t for t in outside if id(t) not in seen and not isinstance(t, nn.Parameter)]
    last_calls, last_unseen = _last.get(opening, (None, []))
    if len(_last) >= MAX_OPENINGS:
        _last.clear()
    _last[opening] = calls, [*map(weakref.ref, unseen)]
    return calls == last_calls and [id(ref()) for ref in last_unseen] == [*map(id, unseen)]
