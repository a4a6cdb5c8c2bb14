"""Contractions, convolutions and gathers on the Triton back end."""

import torch
import torch.nn.functional as F
from oracle import check_scan, randn, weight

import cellfuse
from cellfuse.device import observer
from cellfuse.device.backend import LoopPlan

T, B = 3, 2


def test_contractions():
    left = weight(3, 3)

    def step(x, m):
        m = torch.tanh(left @ m @ (m.mT @ x))
        return (m.flatten(1)[:, None] @ x.flatten(1)[..., None])[:, 0], m

    check_scan(step, randn(T, B, 3, 2), randn(B, 3, 2), left, backend="triton", lengths=[3, 2])


def test_a_convolution():
    filters, bias = weight(2, 2, 3), randn(2)

    def step(x, h):
        return torch.tanh(F.conv1d(torch.cat([x, h], 2), filters, bias, stride=2, padding=1))

    check_scan(step, randn(T, B, 2, 3), randn(B, 2, 3), (filters, bias), backend="triton", recompute=True)


def test_gathers():
    table = randn(5, 3)

    def step(x, h):
        index = (h.sin().abs() * 2.99).long()
        return torch.tanh(x + table[index[:, 0] + 2] + h.gather(1, index))

    check_scan(step, randn(T, B, 3), randn(B, 3), table, backend="triton", reverse=True)


def test_memories_of_several_lengths():
    for length in (3, 5):
        memory = randn(B, length, 2)

        def step(x, h, memory=memory):
            return x + ((memory @ h[..., None]).softmax(1) * memory).sum(1)

        check_scan(step, randn(T, B, 2), randn(B, 2), memory, backend="triton")


def test_scatters():
    sources, targets = torch.tensor([[16, 3, 3], [5, 16, 5]])

    def step(x, h):
        return x.index_add(1, targets, h[:, sources]).sin()

    check_scan(step, randn(2, B, 17), randn(B, 17), backend="triton", lengths=[2, 1])
    check_scan(step, randn(2, B, 17, 2), randn(B, 17, 2), backend="triton")


def test_slabs_that_fill_several_tiles():
    keys, w = randn(B, 3, 5, 20), weight(20, 20)

    def step(x, h):
        z = (keys + (h @ w)[:, None, None]).tanh()
        along_each_axis = (
            z.sum(3).cumsum(2).sin().sum((1, 2))[:, None],
            z.amax(2).sum(1),
            z.cumsum(1).mean((1, 2)),
        )
        return x + sum(along_each_axis) / 9

    check_scan(step, randn(2, B, 20), randn(B, 20), (keys, w), backend="triton")


def test_a_maximum_over_values_that_depend_on_a_sum_is_not_saved():
    """Two kernels may add up in different orders, and backward would then not find it among them."""
    keys, h, xs = randn(B, 30, 8), randn(B, 30), randn(2, B, 30)

    def saved(centre):
        def step(x, h):
            return x + ((h - centre(h))[..., None] + keys).tanh().amax(-1)

        check_scan(step, xs, h, keys, backend="triton")
        with observer.listening() as events:
            cellfuse.scan(step, xs, h, backend="triton", strict=True)
        job = next(event.job for event in events if isinstance(event, LoopPlan))
        return [node.op for node in job.programs.tape]

    assert saved(lambda h: h.mean(1, keepdim=True)) == [] and saved(lambda h: h[:, :1]) == ["max"]
