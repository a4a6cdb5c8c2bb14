"""A long kernel is divided into functions of a bounded length, and computes the same."""

import ctypes
import re
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from oracle import check_scan, randn, weight

from cellfuse.cpu.launch import kernels
from cellfuse.cpu.llvm import jit, pieces, target
from cellfuse.cpu.llvm.builder import I64, Function, Module

LONGEST = 60


@contextmanager
def short_pieces():
    """Gives the length of each function of the kernels that are compiled meanwhile."""
    lengths = []
    with (
        mock.patch.multiple(pieces, LONGEST=LONGEST, PIECE=25),
        mock.patch("cellfuse.device.cache.read", return_value=None),
        mock.patch.object(jit, "compile_object", wraps=jit.compile_object) as compiler,
    ):
        yield lengths
    for call in compiler.call_args_list:
        lengths += [
            text.count("\n") for text in re.findall(r"define void @kernel.*?^}", call.args[0], re.M | re.S)
        ]


@pytest.mark.parametrize("algorithm", ["small_h", "persistent"])
def test_a_kernel_in_many_pieces_matches_the_plain_loop(algorithm):
    """Its products, sums, contractions and barriers all keep something from one statement to a later one."""
    w, v = weight(38, 38), weight(38)

    def step(x, h):
        z = (h @ w + x).tanh()
        m = (z - z.mean(1, keepdim=True) * v).view(-1, 2, 19)
        return ((m @ m.mT).sigmoid() @ m).flatten(1).cumsum(1).sin()

    with short_pieces() as lengths:
        check_scan(step, randn(4, 3, 38), randn(3, 38), (w, v), algorithm=algorithm, lengths=[4, 1, 3])
    assert len(lengths) > 50


def test_no_function_grows_with_the_step():
    def step(x, h):
        for _ in range(60):
            h = x - 0.5 * h.abs()
        return h

    with short_pieces() as lengths, torch.no_grad():
        check_scan(step, randn(3, 1, 7), randn(1, 7), threads=1)
    # Each line may get a load and a store beside it.
    assert sum(lengths) > 1000 and max(lengths) < 3 * LONGEST


def test_values_variables_and_arrays_reach_later_pieces():
    def expected(count):
        total = 0
        for i in range(count):
            total += sum(i ^ n for n in range(40)) + 7 * (i % 2 == 0) + i
        return total

    def generate():
        fn = Function(Module(True), "total", (I64,))
        (words,) = fn.arguments
        total = fn.variable(0)
        with fn.loop(0, words[0]) as i:
            array, extra = fn.stack(I64, 2), fn.variable(0)
            chosen = (i > 1).select(array, array + 1)
            chosen[0] = i
            with fn.when((i & 1).eq(0)), fn.apart():
                extra.value = fn.value(7)
            for term in [i ^ n for n in range(40)]:
                total.value += term
            total.value += extra.value + chosen[0]
        words[1] = total.value
        pieces.divide(fn)
        assert len(fn.module.functions) > 5
        return fn.module

    with mock.patch.multiple(pieces, LONGEST=LONGEST, PIECE=25):
        module = generate()
    (address,) = kernels.load(str(module), target.host(), lambda: module, ["total"])
    words = (ctypes.c_int64 * 2)(5, 0)
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address)(words)
    assert words[1] == expected(5)
