"""The options that several commands share."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterable
from importlib.util import find_spec

import torch

from benchmarks import avx2

MODES = ("training", "inference")
QUICK = 0.3  # seconds
# Each peer, and the packages that it needs.
PEERS = {
    "torch": ["torch"],
    "onnxruntime": ["onnx", "onnxruntime"],
    "openvino": ["onnx", "openvino"],
    "torch.compile": ["torch"],
    "jax": ["jax"],
}


class UsageError(Exception):
    """The command cannot run with these options, or on this machine."""


def add_timing(parser: ArgumentParser, seconds: float | None, offer_avx2: bool = True) -> None:
    add, default = parser.add_argument, seconds or "what the suite needs"
    add("--seconds", type=duration, default=seconds, help=f"for all contenders of a row (default: {default})")
    add("--quick", dest="seconds", action="store_const", const=QUICK, help=f"--seconds {QUICK}")
    add("--threads", type=count, default=torch.get_num_threads(), help="for everyone (default: %(default)s)")
    if offer_avx2:
        add("--avx2", action="store_true", help="hold everyone to AVX2, and leave out a peer that cannot be")


def add_modes(parser: ArgumentParser, modes: tuple[str, ...] = MODES) -> None:
    parser.add_argument("--mode", nargs="+", choices=modes, default=modes, help="default: both")


def add_random_shapes(parser: ArgumentParser, shapes: int) -> None:
    parser.add_argument("--count", type=count, default=shapes, help="how many shapes (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")


def installed_packages(peers: Iterable[str]) -> list[str]:
    """Those that the `peers` need. Raises `UsageError` if one is missing."""
    packages = sorted({"torch"}.union(*(PEERS[peer] for peer in peers)))
    if missing := [package for package in packages if not find_spec(package)]:
        raise UsageError(f"not installed: {', '.join(missing)}. Use `make bench`, or name fewer --peers")
    return packages


def count(text: str) -> int:
    duration(text)
    return int(text)


def duration(text: str) -> float:
    if not float(text) > 0:
        raise ArgumentTypeError("must be above 0")
    return float(text)


def apply(options: Namespace, may_restart: bool) -> None:
    """Set the instructions and the threads, if the command has options for them."""
    if getattr(options, "avx2", False):
        try:
            avx2.hold(may_restart)
        except avx2.NotHeld as reason:
            raise UsageError(f"--avx2: {reason}") from None
    if "threads" in options:
        torch.set_num_threads(options.threads)
