"""Emit the packing of weights and biases."""

from collections.abc import Iterator

from cellfuse.cpu import abi
from cellfuse.cpu.emit.frame import Frame
from cellfuse.cpu.llvm.builder import PTR, Int, Pointer, Type, Value
from cellfuse.cpu.plan.tiles import Packing, Patch
from cellfuse.cpu.routines.library import TYPES


def pack(frame: Frame, worker: Int, workers: Int) -> None:
    """Each of the `workers` takes a run of every product's panels: as a member, those that it will use."""
    tiling = frame.plan.tiling
    _pack(frame, tiling.always, worker, workers)
    for in_place, packing in enumerate((tiling.unless_in_place, tiling.if_in_place)):
        with frame.fn.when(frame["weights_in_place"].eq(in_place)):
            _pack(frame, packing, worker, workers)


def _pack(frame: Frame, packing: Packing, worker: Int, workers: Int) -> None:
    fn, packed = frame.fn, frame.weights
    for is_narrow in (False, True):
        for word, patches, element in _by_format(
            frame, [p for p in packing.patches if p.is_narrow == is_narrow]
        ):
            table = fn.table([(at, p.to, p.pitch, *p.turn, *p.matrix) for at, p in zip(word, patches)])
            with fn.loop(0, len(patches)) as i:
                at, to, pitch, panel, panels, offset, *matrix = table(i)
                with fn.when(((2 * panel + 1) * workers // (2 * panels)).eq(worker)):
                    source = _source(frame, at, element) + offset
                    frame.library.pack(fn, packed + to, pitch, source, matrix, is_narrow)
    with fn.when(fn.value(worker).eq(workers - 1)):
        if packing.bias_rows:
            table = fn.table(packing.bias_rows)
            with fn.loop(0, len(packing.bias_rows)) as i:
                to, width = table(i)
                frame.fill(packed + to, 0, width)
        for word, patches, element in _by_format(frame, packing.bias_patches):
            table = fn.table([(at, patch.to, *patch.matrix) for at, patch in zip(word, patches)])
            with fn.loop(0, len(patches)) as i:
                at, to, offset, _, width, _, stride = table(i)
                with fn.loop(0, width) as n:
                    packed[to + n] += _source(frame, at, element)[offset + n * stride]


def _by_format(frame: Frame, patches: list[Patch]) -> Iterator[tuple[list[int], list[Patch], Type]]:
    """For each format, the patches that have it, and the argument that holds each one's source."""
    formats = [TYPES[frame.plan.precision.inputs[patch.source.attr.number]] for patch in patches]
    for element in dict.fromkeys(formats):
        own = [patch for patch, format in zip(patches, formats) if format == element]
        yield [frame.word_of(abi.key_of(patch.source)) for patch in own], own, element


def _source(frame: Frame, word: Value, element: Type) -> Pointer:
    return frame.words.pointing_to(PTR)[word].pointing_to(element)
