"""The kernel cache on disk. It is disposable: an entry that is missing or damaged is compiled again."""

import contextlib
import functools
import hashlib
import os
import tempfile
from pathlib import Path

MAX_BYTES = 256 << 20
_SUFFIX = ".kernel"
_CHECKSUM_BYTES = 32


def folder() -> Path | None:
    """The cache's folder, or None if there is none that only this user can write to."""
    try:
        chosen = os.environ.get("CELLFUSE_CACHE_DIR")
        path = Path(chosen or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "cellfuse")
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = path.stat()
    except (OSError, RuntimeError):
        return None
    is_private = os.name != "posix" or (status.st_uid == os.geteuid() and not status.st_mode & 0o002)
    return path if is_private else None


@functools.cache
def _compiler_digest() -> bytes:
    """Stands in for the generated code, which is slower to produce than to load."""
    package = Path(__file__).parent.parent
    files = sorted(
        path for part in ("ir", "passes", "plan", "backends") for path in (package / part).rglob("*.py")
    )
    # Without its sources the compiler cannot tell its versions apart, so it trusts no other process.
    return hashlib.sha256(b"".join(path.read_bytes() for path in files) or os.urandom(32)).digest()


def key(description: str) -> str:
    return hashlib.sha256(_compiler_digest() + description.encode()).hexdigest()


def _checksum(name: str, payload: bytes) -> bytes:
    return hashlib.sha256(name.encode() + payload).digest()


def read(name: str) -> bytes | None:
    if (directory := folder()) is None:
        return None
    try:
        data = (directory / (name + _SUFFIX)).read_bytes()
    except OSError:
        return None
    payload = data[_CHECKSUM_BYTES:]
    return payload if data[:_CHECKSUM_BYTES] == _checksum(name, payload) else None


def write(name: str, payload: bytes) -> None:
    """Renames a finished file into place, so that no reader sees half an entry."""
    if (directory := folder()) is None:
        return
    with contextlib.suppress(OSError):
        handle, temporary = tempfile.mkstemp(dir=directory, suffix=_SUFFIX)
        try:
            with os.fdopen(handle, "wb") as file:
                file.write(_checksum(name, payload) + payload)
            os.replace(temporary, directory / (name + _SUFFIX))
        except OSError:
            os.unlink(temporary)
        _trim(directory)


def _trim(directory: Path) -> None:
    entries = sorted(
        (s.st_mtime, s.st_size, path) for path in directory.glob("*" + _SUFFIX) for s in [path.stat()]
    )
    excess = sum(size for _, size, _ in entries) - MAX_BYTES
    for _, size, path in entries:
        if excess <= 0:
            break
        path.unlink(missing_ok=True)
        excess -= size
