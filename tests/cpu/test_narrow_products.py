"""Products whose weights are int8 or bfloat16, in each form that this processor can run or stand in for."""

import re

import pytest
import torch
from oracle import machine
from torch import nn
from torch.testing import assert_close

import cellfuse
from cellfuse.cpu.llvm import jit, target
from cellfuse.cpu.plan.machine import Machine
from cellfuse.cpu.routines import dots
from cellfuse.cpu.routines.library import Library
from cellfuse.ir.precision import Precision

DEPTH, WIDTH = 1031, 150  # neither fills its last word, vector or panel, and the depth outlasts a run
# VPDPBUSD as Intel's manual defines it: each lane adds four products of an unsigned byte and a signed one.
VPDPBUSD = """
define internal <16 x i32> @vpdpbusd(<16 x i32> %sums, <16 x i32> %first, <16 x i32> %second) noinline {
  %a = bitcast <16 x i32> %first to <64 x i8>
  %b = bitcast <16 x i32> %second to <64 x i8>
  %unsigned = zext <64 x i8> %a to <64 x i32>
  %signed = sext <64 x i8> %b to <64 x i32>
  %products = mul <64 x i32> %unsigned, %signed
  %s0 = add <16 x i32> %sums, zeroinitializer
"""
for i in range(4):
    picks = ", ".join(f"i32 {4 * lane + i}" for lane in range(16))
    VPDPBUSD += f"  %p{i} = shufflevector <64 x i32> %products, <64 x i32> poison, <16 x i32> <{picks}>\n"
    VPDPBUSD += f"  %s{i + 1} = add <16 x i32> %s{i}, %p{i}\n"
VPDPBUSD += "  ret <16 x i32> %s4\n}\n"


def with_plain_vpdpbusd(source, processor, compile_object=jit.compile_object):
    if (name := "llvm.x86.avx512.vpdpbusd.512") in source:
        source = re.sub(f"declare .*{name}.*", VPDPBUSD, source).replace(name, "vpdpbusd")
    return compile_object(source, processor)


# A form, or None for the one that this processor gets, with the bytes and the number of its registers.
FORMS = {
    "own": (None, *target.host().machine[:2]),
    "16 bytes": (None, 16, 16),
    "VNNI in plain IR": (dots.VNNI, 64, 32),
    "pairs": (dots.BY_PAIRS, 32, 16),
    "halves": (dots.BY_HALVES, 32, 16),
    "generic with few registers": (dots.GENERIC, 16, 8),
}


@pytest.fixture(params=FORMS)
def dot(request, monkeypatch):
    form, *registers = FORMS[request.param]
    if form in (dots.BY_PAIRS, dots.BY_HALVES) and "+avx2" not in target.host().features:
        pytest.skip("needs AVX2")
    cache = (1 << 20) + 64 * (1 + [*FORMS].index(request.param))  # so that each form has kernels of its own
    monkeypatch.setattr(target, "_override", target.host()._replace(machine=Machine(*registers, cache)))
    if form:
        monkeypatch.setattr(dots, "dot_of", lambda _: form)
        monkeypatch.setattr(jit, "compile_object", with_plain_vpdpbusd)
    return dots.dot_of(target.current())


class Product(nn.Module):
    def __init__(self, weight, bias=None):
        super().__init__()
        self.weight = nn.Parameter(weight)
        self.bias = nn.Parameter(torch.zeros(len(weight)) if bias is None else bias)

    def step(self, x, state):
        return nn.functional.linear(x, self.weight, self.bias), state

    def forward(self, x):
        return cellfuse.scan(self.step, x, (), strict=True)[0]


def product(x, weight, bias=None, precision="int8"):
    return cellfuse.freeze(Product(weight, bias), precision=precision)(x)


def test_int8_sums_are_exact(dot):
    """Integers that span the whole range are their own quantisation, also where pairs would overflow."""
    levels = dot.highest - dot.lowest
    weight = torch.randint(-127, 128, (WIDTH, DEPTH)).float()
    weight[:, 0], weight[0], weight[1] = 127, 127, -127
    scales, bias = 2.0 ** torch.randint(-20, 20, (WIDTH, 1)), torch.randint(-9, 9, (WIDTH,)).float()
    for steps in (1, 2, 3, 4, 5, 6, 7, 8, 21):  # each height of a tile
        x = torch.randint(0, levels + 1, (steps, 1, DEPTH)).float()
        x[0], x[..., 1], x[..., 2] = levels, 0, levels
        x[1:] -= torch.randint(0, levels + 1, (steps - 1, 1, 1))
        found = product(x, weight * scales, bias * scales[:, 0]) / scales[:, 0]
        assert_close(found.double(), x.double() @ weight.double().T + bias, rtol=3e-7, atol=1e-3)


