"""A folder in an object store, through fsspec."""

import contextlib
import dataclasses
import datetime
import importlib.util
import tempfile
import urllib.parse
import uuid
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from pipeline import redaction
from pipeline.errors import InvalidValueError, brief
from pipeline.storage import waiting
from pipeline.storage.faults import is_refusal, is_transient, retry_finally
from pipeline.storage.folders import MAY_BE_ABSENT, Entry, File, Folder, within_limit

# For each URL scheme: the fsspec package that implements it, and the extra that installs that.
SCHEMES = {
    "s3": ("s3fs", "s3"),
    **dict.fromkeys(("gs", "gcs"), ("gcsfs", "gcs")),
    **dict.fromkeys(("az", "abfs"), ("adlfs", "azure")),
}
_TRANSIENT_CODES = "InternalError", "OperationAborted", "ServiceUnavailable", "SlowDown"


class _RangeError(Exception):
    """A range request has failed, as it does on an empty object. Stores report that differently."""


@dataclass(frozen=True)
class Bucket(Folder):
    path: str  # the bucket's name, then the prefix
    options: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)
    scheme: str = "s3"
    can_list: bool = field(default=True, compare=False)

    @staticmethod
    def at(url: str, options: Mapping[str, Any]) -> "Bucket":
        """Parse SCHEME://BUCKET/PREFIX, or s3://KEY:SECRET@BUCKET/PREFIX."""
        scheme, _, path = url.partition("://")
        package, extra = SCHEMES[scheme := scheme.lower()]
        if importlib.util.find_spec(package) is None:
            raise InvalidValueError(
                f"{scheme}:// needs {package}: install halo-pipeline with its {extra} extra."
            )
        if scheme == "s3" and ":" in path.partition("/")[0] and "@" in path:
            pair, _, path = path.partition("@")
            parts = map(urllib.parse.unquote, pair.split(":", 1))
            options = {**options, **dict(zip(("key", "secret"), parts, strict=False))}
        names = path.rstrip("/").split("/")
        if set("*[") & set(path):
            raise InvalidValueError(f"{url} is a pattern, and those are for disks only.")
        if {"", ".", ".."} & set(names) or "?" in path or set(":@") & set(names[0]):
            raise InvalidValueError(f"{url} is not an address like {scheme}://bucket/a.zarr.")
        usual = next(name for name, (other, _) in SCHEMES.items() if other == package)
        return (S3Bucket if scheme == "s3" else Bucket)("/".join(names), options, usual)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Unpickle, and register the credentials so that this process redacts them too."""
        vars(self).update(state)
        redaction.register_options(self.options)

    def __str__(self) -> str:
        return f"{self.scheme}://{self.path}"

    def __truediv__(self, name: str) -> Self:
        return dataclasses.replace(self, path=f"{self.path}/{name}".removesuffix("/"))

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> Self:
        return dataclasses.replace(self, path=self.path.rpartition("/")[0] or self.path)

    def resolved(self) -> Self:
        return self

    def as_input(self) -> Self:
        try:
            (self / uuid.uuid4().hex).exists()  # This lists no file, so it is quick.
        except Exception as error:
            if not is_refusal(error):
                raise
            return dataclasses.replace(self, can_list=False)
        return self

    @property
    def _store(self) -> Any:
        import fsspec

        return fsspec.filesystem(self.scheme, **{**self._settings, "use_listings_cache": False})

    @property
    def _settings(self) -> Mapping[str, Any]:
        return self.options

    def _ask(self, method: str, *arguments: Any, **options: Any) -> Any:
        """Call the file system, with retries. `put` has none, as a task must recheck its permit."""
        return retry_finally(lambda: getattr(self._store, method)(*arguments, **options))

    def exists(self) -> bool:
        return bool(next(self.entries(), None) or self.entry())

    def entry(self) -> Entry | None:
        with contextlib.suppress(FileNotFoundError):
            about = self._about() if "/" in self.path else {}
            return _entry(self.name, about) if about.get("type") == "file" else None
        return None

    def _about(self) -> Any:
        if not self.can_list:  # For an absent file, `info` would go on to look for a folder.
            with contextlib.suppress(_RangeError):
                self._start(self.path, 1)
        return self._ask("info", self.path)

    def _start(self, path: str, length: int) -> bytes:
        try:
            return bytes(self._ask("cat_file", path, start=0, end=length))
        except Exception as error:
            if is_refusal(error) and not self.can_list:
                raise PermissionError(f"{brief(error).rstrip('.')}. {MAY_BE_ABSENT}") from error
            if isinstance(error, FileNotFoundError) or is_refusal(error) or is_transient(error):
                raise
            raise _RangeError from error

    @contextlib.contextmanager
    def opened(self, key: str) -> Iterator[File | None]:
        entry = (self / key).entry()
        yield entry and _Object(self._store, f"{self.path}/{key}", entry.size, entry)

    def read(self, key: str, most: int) -> bytes | None:
        """Read the file in one request, where opening it first would take two."""
        try:
            data = self._start(f"{self.path}/{key}", most + 1)
        except FileNotFoundError:
            return None
        except _RangeError:
            return super().read(key, most)
        within_limit(len(data), most)
        return data

    def entries(self) -> Iterator[Entry]:
        return self._listed() if self.can_list else iter(())

    def _listed(self) -> Iterator[Entry]:
        with contextlib.suppress(FileNotFoundError):
            found = self._ask("find", self.path, detail=True)
            for path in found:  # For a file, adlfs gives a list of its own path and no details.
                if path.startswith(f"{self.path}/") and not path.endswith("/"):
                    yield _entry(path[len(self.path) + 1 :], found[path])

    def children(self) -> list[str]:
        if not self.can_list:
            return []
        with contextlib.suppress(FileNotFoundError):
            paths = {path.rstrip("/") for path in self._ask("ls", self.path, detail=False)}
            return sorted(path.rpartition("/")[2] for path in paths - {self.path})
        return []

    def temporary(self) -> str:
        return f"{tempfile.gettempdir()}/halo-pipeline-{uuid.uuid4().hex}"

    def put(self, key: str, data: Any, scratch: Folder) -> None:
        self._store.pipe_file(f"{self.path}/{key}", bytes(memoryview(data)))

    def write(self, key: str, data: Any) -> None:
        retry_finally(self.put, key, data, self)

    def create(self, key: str, data: bytes) -> None:
        self._store.pipe_file(f"{self.path}/{key}", data, mode="create")

    def copy(self, key: str, target: Folder) -> None:
        assert isinstance(target, Bucket)
        self._store.cp_file(f"{self.path}/{key}", f"{target.path}/{key}")

    def put_file(self, key: str, temporary: str) -> None:
        self._store.put_file(temporary, f"{self.path}/{key}")
        Path(temporary).unlink()

    def settle(self, keys: Iterable[str]) -> None:
        """Do nothing, since an object is durable once the store has accepted it."""

    def remove(self, keys: Iterable[str]) -> None:
        def one(key: str) -> None:
            with contextlib.suppress(FileNotFoundError):
                self._ask("rm_file", f"{self.path}/{key}")

        waiting.for_each(one, keys, remote=True)


class S3Bucket(Bucket):
    """A bucket that calls S3 directly, to make fewer requests and to list page by page."""

    @property
    def _settings(self) -> Mapping[str, Any]:
        settings = dict(self.options)
        # Tasks make requests of their own beside those of the pool. botocore's default is 10.
        pool = {"max_pool_connections": 2 * waiting.AT_ONCE}
        settings["config_kwargs"] = pool | dict(settings.get("config_kwargs") or {})
        if settings.get("requester_pays"):  # Some versions of s3fs leave it out of most requests.
            more = dict(settings.get("s3_additional_kwargs") or {})
            settings["s3_additional_kwargs"] = {"RequestPayer": "requester"} | more
        return settings

    def _about(self) -> Any:
        about = self._ask("call_s3", "head_object", **self.parent._address(self.name))
        return {**about, "size": about["ContentLength"], "type": "file"}

    def _listed(self) -> Iterator[Entry]:
        address = self._address("")
        query = {"Bucket": address["Bucket"], "Prefix": address["Key"]}
        while True:
            page = self._ask("call_s3", "list_objects_v2", **query)
            for each in page.get("Contents", ()):
                key = each["Key"].removeprefix(address["Key"])
                if key and not key.endswith("/"):  # some tools create such keys as folder markers
                    yield _entry(key, {**each, "size": each["Size"]})
            if not page.get("IsTruncated"):
                return
            query["ContinuationToken"] = page["NextContinuationToken"]

    def remove(self, keys: Iterable[str]) -> None:
        names = [self._address(key)["Key"] for key in keys]
        for start in range(0, len(names), 1000):
            retry_finally(self._remove_batch, names[start : start + 1000])

    def _remove_batch(self, names: list[str]) -> None:
        """Leave in `names` those that the store failed to remove, for the next attempt."""
        bucket, objects = self._address("")["Bucket"], [{"Key": name} for name in names]
        reply = self._store.call_s3("delete_objects", Bucket=bucket, Delete={"Objects": objects})
        failures = reply.get("Errors", ())
        names[:] = [each["Key"] for each in failures]
        lasting = [each for each in failures if each.get("Code") not in _TRANSIENT_CODES]
        for failure in lasting or failures:
            kind = PermissionError if lasting else ConnectionError
            raise kind(f"cannot remove {failure['Key']}: {failure['Message']}")

    def _address(self, key: str) -> dict[str, str]:
        bucket, _, within = f"{self.path}/{key}".partition("/")
        return {"Bucket": bucket, "Key": within}


def _entry(key: str, about: Mapping[str, Any]) -> Entry:
    """Build an `Entry` from an object's details, whose field names differ between stores."""
    when = next(filter(None, map(about.get, ("LastModified", "mtime", "last_modified"))), None)
    stamp = str(about.get("ETag") or about.get("etag") or when).encode()
    modified = when.timestamp() if isinstance(when, datetime.datetime) else 0.0
    return Entry(key, int(about["size"]), zlib.crc32(stamp), modified)


@dataclass
class _Object:
    store: Any
    path: str
    size: int
    version: Entry

    def read(self, offset: int, length: int) -> bytes:
        span = {"start": offset, "end": offset + length}
        return bytes(self.store.cat_file(self.path, **span)) if length else b""
