"""Finding the device to measure on, waiting for it, and reading a GPU's memory."""

from collections.abc import Callable

import torch


def find(name: str) -> torch.device:
    device = torch.device(name)
    if device.type == "cuda":
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        if (device.index or 0) >= count:
            found = f"only {count}, numbered from 0" if count else "no GPU"
            raise ValueError(f"there is no device {name}: torch {torch.__version__} finds {found}")
    return device


def describe(device: torch.device) -> str:
    return f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else str(device)


def wait_for(device: torch.device) -> None:
    """A call on a GPU returns as soon as its work is queued."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def peak_growth(gpu: torch.device, call: Callable[[], object]) -> int:
    """How many bytes above their present total torch's allocations on `gpu` reach during `call`."""
    torch.cuda.reset_peak_memory_stats(gpu)
    before = torch.cuda.memory_allocated(gpu)
    call()
    return torch.cuda.max_memory_allocated(gpu) - before
