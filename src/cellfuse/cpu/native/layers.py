"""The kernel of one pass in an object: the usual stages, with all but the length of a block made constant."""

import ctypes
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from cellfuse.cpu import abi
from cellfuse.cpu.emit import weights
from cellfuse.cpu.emit.frame import BlockStep, Frame
from cellfuse.cpu.emit.stages import emit_stage
from cellfuse.cpu.launch import kernels
from cellfuse.cpu.launch.arguments import first_values
from cellfuse.cpu.launch.binding import bind
from cellfuse.cpu.launch.loops import cpu_loop
from cellfuse.cpu.llvm import target as llvm_target
from cellfuse.cpu.llvm.builder import I64, VOID, Function, Int, Module, Pointer, Type, Value
from cellfuse.cpu.llvm.target import Target
from cellfuse.cpu.plan.cost import Problem
from cellfuse.cpu.routines.library import Library
from cellfuse.device.native import NativePass
from cellfuse.device.timeline import Timeline
from cellfuse.ir.node import Role
from cellfuse.schedule.buffers import LINE, round_up
from cellfuse.schedule.stages import Phase

Place = tuple[Pointer, int, int]  # of a tensor: its address, and the strides of its steps and rows


def bytes_of(tensor: Tensor) -> bytes:
    return tensor.detach().resolve_neg().contiguous().numpy().tobytes()


class Layer:
    def __init__(self, source: NativePass, target: Target, usual_steps: int) -> None:
        network, self.source = source.network, source
        loop = cpu_loop(network.passes[0].loop, target)
        self.step, self.library = loop.step, Library(target, loop.precision)
        problem = Problem(usual_steps, source.rows, 1, loop.precision, False, "auto", False, is_packed=True)
        self.plan = loop.plan(problem)
        self.kernel = loop.kernel_plan(network.programs(None, False)[0], self.plan.variant)
        self.signature = abi.Signature.of(self.kernel)
        self.inits: list[Any] = [source.tensors[i] for i in network.inits]

    def _team_size(self, block_steps: int) -> int:
        """Without the room for weights, which lie in the object."""
        stride = self.signature.team_stride(self.plan.group_rows, block_steps)
        return round_up(stride - self.signature.team_size, LINE)

    def scratch_bytes(self, block_steps: int) -> int:
        size = self._team_size(block_steps) + self.signature.worker_stride(self.plan.group_rows, block_steps)
        return size * self.kernel.precision.itemsize

    def call(
        self,
        caller: Function,
        scratch: Pointer,
        places: Mapping[abi.Key, Place],
        time: Value,
        length: Value,
        block_steps: int,
        seed: int,
    ) -> None:
        """Take a block of `length` steps. The `places` are those of its tokens, and of the state."""
        real, rows, group_rows = self.library.real, self.source.rows, self.plan.group_rows
        name = f"kernel{len(caller.module.functions)}"
        caller.call(name, VOID, time, length, scratch, *(address for address, _, _ in places.values()))
        fn = Function(caller.module, name, (None, None, *[real] * (1 + len(places))))
        time, length, scratch, *addresses = fn.arguments
        # Kernels count steps from the reset, so that random draws do not depend on the chunks.
        tensors = {
            key: (address + time * -steps, steps, stride)
            for address, (key, (_, steps, stride)) in zip(addresses, places.items())
        }
        header: dict[str, Any] = dict(
            teams=1,
            rows=rows,
            group_rows=group_rows,
            block_steps=block_steps,
            seed=seed,
            team_space=scratch + -self.signature.team_size,
            worker_space=scratch + self._team_size(block_steps),
        )
        known = {abi.FIELDS[field]: value for field, value in header.items()}
        for key, place in (tensors | self._constants(fn)).items():
            if key in self.signature.tensors:
                known.update(enumerate(place, self.signature.word_of(key)))
        frame = _FixedFrame(fn, self, known, time, length)
        frame.join(fn.value(0))
        frame.weights = fn.constant(self._packed_weights(), real)
        with fn.loop(0, rows, group_rows) as first:
            frame.open_group(first, (rows - first).at_most(group_rows))
            for stage in self.kernel.schedule.stages:
                emit_stage(frame, stage)

    def _constants(self, fn: Function) -> dict[abi.Key, Place]:
        """The inputs that sweeps read. Products read only the packed weights."""
        phases = [Phase([], phase.sweeps) for _, phase in self.kernel.schedule.phases()]
        read = {buffer for phase in phases for buffer, _ in phase.reads()}
        return {
            abi.key_of(node): (
                fn.constant(bytes_of(tensor), self.library.real),
                0,
                node.size * (node.role is Role.ROW),
            )
            for node, tensor in zip(self.step.inputs, self.source.tensors)
            if tensor is not None and node in read
        }

    def _packed_weights(self) -> bytes:
        """This processor packs them, with the target's vector width."""
        host = llvm_target.host()._replace(machine=self.kernel.machine)
        library = Library(host, self.kernel.precision)
        fn = Function(Module(host.has_fma), "pack", (I64,))
        weights.pack(Frame(fn, self.kernel, library, (fn.arguments[0], fn.value(0), fn.value(1))), 0, 1)
        (address,) = kernels.load(str(fn.module), host, lambda: fn.module, [fn.name], library.routines())

        packed = torch.zeros(
            self.kernel.tiling.size + 2 * LINE, dtype=self.kernel.precision.compute, device="cpu"
        )
        slots = self.source.network.slots
        values, _copies = bind(slots, self.source.tensors, Timeline(1, self.source.rows))
        words = (ctypes.c_uint64 * self.signature.bounds_at)()
        words[abi.FIELDS["weights"]] = packed.data_ptr()
        for kind, number in self.signature.tensors:
            if kind == "input":
                words[self.signature.word_of((kind, number))] = values[first_values(slots, 0)[number]]
        ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address)(words)
        return bytes_of(packed)


class _FixedFrame(Frame):
    """That of one thread, whose rows all have every step. Arguments that are not `known` are zero."""

    def __init__(
        self, fn: Function, layer: Layer, known: Mapping[int, Int], time: Value, length: Value
    ) -> None:
        self._known, self._time = known, time
        super().__init__(fn, layer.kernel, layer.library, (fn.null(I64), fn.value(0), fn.value(1)))
        self.block, self.length = fn.value(0), length

    def _constant(self, index: int, type: Type, name: str) -> Value:
        return self.fn.value(self._known.get(index, 0 if type == I64 else self.fn.null(self.real)))

    def open_group(self, first: Value, rows: Value) -> None:
        self.first_row, self._rows, self.tokens = first, rows, rows * self.length

    def moment(self, index: Value) -> BlockStep:
        time, rows = self._time + index, self["rows"]
        return BlockStep(index, time, self._rows, index * self._rows, time * rows, rows)

    def indices(self, row: Value) -> tuple[Value, Value]:
        return (self.first_row + row,) * 2
