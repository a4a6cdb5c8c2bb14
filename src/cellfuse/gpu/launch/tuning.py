"""Where several layouts fit, time them once on the device, and remember the quickest in the kernel cache."""

import contextlib
import functools
import math
import os
import time
from collections.abc import Sequence

import torch

from cellfuse.compile import Programs
from cellfuse.device import cache
from cellfuse.device.network import Network, Tensors
from cellfuse.device.options import Options
from cellfuse.device.timeline import Timeline
from cellfuse.gpu import planner
from cellfuse.gpu.launch import trial
from cellfuse.gpu.launch.driver import Job
from cellfuse.gpu.launch.sample import Sample, aside, is_capturing
from cellfuse.gpu.layouts import Gpu, Layout, power_of_two
from cellfuse.gpu.residency import NotResident

_MAX_STEPS = 256  # that are timed
_REPEATS = 5
_CLEAR_GAIN = 0.95  # of the static choice's time; anything less clear may be noise
_winners: dict[str, Layout] = {}


def is_on(gpu: Gpu) -> bool:
    """Layouts round differently, so whoever needs the same bits in every run gets the static choice."""
    is_wanted = os.environ.get("CELLFUSE_TIME_LAYOUTS") != "0"
    return is_wanted and not (gpu.is_interpreted or torch.are_deterministic_algorithms_enabled())


def remembered(job: Job, timeline: Timeline, options: Options) -> Layout | None:
    """The winner for calls of about this size, if they have been timed. `job` has the static choice."""
    key = _key_of(job, timeline, options)
    if key not in _winners and (stored := cache.read(key)) is not None:
        suited = planner.layouts_of(job.gpu, job.programs, options.algorithm, power_of_two(timeline.rows))
        for layout in (job.layout, *suited):
            if isinstance(layout, Layout) and repr(layout).encode() == stored:
                _winners[key] = layout
    return _winners.get(key)


def quickest(
    network: Network, job: Job, timeline: Timeline, tensors: Tensors, wanted: Sequence[bool], options: Options
) -> Layout:
    """Time the rivals of the static choice, with backward if the call will have one."""
    assert tensors[0] is not None
    if is_capturing(tensors[0].device):
        return job.layout
    times = {job.layout: math.inf}
    rivals = planner.rivals(job.gpu, job.programs, options.algorithm, power_of_two(timeline.rows))
    if len(rivals) > 1:
        with aside(tensors[0].device):
            sizes = min(timeline.steps, _MAX_STEPS), timeline.rows
            sample = Sample.of(network, timeline, tensors, job.programs.passes[-1], *sizes)
            for layout in rivals:
                times[layout] = _seconds(sample, job._replace(layout=layout), options)
    times[job.layout] *= _CLEAR_GAIN
    key, winner = _key_of(job, timeline, options), min(times, key=times.__getitem__)
    # The sample above may not have filled the device, so a refusal is left to the launch.
    with contextlib.suppress(NotResident):
        rival = job._replace(layout=winner)
        if winner != job.layout and trial.fault(
            network, rival, timeline, tensors, wanted, job.programs.passes[-1]
        ):
            winner = job.layout
    cache.write(key, repr(winner).encode())
    return _winners.setdefault(key, winner)


def _seconds(sample: Sample, job: Job, options: Options) -> float:
    """On the host's clock, since its launches may be what takes the time."""
    times = []
    try:
        job = sample.job_like(job, options.recompute)
        for _ in range(1 + _REPEATS):  # the first loads the kernels
            start = time.perf_counter()
            sample.run(job, job.programs.passes[-1])
            times.append(time.perf_counter() - start)
    except Exception:  # if no layout runs, the trial of the static choice says why
        return math.inf
    return min(times[1:])


def _key_of(job: Job, timeline: Timeline, options: Options) -> str:
    """Calls share a winner if their rows are within a factor of 2, and their steps within one of 8."""
    sizes = (min(timeline.steps, _MAX_STEPS).bit_length() - 1) // 3, power_of_two(timeline.rows)
    return _key(job.gpu, job.programs, job.layout, options.algorithm, sizes)


@functools.lru_cache(1024)
def _key(gpu: Gpu, programs: Programs, static: Layout, algorithm: str, sizes: tuple[int, int]) -> str:
    from cellfuse.gpu import toolchain

    kernels = [planner.kernels_of(gpu, programs, given, static) for given in programs.passes]
    texts = [source.text for own in kernels for source in own.sources]
    return cache.key(f"layout {toolchain.VERSION} {torch.__version__} {gpu} {algorithm} {sizes} {texts}")
