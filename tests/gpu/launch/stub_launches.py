"""Send calls on CPU tensors through Triton's real compiler and launcher, to the driver of stub_driver.c.

Prints, as JSON, the launches that the driver saw in each scene. test_gpu_launcher.py runs it.
"""

import contextlib
import ctypes
import json
from ctypes import POINTER, c_int, c_int64, c_uint, c_void_p

import torch
import triton
from triton.backends.nvidia.driver import CudaDriver

import cellfuse
from cellfuse.gpu import backend, loss, residency, toolchain
from cellfuse.gpu.launch import prepared, trial
from cellfuse.gpu.layouts import NAMED

STREAM, REFUSED = 0x7700000077, 720
Callback = ctypes.CFUNCTYPE(c_int, c_uint, c_uint, c_uint, c_int, c_void_p, POINTER(POINTER(c_int64)))
library = ctypes.CDLL("libcuda.so.1")


class Watcher:
    def __init__(self):
        self.launches, self.refuses, self._launch = [], False, toolchain.launch
        self._callback = Callback(self._on_launch)
        c_void_p.in_dll(library, "on_launch").value = ctypes.cast(self._callback, c_void_p).value
        toolchain.launch = self.launch

    def _on_launch(self, programs, threads, shared, is_cooperative, stream, words):
        self._seen = [programs, threads, shared, bool(is_cooperative), stream]
        self._seen += [words[i][0] for i in range(self._count)]
        return REFUSED if is_cooperative and self.refuses else 0

    def launch(self, source, programs, arguments):
        values = [arguments[parameter.name] for parameter in source.parameters]
        self._count, self._seen = len(values), None
        self._launch(source, programs, arguments)
        planned = toolchain.compile_for(source, 90)
        meant = [programs, 32 * source.warps, planned.shared_bytes, source.is_cooperative, STREAM]
        meant += [value.data_ptr() if torch.is_tensor(value) else value for value in values]
        pointers = [(p, value) for p, value in zip(source.parameters, values) if p.points_to]
        ((loaded, _),) = toolchain._launcher(source, 0)._loaded.values()
        self.launches.append(
            {
                "seen": self._seen,
                "meant": meant,
                "misdeclared": [
                    p.name
                    for p, t in pointers
                    if t.dtype != p.points_to or (p.is_aligned and t.data_ptr() % 16)
                ],
                "is_as_planned": loaded.asm["ptx"] == planned.ptx,
                "meets": source.is_cooperative,
                "is_loop": any(p.name == "first_program" for p in source.parameters),
            }
        )

    def scene(self, call, *, refuses=False, **variables):
        self.launches, self.refuses = [], refuses
        prepared._refused.clear()
        toolchain._launcher.cache_clear()
        for name, value in (
            {"usable_multiprocessors": 0, "programs_per_multiprocessor": 1} | variables
        ).items():
            c_int.in_dll(library, name).value = value
        try:
            return {"result": call(), "launches": self.launches}
        except cellfuse.UnsupportedStep as error:
            return {"result": str(error), "launches": self.launches}


def main():
    driver = CudaDriver()
    driver.get_current_device, driver.get_current_stream = lambda: 0, lambda _: STREAM
    driver.get_device_capability = lambda _: (9, 0)
    triton.runtime.driver.set_active(driver)
    # With little shared memory, a small step needs several programs.
    backend.on = lambda device: backend.GpuBackend(NAMED["H100"]._replace(shared_bytes=24 << 10), device)
    trial.fault = lambda *_: None  # nothing is computed

    w = torch.zeros(128, 128, dtype=torch.float16, requires_grad=True)
    xs, watcher = torch.zeros(3, 20, 128, dtype=torch.float16), Watcher()

    def run(**options):
        step = lambda x, h: torch.relu((x * x) @ w + h @ w)  # noqa: E731
        return cellfuse.scan(step, xs, xs[0], backend="triton", strict=True, **options)[0]

    def infer(**options):
        with torch.no_grad():
            run(**options)

    def differentiate_loss():
        arguments = xs[0], torch.zeros(20, dtype=torch.int64), torch.ones(20)
        loss._backward(*arguments, loss._forward(*arguments)[1], torch.ones(()))

    def described():
        limits = {
            "shared_memory_per_block_optin": 1,
            "regs_per_multiprocessor": 1,
            "multi_processor_count": 132,
        }
        torch.cuda.get_device_properties = lambda _: type(
            "Found", (), {"name": "", "major": 9, "minor": 0} | limits
        )
        torch.cuda.device = contextlib.nullcontext
        return backend._described(0, False).multiprocessors

    scenes = {
        "training": watcher.scene(lambda: run(lengths=[3] * 19 + [1]).sum().backward()),
        "loss": watcher.scene(differentiate_loss),
        "inference": watcher.scene(infer),
        "refused": watcher.scene(infer, refuses=True),
        "few multiprocessors": watcher.scene(infer, usable_multiprocessors=2),
        "no occupancy": watcher.scene(infer, programs_per_multiprocessor=0),
        "much occupancy": watcher.scene(infer, usable_multiprocessors=2, programs_per_multiprocessor=16),
        "forced": watcher.scene(lambda: infer(algorithm="persistent"), refuses=True),
        "whole device": watcher.scene(lambda: residency.multiprocessors(0)),
        "part of the device": watcher.scene(described, usable_multiprocessors=40),
    }
    print(json.dumps(scenes))


if __name__ == "__main__":
    main()
