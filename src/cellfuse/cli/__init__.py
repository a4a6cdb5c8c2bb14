"""The `cellfuse` command. `cellfuse bench` measures a stock module beside torch's, on this machine."""

import sys
from collections.abc import Sequence

from cellfuse.cli.arguments import parse
from cellfuse.cli.bench import Mismatch, run


def main(argv: Sequence[str] | None = None) -> int:
    options = parse(argv)
    try:
        run(options)
    except (Mismatch, ValueError, RuntimeError, MemoryError) as error:
        print(f"cellfuse bench: error: {str(error) or 'out of memory'}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
