"""A folder in S3, or in a store that speaks its protocol, through s3fs."""

import contextlib
import dataclasses
import importlib.util
import tempfile
import urllib.parse
import uuid
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pipeline.errors import InvalidValueError, redacted
from pipeline.storage.folders import Entry, File, Folder, within_limit


@dataclass(frozen=True)
class Bucket(Folder):
    path: str  # the bucket's name, then the prefix
    credentials: tuple[tuple[str, str], ...] = field(default=(), repr=False, compare=False)

    @classmethod
    def at(cls, url: str) -> "Bucket":
        """s3://BUCKET/PREFIX, or s3://KEY:SECRET@BUCKET/PREFIX."""
        if importlib.util.find_spec("s3fs") is None:
            raise InvalidValueError("s3:// needs s3fs: install halo-pipeline with its s3 extra.")
        path, credentials = url.partition("://")[2], {}
        if ":" in path.partition("/")[0] and "@" in path:
            pair, _, path = path.partition("@")
            parts = map(urllib.parse.unquote, pair.split(":", 1))
            credentials = dict(zip(("key", "secret"), parts, strict=False))
        names = path.rstrip("/").split("/")
        if {"", ".", ".."} & set(names) or set("*?[") & set(path) or set(":@") & set(names[0]):
            raise InvalidValueError(f"{redacted(url)} is not an address like s3://bucket/a.zarr.")
        return cls("/".join(names), tuple(credentials.items()))

    def __str__(self) -> str:
        return f"s3://{self.path}"

    def __truediv__(self, name: str) -> "Bucket":
        return dataclasses.replace(self, path=f"{self.path}/{name}")

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> "Bucket":
        return dataclasses.replace(self, path=self.path.rpartition("/")[0] or self.path)

    def resolved(self) -> "Bucket":
        return self

    @property
    def _store(self) -> Any:
        import s3fs

        return s3fs.S3FileSystem(use_listings_cache=False, **dict(self.credentials))

    def zarr_store(self) -> Any:
        import zarr

        options = dict(self.credentials)
        return zarr.storage.FsspecStore.from_url(str(self), options, read_only=True)

    def exists(self) -> bool:
        return next(self.entries(), None) is not None

    @contextlib.contextmanager
    def opened(self, key: str) -> Iterator[File | None]:
        found = None
        with contextlib.suppress(FileNotFoundError):
            about = self._store.call_s3("head_object", **self._address(key))
            found = _Object(self._store, f"{self.path}/{key}", about["ContentLength"])
        yield found

    def read(self, key: str, most: int) -> bytes | None:
        """In one request, where opening would take two."""
        try:
            data: bytes = self._store.cat_file(f"{self.path}/{key}", start=0, end=most + 1)
        except FileNotFoundError:
            return None
        except OSError:  # an empty object has no range
            return super().read(key, most)
        within_limit(len(data), most)
        return data

    def entries(self) -> Iterator[Entry]:
        address = self._address("")
        query = {"Bucket": address["Bucket"], "Prefix": address["Key"]}
        while True:
            page = self._store.call_s3("list_objects_v2", **query)
            for each in page.get("Contents", ()):
                key, stamp = each["Key"].removeprefix(address["Key"]), each["ETag"].encode()
                if key and not key.endswith("/"):  # some tools mark folders so
                    yield Entry(
                        key, each["Size"], zlib.crc32(stamp), each["LastModified"].timestamp()
                    )
            if not page.get("IsTruncated"):
                return
            query["ContinuationToken"] = page["NextContinuationToken"]

    def temporary(self) -> str:
        return f"{tempfile.gettempdir()}/halo-pipeline-{uuid.uuid4().hex}"

    def put(self, key: str, data: Any, scratch: Folder) -> None:
        self._store.pipe_file(f"{self.path}/{key}", bytes(memoryview(data)))

    def put_file(self, key: str, temporary: str) -> None:
        self._store.put_file(temporary, f"{self.path}/{key}")
        Path(temporary).unlink()

    def settle(self, keys: Iterable[str]) -> None:
        """An object is durable once the store has taken it."""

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


@dataclass
class _Object:
    store: Any
    path: str
    size: int

    def read(self, offset: int, length: int) -> bytes:
        span = {"start": offset, "end": offset + length}
        return bytes(self.store.cat_file(self.path, **span)) if length else b""
