"""Faults that show only on the device. The host learns of one later, so that no call has to wait for it."""

import functools

import torch

from cellfuse.gpu.emit.auxiliary import BAD_LENGTHS


class Faults:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        with torch.inference_mode(False):
            # A call's last kernel writes to it, from a CUDA graph too. No later kernel reads it.
            self.report = torch.zeros(2, dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda")
            self.unread = torch.empty(1, dtype=torch.int64, device=device)  # for a parameter that is not used
        self._words = self.report.numpy()

    def check(self) -> None:
        if not self._words.any():
            return
        if self._device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
            torch.cuda.synchronize(self._device)  # calls that are under way may have the same fault
        has_bad_lengths = bool(self._words[BAD_LENGTHS])
        self._words.fill(0)
        if has_bad_lengths:
            raise ValueError(
                "lengths must lie between 0 and T, but an earlier cellfuse call on this device had others. "
                "Its results are NaN. Lengths on the CPU are checked at once"
            )
        raise RuntimeError(
            "a barrier timed out in an earlier cellfuse call on this device, whose results are NaN. "
            "Something kept its programs from running at once; algorithm='standard' needs no barrier"
        )


@functools.cache
def faults_of(device: torch.device) -> Faults:
    return Faults(device)
