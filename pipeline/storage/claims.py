"""One job at a time on an output. A dead job's claim does not stand in the way."""

import contextlib
import errno
import json
import os
import platform
import sys
import threading
import time
import uuid
from pathlib import Path
from typing import Any, Protocol

from pipeline.errors import StoreError
from pipeline.storage.faults import patiently
from pipeline.storage.folders import Folder

LOCK, LEASE = "lock", "lease"
BEAT, PATIENCE, SETTLING = 3.0, 20.0, 0.5  # seconds
_MOST_BYTES = 2**12


class Taken(Exception):
    """Another job has the claim. The text says which."""


class Claim(Protocol):
    def check(self) -> None:
        """Fail if the claim has been lost."""

    def release(self) -> None: ...


def lock(path: Path) -> Claim | None:
    """A lock on a file, which the system lifts when the process ends. None if it has no locks."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | getattr(os, "O_NOFOLLOW", 0), 0o666)
    with contextlib.ExitStack() as undo:
        undo.callback(os.close, descriptor)
        if sys.platform == "win32":
            return None
        import fcntl

        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Taken(_who(os.read(descriptor, _MOST_BYTES))) from None
        except OSError as error:
            if error.errno in (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP):
                return None
            raise
        if not os.path.samestat(os.fstat(descriptor), path.stat()):
            raise FileNotFoundError(errno.ENOENT, "its last holder has removed it")
        with contextlib.suppress(OSError):  # a full disk is reported by what needs the room
            os.write(descriptor, json.dumps(_this_process()).ljust(512).encode())
        undo.pop_all()
    return _Lock(path, descriptor)


class _Lock:
    def __init__(self, path: Path, descriptor: int) -> None:
        self._path, self._descriptor = path, descriptor

    def check(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(self._descriptor), self._path.stat()):
                return
        raise StoreError(f"{self._path.parent} was removed while the job ran.")

    def release(self) -> None:
        os.close(self._descriptor)


class Lease:
    """Where there are no locks: a file that its holder writes anew every few seconds.

    It is free once it has stood still for a while, which needs no two clocks to agree.
    """

    def __init__(self, folder: Folder) -> None:
        self._folder, self._token, self._lost = folder, uuid.uuid4().hex, False
        self._released = threading.Event()
        seen, deadline = self._read(), time.monotonic() + PATIENCE
        while seen and not _has_died(seen) and time.monotonic() < deadline:
            time.sleep(BEAT / 6)
            before, seen = seen, self._read()
            if seen and seen != before:
                raise Taken(_who(seen))
        self._write()
        time.sleep(SETTLING)  # of two that found it free, the later has written by now
        if self._token.encode() not in (seen := self._read()):
            raise Taken(_who(seen))
        self._thread = threading.Thread(target=self._beat, name="pipeline-lease", daemon=True)
        self._thread.start()

    def check(self) -> None:
        if self._lost or self._token.encode() not in self._read():
            raise StoreError(f"Another job has taken over {self._folder}.")

    def release(self) -> None:
        self._released.set()
        self._thread.join()
        with contextlib.suppress(Exception):  # it will run out
            self.check()
            self._folder.remove([LEASE])

    def _beat(self) -> None:
        while not (self._released.wait(BEAT) or self._lost):
            with contextlib.suppress(Exception):  # the next beat tries again
                self._lost = self._token.encode() not in self._read()
                if not self._lost:
                    self._write()

    def _read(self) -> bytes:
        return patiently(self._folder.read, LEASE, _MOST_BYTES) or b""

    def _write(self) -> None:
        stated = _this_process() | {"token": self._token, "beat": time.time()}
        patiently(self._folder.write, LEASE, json.dumps(stated).encode())


def _this_process() -> dict[str, Any]:
    """`among` is the same for processes that can see each other."""
    among = None
    with contextlib.suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        among = f"{boot} {Path('/proc/self/ns/pid').readlink()}"
    return {"host": platform.node(), "pid": os.getpid(), "among": among}


def _stated(data: bytes) -> dict[str, Any]:
    with contextlib.suppress(ValueError, TypeError):
        return dict(json.loads(data))
    return {}


def _who(data: bytes) -> str:
    stated = _stated(data)
    return f"process {stated.get('pid')} on {stated.get('host')}" if stated else "just started"


def _has_died(data: bytes) -> bool:
    stated, among = _stated(data), _this_process()["among"]
    near = among is not None and stated.get("among") == among
    return near and not Path(f"/proc/{stated.get('pid')}").exists()