def test_int8_rounds_each_row_and_column_to_its_nearest_level(dot):
    levels = dot.highest - dot.lowest
    weight, x = (
        torch.randn(WIDTH, DEPTH) * torch.rand(WIDTH, 1),
        torch.randn(9, 1, DEPTH) * torch.rand(9, 1, 1),
    )
    x[0], x[1], x[2], weight[3] = x[0].abs() + 1, -x[1].abs() - 1, 0, 0
    step = (weight.double().abs().amax(1, keepdim=True) / 127).clamp(min=1e-30)
    low, high = x.double().amin(2, keepdim=True).clamp(max=0), x.double().amax(2, keepdim=True).clamp(min=0)
    scale = ((high - low) / levels).clamp(min=1e-30)
    for values, unit in ((x, scale), (weight, step)):  # float32 may settle a near tie the other way
        values[((values / unit) % 1 - 0.5).abs() < 1e-4] = 0
    expected = ((x / scale).round() * scale) @ ((weight / step).round() * step).T
    assert_close(product(x, weight).double(), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_in_int8_what_is_not_finite_spoils_its_own_results(dot, value):
    weight, x = torch.randn(WIDTH, DEPTH), torch.randn(4, 1, DEPTH)
    weight[5, 7] = x[1, 0, 0] = x[2, 0, -1] = value
    x[3] *= 1e30
    expected = torch.zeros(4, 1, WIDTH, dtype=torch.bool)
    expected[1:3] = expected[..., 5] = True
    assert torch.equal(~product(x, weight).isfinite(), expected)


@pytest.mark.parametrize("lanes", [4, 8, 16])
def test_bfloat16_rounds_only_the_weights(lanes):
    weight, x, bias = torch.randn(WIDTH, DEPTH), torch.randn(9, 1, DEPTH), torch.randn(WIDTH)
    with machine(lanes=lanes):
        for steps in (1, 2, 9):
            found = product(x[:steps], weight, bias, "bfloat16")
            expected = x[:steps].double() @ weight.bfloat16().double().T + bias
            assert_close(found.double(), expected, rtol=0, atol=3e-4)


@pytest.mark.parametrize("precision", ["int8", "bfloat16"])
@pytest.mark.parametrize(("width", "depth"), [(100, 100), (1000, 31), (2, (1 << 16) + 1)])
def test_products_that_are_small_or_too_deep_stay_in_float32(precision, width, depth):
    weight, x = torch.randn(width, depth) * depth**-0.5, torch.randn(3, 1, depth)
    assert_close(
        product(x, weight, None, precision).double(), x.double() @ weight.double().T, rtol=0, atol=1e-4
    )


@pytest.mark.parametrize(("precision", "error"), [("int8", 0.03), ("bfloat16", 0.003)])
@pytest.mark.parametrize("rows", [2, 30])
def test_rows_that_hold_matrices_and_weights_that_lie_the_other_way(precision, error, rows):
    weight, x = torch.randn(DEPTH, WIDTH), torch.randn(2, rows, 3, DEPTH)
    stream = cellfuse.Stream(lambda x, state: (x @ weight, state), (), precision=precision)
    errors = (stream(x) - x @ weight).norm(dim=-1) / (x @ weight).norm(dim=-1)
    assert error / 10 < errors.min() and errors.max() < error


X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
AVX2, AVX512 = "+ssse3,+avx,+avx2,+fma", "+ssse3,+avx,+avx2,+fma,+avx512f,+avx512vl,+avx512bw"


@pytest.mark.parametrize(
    ("triple", "features", "instruction"),
    [
        (X86, f"{AVX512},+avx512vnni", r"vpdpbusd\s.*%zmm"),
        (X86, f"{AVX2},+avxvnni", r"\{vex\}\s+vpdpbusd\s.*%ymm"),
        (X86, AVX512, r"vpmaddubsw\s.*%zmm"),
        (X86, AVX2, r"vpmaddubsw\s.*%ymm"),
        (X86, "+sse2", r"pmullw\s.*%xmm"),
        (ARM, "+neon,+dotprod", r"sdot\s+v\d+\.4s"),
        (ARM, "+neon", r"mul\s+v\d+\.8h"),
    ],
    ids=["AVX-512 VNNI", "AVX-VNNI", "AVX-512", "AVX2", "SSE2", "dot product", "NEON"],
)
def test_each_processor_gets_its_instruction_and_calls_no_library(triple, features, instruction):
    processor = target.described(triple, "x86-64" if triple == X86 else "generic", features)
    routines = Library(processor, Precision(torch.float32, (), (), torch.float32, torch.int8)).routines()
    modules = [generate() for name, generate in routines.items() if re.search("int8|quantise", name)]
    assert len(modules) == 2 + processor.machine.panel_vectors
    text = "\n".join(jit.assembly(str(module), processor) for module in modules)
    assert re.search(instruction, text)
    assert all(name.startswith(("llvm.", "cellfuse_product")) for own in modules for name in own.declarations)
    assert not re.search(r"\b(fmaf|rintf|roundf|memcpy|memset)\b", text)
