"""Call a function in a new Python process, where nothing has been compiled or allocated yet."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent


def call_in_new_process(module: str, function: str, *args: Any, env: dict[str, str] | None = None) -> Any:
    """`module.function(*args)`. The arguments must be literals, and the result fit in JSON."""
    program = f"import json, {module}; print(json.dumps({module}.{function}(*{args!r})))"
    command = [sys.executable, "-c", program]
    process = subprocess.run(command, cwd=ROOT, env=os.environ | (env or {}), capture_output=True, text=True)
    if process.returncode:
        raise RuntimeError(f"{function}{args} ended with status {process.returncode}:\n{process.stderr}")
    return json.loads(process.stdout.splitlines()[-1])
