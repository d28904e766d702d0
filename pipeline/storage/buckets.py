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
from pipeline.errors import InvalidValueError
from pipeline.storage import waiting
from pipeline.storage.folders import Entry, File, Folder, within_limit

# For each URL scheme: the fsspec package that implements it, and the extra that installs that.
SCHEMES = {
    "s3": ("s3fs", "s3"),
    **dict.fromkeys(("gs", "gcs"), ("gcsfs", "gcs")),
    **dict.fromkeys(("az", "abfs"), ("adlfs", "azure")),
}


@dataclass(frozen=True)
class Bucket(Folder):
    path: str  # the bucket's name, then the prefix
    options: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)
    scheme: str = "s3"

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

    @property
    def _store(self) -> Any:
        import fsspec

        return fsspec.filesystem(self.scheme, **{**self.options, "use_listings_cache": False})

    def zarr_store(self) -> Any:
        import zarr

        return zarr.storage.FsspecStore.from_url(str(self), dict(self.options), read_only=True)

    def exists(self) -> bool:
        return bool(next(self.entries(), None) or self.entry())

    def entry(self) -> Entry | None:
        with contextlib.suppress(FileNotFoundError):
            about = self._about() if "/" in self.path else {}
            return _entry(self.name, about) if about.get("type") == "file" else None
        return None

    def _about(self) -> Any:
        return self._store.info(self.path)

    @contextlib.contextmanager
    def opened(self, key: str) -> Iterator[File | None]:
        entry = (self / key).entry()
        yield entry and _Object(self._store, f"{self.path}/{key}", entry.size, entry)

    def read(self, key: str, most: int) -> bytes | None:
        """Read the file in one request, where opening it first would take two."""
        try:
            data: bytes = self._store.cat_file(f"{self.path}/{key}", start=0, end=most + 1)
        except FileNotFoundError:
            return None
        except Exception:  # a range request fails on an empty object
            return super().read(key, most)
        within_limit(len(data), most)
        return data

    def entries(self) -> Iterator[Entry]:
        with contextlib.suppress(FileNotFoundError):
            for path, about in self._store.find(self.path, detail=True).items():
                if path.startswith(f"{self.path}/") and not path.endswith("/"):
                    yield _entry(path[len(self.path) + 1 :], about)

    def children(self) -> list[str]:
        with contextlib.suppress(FileNotFoundError):
            paths = {path.rstrip("/") for path in self._store.ls(self.path, detail=False)}
            return sorted(path.rpartition("/")[2] for path in paths - {self.path})
        return []

    def temporary(self) -> str:
        return f"{tempfile.gettempdir()}/halo-pipeline-{uuid.uuid4().hex}"

    def put(self, key: str, data: Any, scratch: Folder) -> None:
        self._store.pipe_file(f"{self.path}/{key}", bytes(memoryview(data)))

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
                self._store.rm_file(f"{self.path}/{key}")

        waiting.for_each(one, keys, remote=True)


class S3Bucket(Bucket):
    """A bucket that calls S3 directly, to make fewer requests and to list page by page."""

    def _about(self) -> Any:
        about = self._store.call_s3("head_object", **self.parent._address(self.name))
        return {**about, "size": about["ContentLength"], "type": "file"}

    def entries(self) -> Iterator[Entry]:
        address = self._address("")
        query = {"Bucket": address["Bucket"], "Prefix": address["Key"]}
        while True:
            page = self._store.call_s3("list_objects_v2", **query)
            for each in page.get("Contents", ()):
                key = each["Key"].removeprefix(address["Key"])
                if key and not key.endswith("/"):  # some tools create such keys as folder markers
                    yield _entry(key, {**each, "size": each["Size"]})
            if not page.get("IsTruncated"):
                return
            query["ContinuationToken"] = page["NextContinuationToken"]

    def remove(self, keys: Iterable[str]) -> None:
        addresses = list(map(self._address, keys))
        for start in range(0, len(addresses), 1000):
            some = [{"Key": each["Key"]} for each in addresses[start : start + 1000]]
            reply = self._store.call_s3(
                "delete_objects", Bucket=addresses[0]["Bucket"], Delete={"Objects": some}
            )
            for failure in reply.get("Errors", ()):
                raise PermissionError(f"cannot remove {failure['Key']}: {failure['Message']}")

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
