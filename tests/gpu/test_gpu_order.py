"""`order_loop` on statements written by hand."""

from cellfuse.gpu.emit.order import order_loop
from cellfuse.gpu.emit.source import Access, Statement


def touch(text, buffer, owner="own", shift=0, period=None, phase=0):
    return Statement([text], [Access(buffer, (0, 8), owner, "=" not in text, shift, period, 8)], phase)


def ordered(step, entry=(), members=2, room=100):
    return [[own.lines[0] for own in part] for part in order_loop([*entry], step, [], members, room)]


def elman():
    return [
        touch("b = load(bias)", "bias"),
        touch("x = load(xs + position)", "x"),
        touch("h = load(ring + position)", "h", owner=None, period=2),
        Statement(["z = dot(h) + x + b"]),
        touch("store(ys + position, z)", "y"),
        touch("store(ring + position + 1, z)", "h", shift=1, period=2),
    ]


def test_only_what_others_need_comes_before_the_arrival():
    before, step = ordered(elman(), [touch("store(ring + first)", "h", period=2)])
    assert [line for line in before if "barrier" not in line] == [
        "b = load(bias)",
        "store(ring + first)",
        "arrive",
        "x_next = load(xs + first)",
    ]
    assert step == [
        "x = x_next",
        "wait",
        "h = load(ring + position)",
        "z = dot(h) + x + b",
        "store(ring + position + 1, z)",
        "arrive",
        "store(ys + position, z)",
        "x_next = load(xs + ahead)",
    ]


def test_one_member_needs_only_a_barrier_of_its_threads():
    step = ordered(elman(), members=1, room=0)[1]
    assert step.count("tl.debug_barrier()") == 1 and "wait" not in step and "x = load(xs + position)" in step


def test_loads_come_first_after_a_barrier():
    step = [touch("store(r + position)", "r", period=2)]
    for name in "ab":
        step += [touch(f"{name} = load(r + position)", "r", period=2), touch(f"store({name}s, {name})", name)]
    assert [line[:4] for line in ordered(step, members=1)[1] if "barrier" not in line][1:3] == [
        "a = ",
        "b = ",
    ]
    assert [line[:4] for line in ordered(step, members=1, room=8)[1] if "barrier" not in line][1:3] == [
        "a = ",
        "stor",
    ]


def test_a_program_does_not_wait_for_a_load_before_it_arrives():
    """The load of `g` must precede a later store, but another barrier sees to that."""
    step = [
        touch("g = load(gs + position)", "g", None, period=2),
        touch("h = load(hs + position)", "h", None, period=2),
        touch("store(gs + position + 1, g + h)", "g", shift=1, period=2),
        touch("k = load(gs + position + 1)", "g", None, shift=1, period=2, phase=1),
        touch("store(hs + position + 1, k)", "h", shift=1, period=2, phase=1),
    ]
    lines = ordered(step)[1]
    assert [lines[i - 1][:5] for i, line in enumerate(lines) if line == "arrive"] == ["store"] * 2


def test_a_record_that_every_step_reuses_costs_a_second_barrier():
    def exchange(period):
        store = touch("store(g + position)", "g", period=period)
        return ordered([store, touch("g = load(g + position)", "g", None, period=period, phase=1)])[1]

    assert [exchange(period).count("wait") for period in (None, 2, 1)] == [1, 1, 2]
