"""The routines that all kernels share, and how to call them.

They know no sizes, so they are compiled once for each processor and format, and a new cell only
pays for its own pointwise code. Each is a module of its own, so that one which no kernel calls need not
be compiled.
"""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from itertools import compress
from typing import Any

import torch

from cellfuse.cpu.llvm.builder import (
    BF16,
    F16,
    F32,
    F64,
    I32,
    I64,
    VOID,
    Function,
    Int,
    Module,
    Pointer,
    Type,
    Value,
)
from cellfuse.cpu.llvm.target import Target
from cellfuse.cpu.routines import dots, packing, product, quantised, unpacked
from cellfuse.cpu.routines.product import Form
from cellfuse.ir.node import Matrix
from cellfuse.ir.precision import Precision

TYPES = {torch.float32: F32, torch.float64: F64, torch.bfloat16: BF16, torch.float16: F16}
_SPINS = 2000  # before a waiting thread offers its core to others


class Library:
    def __init__(self, target: Target, precision: Precision) -> None:
        self.target, self.precision = target, precision
        self.real, self.lanes = TYPES[precision.compute], target.machine.lanes(precision.itemsize)
        self._tag = hashlib.sha256(repr((target, self.real, precision.is_paired)).encode()).hexdigest()[:8]
        self._narrow = str(precision.narrow).removeprefix("torch.")

    def _name(self, routine: str, outer: Type | None = None) -> str:
        return f"cellfuse_{routine}_{outer or self.real}_{self._tag}"

    def product(
        self,
        fn: Function,
        vectors: Value,
        widths: Iterable[int],
        rows: Int,
        left: Sequence[Int],
        right: tuple[Pointer, Int],
        result: tuple[Pointer, Int],
        addend: tuple[Pointer, Int],
        is_narrow: bool = False,
        following: Pointer | None = None,
        is_transposed: bool = False,
    ) -> None:
        """result[rows, vectors] = left @ right + addend, where the addend may be null with a stride of 0.

        `widths` are all the values that `vectors` can have. `left` is some spans side by side and their
        number; or in int8, one span by itself. Each other pair is an address and the stride of its rows.
        `right` is a packed panel, whose stride is ignored, unless it is in int8 or `is_transposed`, which
        `Form` explains. The `following` panel, of about this size, is prefetched meanwhile.
        """
        cases = sorted(set(widths))
        for width in fn.switch(vectors, cases) if len(cases) > 1 else cases:
            form, operands = Form(width, is_narrow, is_transposed), (*left, *right, *result, *addend)
            if following is None:
                fn.call(self._product_name(form), VOID, rows, *operands)
                continue
            machine = self.target.machine
            is_tall = product.gains_by_looking_ahead(fn.value(rows), width, machine)
            with fn.when(is_tall):
                share = product.prefetch_share(fn.value(rows), width, machine)
                fn.call(
                    self._product_name(form._replace(looks_ahead=True)),
                    VOID,
                    rows,
                    following,
                    share,
                    *operands,
                )
            with fn.when(is_tall ^ 1):
                fn.call(self._product_name(form), VOID, rows, *operands)

    def _product_name(self, form: Form) -> str:
        marks = compress((self._narrow, "transposed", "ahead"), form[1:])
        return self._name("_".join([f"product{form.width}", *marks]))

    def quantise_rows(
        self, fn: Function, to: tuple[Pointer, Int], source: tuple[Pointer, Int], rows: Int, depth: int
    ) -> None:
        fn.call(self._name("quantise_rows"), VOID, *to, *source, rows, depth)

    def add_unpacked_product(
        self,
        fn: Function,
        is_backward: Value,
        sizes: tuple[Int, Int, Int],
        left: tuple[Pointer, Int],
        weights: Pointer,
        matrix: Matrix,
        result: tuple[Pointer, Int],
    ) -> None:
        """`sizes` are the rows, depth and width. One of `matrix`'s strides is 1."""
        name, stride = ("along_n", matrix.k_stride) if matrix.n_stride == 1 else ("along_k", matrix.n_stride)
        fn.call(
            self._name(name), VOID, is_backward.cast("zext", "i64"), *sizes, *left, weights, stride, *result
        )

    def pack(
        self,
        fn: Function,
        to: Pointer,
        pitch: Int,
        source: Pointer,
        matrix: Sequence[Int],
        is_narrow: bool = False,
    ) -> None:
        """Copy a matrix, given as (k, n, k_stride, n_stride), into rows of words `pitch` apart."""
        fn.call(
            self._name(f"pack_{self._narrow}" if is_narrow else "pack", source.element),
            VOID,
            to,
            pitch,
            source,
            *matrix,
        )

    def pair_rows(
        self, fn: Function, to: tuple[Pointer, Int], source: tuple[Pointer, Int], rows: Int, depth: int
    ) -> None:
        fn.call(self._name("pair_rows"), VOID, *to, *source, rows, depth)

    def collect(
        self,
        fn: Function,
        to: Pointer,
        matrix: Sequence[Int],
        source: tuple[Pointer, Int],
        copies: Sequence[Int],
        add: bool,
    ) -> None:
        """Sum (count, stride) `copies` of the source into a matrix; on top of its contents if `add`."""
        fn.call(self._name("collect", to.element), VOID, to, *matrix, *source, *copies, int(add))

    def barrier(self, fn: Function, counter: Pointer, goal: Value) -> None:
        """Count this thread in, and wait until the counter, which only grows, has reached `goal`."""
        fn.call(self._name("barrier"), VOID, counter, goal)

    def routines(self) -> dict[str, Callable[[], Module]]:
        """The symbols that a kernel of this precision may call, and a way to generate each."""
        real, lanes, paired, ints = self.real, self.lanes, self.precision.is_paired, (None,) * 4
        found: dict[str, Callable[[], Module]] = {}

        def add(
            name: str, parameters: Sequence[Type | None], body: Callable[..., None], *settings: object
        ) -> None:
            def generate() -> Module:
                module = Module(self.target.has_fma)
                body(Function(module, name, parameters), *settings)
                return module

            found[name] = generate

        machine = self.target.machine
        widths = range(1, machine.panel_vectors + 1)
        for plain in map(Form, widths):
            for form in (plain, plain._replace(is_transposed=True), plain._replace(looks_ahead=True)):
                add(
                    self._product_name(form),
                    product.parameters(real, form),
                    product.product,
                    form,
                    machine,
                    real,
                    paired,
                )
        add(self._name("barrier"), (I64, None), _barrier, self.target)
        outers = dict.fromkeys([real, *(TYPES[dtype] for dtype in self.precision.inputs)])
        for outer in outers:
            add(self._name("pack", outer), (real, None, outer, *ints), packing.pack, lanes, paired, paired)
            add(self._name("collect", outer), (outer, *ints, real, *ints), packing.collect, lanes)
        if paired:
            add(self._name("pair_rows"), (real, None, real, None, None, None), packing.pair_rows, lanes)
        else:
            for body in (unpacked.along_k, unpacked.along_n):
                add(self._name(body.__name__), unpacked.parameters(real), body, machine, real)
        if self.precision.narrow:
            dot, is_int8 = dots.dot_of(self.target), self.precision.narrow is torch.int8
            for width in widths:
                name = self._product_name(form := Form(width, is_halved=True))
                if is_int8:
                    add(name, quantised.PRODUCT_PARAMETERS, quantised.product, width, machine, dot)
                else:
                    add(name, product.parameters(real, form), product.product, form, machine, real, False)
            if is_int8:
                parameters = real, None, real, None, None, None
                add(self._name("quantise_rows"), parameters, quantised.quantise_rows, lanes, dot)
            packer: Sequence[Any] = (quantised.pack,) if is_int8 else (packing.pack, lanes, True, False)
            for outer in outers:
                add(self._name(f"pack_{self._narrow}", outer), (real, None, outer, *ints), *packer)
        return found


def _barrier(fn: Function, target: Target) -> None:
    """What any thread wrote before it, all see after it, also on a processor with weak memory ordering.

    Each addition releases, and continues the release sequences of those before it. A thread leaves only
    after it has acquired a count that includes every arrival, from its own addition or from a load.
    """
    counter, goal = fn.arguments
    arrived = fn.variable(fn.emit(f"atomicrmw add {counter}, i64 1 acq_rel", I64) + 1)
    spins = fn.variable(0)
    with fn.repeat(lambda: arrived.value < goal):
        if target.is_x86:
            fn.call("llvm.x86.sse2.pause", VOID)
        else:
            fn.call("llvm.aarch64.hint", VOID, fn.value(1, I32))
        spins.value += 1
        with fn.when(spins.value > _SPINS):
            fn.call("cellfuse_sched_yield", I32)
        arrived.value = fn.emit(f"load atomic i64, {counter} acquire, align 8", I64)
