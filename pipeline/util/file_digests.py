"""The digests of files that many jobs name, such as a model's weights."""

import functools
import hashlib
from pathlib import Path


def sha256_of(name: str) -> str | None:
    """Return None if there is no such file. A file is read again only if it has changed."""
    if not (path := Path(name)).is_file():
        return None
    status = path.stat()
    return _sha256(path.absolute(), status.st_ino, status.st_size, status.st_ctime_ns)


@functools.lru_cache(maxsize=64)
def _sha256(path: Path, *state: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
