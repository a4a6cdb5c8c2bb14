"""The entry point of every benchmark: `python -m benchmarks [COMMAND] [OPTIONS]`."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module

from benchmarks.options import UsageError, apply
from cellfuse.cli.harness import Mismatch

COMMANDS = {
    "run": "time cellfuse beside its peers; this is the default",
    "compare": "time this cellfuse beside that of another checkout",
    "first-call": "time the calls that compile, or that load from the cache on disk",
    "fit": "fit the constants of the CPU's cost model to this machine",
    "gpu": "time the Triton kernels beside cuDNN",
    "int8-error": "measure the error of int8 on trained models, beside torch's",
    "lengths": "train on batches of random lengths",
    "memory": "measure peak memory, and the time that saving it costs",
    "native": "time exported objects from C, in short and long blocks",
    "packages": "time models from other packages, before and after fuse",
    "precision": "time bfloat16 beside float32",
    "shapes": "time random shapes and random cells, with each algorithm",
    "user-lstm": "time a hand-written LSTM cell beside cellfuse.LSTM",
}


def main(argv: Sequence[str] | None = None) -> int:
    """--avx2 starts the process again, unless the caller gives an `argv` of its own."""
    words = list(sys.argv[1:] if argv is None else argv)
    name = words.pop(0) if words and words[0] in COMMANDS else "run"
    command = import_module(f"benchmarks.commands.{name.replace('-', '_')}")
    parser = argparse.ArgumentParser(
        prog=f"python -m benchmarks {name}",
        description=command.__doc__,
        epilog="\n".join(["commands:", *(f"  {word:12}{purpose}" for word, purpose in COMMANDS.items())]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    command.add_arguments(parser)
    parser.add_argument("--markdown", action="store_true", help="print the tables as Markdown")
    options = parser.parse_intermixed_args(words)
    try:
        apply(options, may_restart=argv is None)
        return command.run(options)
    except UsageError as error:
        parser.error(str(error))
    except Mismatch as mismatch:
        print(f"MISMATCH in {mismatch}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    raise SystemExit(main())
