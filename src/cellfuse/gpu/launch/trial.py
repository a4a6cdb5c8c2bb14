"""The first use of some kernels on a device compares them with the reference, on a sample that fills it.

They must give equal bits twice, and their largest error must be that of rounding. Thresholds and chaotic
dynamics turn rounding into large errors, though. So the reference also runs on slightly disturbed data, and
the kernels may have outliers where that has about as many. Since a long run may then show little, a short one
follows.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from cellfuse.compile import Given, Programs
from cellfuse.device import cache, reference
from cellfuse.device.network import Network, Tensors
from cellfuse.device.timeline import Timeline
from cellfuse.gpu import planner
from cellfuse.gpu.launch.driver import Job
from cellfuse.gpu.launch.sample import Sample, aside, is_capturing
from cellfuse.gpu.layouts import TILE_ROWS, Gpu, Layout
from cellfuse.gpu.residency import NotResident
from cellfuse.ir.node import Op, Role, walk

_STEPS, _FEW_STEPS, _FEW_ROWS = 16, 3, TILE_ROWS + 3
_MAX_VALUES = 1 << 26  # that the reference keeps for its backward
_ATTEMPTS = 4  # chance may flip a threshold in the kernel alone, but not on each of several samples
_faults: dict[str, str | None] = {}


class Extent(NamedTuple):
    steps: int
    rows: int
    runs: int


def fault(
    network: Network,
    job: Job,
    timeline: Timeline,
    tensors: Tensors,
    wanted: Sequence[bool],
    given: Given | None,
) -> str | None:
    """What is wrong with the forward kernels and the backward ones for `given`, if anything."""
    extent = _extent(job, timeline)
    # A trial of one step or one tile says too little about calls with more.
    covered = extent.steps > 1, extent.rows > TILE_ROWS, timeline.is_ragged
    key = _key(job.gpu, job.programs, job.layout, given, *covered)
    if key in _faults:
        return _faults[key]
    if cache.read(key) is not None:
        return _faults.setdefault(key, None)
    assert tensors[0] is not None
    if is_capturing(tensors[0].device):
        raise RuntimeError("call cellfuse once, with the same settings, before capturing it in a CUDA graph")
    with aside(tensors[0].device):
        try:
            found = _Trial(network, job, timeline, tensors, wanted, given).fault(extent)
        except (torch.OutOfMemoryError, NotResident):
            raise
        except Exception as error:  # Triton and its tools raise all kinds
            found = f"cannot be run: {error!r:.300}"
    if found is None:  # only a pass is kept on disk: a failure may be the data's
        cache.write(key, b"")
    return _faults.setdefault(key, found)


def _extent(job: Job, timeline: Timeline) -> Extent:
    if job.gpu.is_interpreted:  # which is slow, and always gives the same bits
        return Extent(min(timeline.steps, _FEW_STEPS), min(timeline.rows, _FEW_ROWS), 1)
    return _filling(job.gpu, job.programs, job.layout)


@functools.lru_cache(1024)
def _filling(gpu: Gpu, programs: Programs, layout: Layout) -> Extent:
    """A program for every multiprocessor and then part of a tile, as far as the reference's memory allows."""
    nodes = [n for n in walk(programs.loop.step.roots) if n.op is not Op.VIEW and n.role is not Role.SHARED]
    tokens = _MAX_VALUES // max(sum(node.size for node in nodes), 1)
    rows = max(min(gpu.multiprocessors // layout.members * layout.rows + 3, tokens // _STEPS), _FEW_ROWS)
    return Extent(max(min(_STEPS, tokens // rows), _FEW_STEPS), rows, 2)


@functools.lru_cache(1024)
def _key(gpu: Gpu, programs: Programs, layout: Layout, given: Given | None, *covered: bool) -> str:
    from cellfuse.gpu import toolchain

    texts = [
        source.text
        for one in (None, given)
        for source in planner.kernels_of(gpu, programs, one, layout).sources
    ]
    return cache.key(f"trial {toolchain.VERSION} {torch.__version__} {gpu} {layout} {covered} {texts}")


class _Trial:
    def __init__(
        self,
        network: Network,
        job: Job,
        timeline: Timeline,
        tensors: Tensors,
        wanted: Sequence[bool],
        given: Given | None,
    ) -> None:
        self._job, self._given, self._wanted = job, given if given and any(given) else None, wanted
        self._sample = functools.partial(Sample.of, network, timeline, tensors, given)
        precision = job.programs.loop.precision
        formats = [precision.products, *precision.inputs, *precision.outputs]
        formats += [torch.float16] * job.gpu.allows_tf32  # which has as many digits
        limits = [torch.finfo(dtype) for dtype in formats if dtype.is_floating_point]
        eps, self._largest = max(limit.eps for limit in limits), min(limit.max for limit in limits) / 64
        # Rounding moves a value by up to eps / 2. In wide formats, long sums and libdevice do more.
        self._disturbance, self._tolerance = max(1.5 * eps, 1e-5), max(4 * eps, 2e-4)
        self._roles = [slot.role for slot, needs in zip(network.slots, wanted) if needs and self._given]

    def fault(self, extent: Extent) -> str | None:
        for steps in dict.fromkeys((extent.steps, min(extent.steps, _FEW_STEPS))):
            sample, excused = self._sample(steps, extent.rows), torch.zeros((), device="cpu")
            generator = torch.Generator(sample.device).manual_seed(0)
            for _ in range(_ATTEMPTS):
                found = self._by_kernels(sample)
                for _ in range(1, extent.runs):
                    if not all(map(_has_equal_bits, found, self._by_kernels(sample))):
                        return "give other results each time"
                expected = self._by_reference(sample)
                if not (outliers := self._outliers(sample, found, expected)).any():
                    return None
                if steps > _FEW_STEPS and any((y.abs() > self._largest).any() for y in expected):
                    break  # they grow so fast that the kernels' narrow formats may overflow
                disturbed = [self._disturbed(tensor, generator) for tensor in sample.tensors]
                moved = self._by_reference(sample._replace(tensors=disturbed))
                excused = excused.maximum(self._outliers(sample, moved, expected))
                if (outliers <= 2 * excused).all():
                    break
                sample = sample._replace(tensors=[*map(Tensor.type_as, disturbed, sample.tensors)])
            else:
                return "differ from the reference"
        return None

    def _by_kernels(self, sample: Sample) -> list[Tensor]:
        return self._flat(sample, *sample.run(sample.job_like(self._job), self._given))

    def _by_reference(self, sample: Sample) -> list[Tensor]:
        tensors = [
            tensor.detach().requires_grad_(needs) for tensor, needs in zip(sample.tensors, self._wanted)
        ]
        call = sample.network, tensors, sample.timeline, self._job.seed
        results = reference.results(*call)
        grads = [None if g is None else g.view(y.shape).to(y.dtype) for g, y in zip(sample.grads, results)]
        return self._flat(
            sample, results, reference.gradients(*call, grads, self._wanted) if self._given else []
        )

    def _flat(self, sample: Sample, results: Sequence[Tensor], gradients: Tensors) -> list[Tensor]:
        """The results, and then the gradients that are wanted."""
        triples = zip(sample.tensors, gradients, self._wanted)
        wanted = [torch.zeros_like(like) if g is None else g for like, g, needs in triples if needs]
        return [tensor.flatten() for tensor in (*results, *wanted)]

    def _outliers(self, sample: Sample, found: Sequence[Tensor], expected: Sequence[Tensor]) -> Tensor:
        """For each tensor, the number of errors beyond rounding and the largest of them.

        In a short sample each step of an output counts alone, as errors have not grown yet in the first.
        """
        sizes = [float(y.nan_to_num(0, 0, 0).abs().max()) if y.numel() else 0.0 for y in expected]
        # A gradient may be zero because its terms cancel. Others of its kind show how large those are.
        gradients = list(enumerate(self._roles, len(sizes) - len(self._roles)))
        floors = {i: max(sizes[j] for j, other in gradients if other is role) / 4 for i, role in gradients}
        steps, measures = sample.timeline.steps, []
        for i, (a, b) in enumerate(zip(found, expected)):
            errors = (a.double() - b).abs().nan_to_num(math.inf, math.inf)
            limit = self._tolerance * max(sizes[i], floors.get(i, 0), 1e-3)
            parts = steps if steps <= _FEW_STEPS and i < len(sample.network.outputs) else 1
            if b.numel():
                beyond = torch.where(b.isfinite() & (errors > limit), errors, 0).view(parts, -1)
                measures += [beyond.count_nonzero(1), beyond.amax(1)]
        return torch.cat(measures).cpu()

    def _disturbed(self, tensor: Tensor, generator: torch.Generator) -> Tensor:
        """By several times what rounding does. Whole numbers may be indices or flags, and stay."""
        wide = tensor.to(self._job.programs.loop.dtype)
        noise = torch.empty_like(wide).uniform_(-self._disturbance, self._disturbance, generator=generator)
        return torch.where(wide == wide.round(), wide, wide * (1 + noise))


def _has_equal_bits(a: Tensor, b: Tensor) -> bool:
    return torch.equal(a.contiguous().view(torch.uint8), b.contiguous().view(torch.uint8))
