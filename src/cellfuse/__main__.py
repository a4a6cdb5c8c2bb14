"""`python -m cellfuse`: the same as the `cellfuse` command."""

from cellfuse.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
